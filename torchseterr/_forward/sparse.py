"""The invariants of a sparse tensor that was just built."""

import torch
from torch import Tensor

from .._core.births import Details, originate
from .._core.contents import contents
from .._core.holds import release
from .._core.origins import Fault, Until
from .._event import Summary
from .._ops.limits import name_of
from .._ops.table import Op
from .._policy.settings import Policy
from .._site.site import Site
from .._torch_private import coo_parts, validate_compressed, validate_coo


def judge_sparse(op: Op, tensor: Tensor, policy: Policy, site: Site) -> list[Fault]:
    complaint = None if contents(tensor) is None else _broken_invariant(tensor)
    if complaint is None:
        return []
    fields: Details = {
        "op": op.name,
        "phase": "forward",
        "result": Summary("result", name_of(tensor.dtype), tuple(tensor.shape), str(tensor.device)),
        "why": complaint,
        "advice": "correct the indices or the size: ops on this tensor can touch memory outside it",
    }
    return release([originate("sparse", op.key, site, policy, Until.USE, fields.copy)])


def _broken_invariant(tensor: Tensor) -> str | None:
    """torch's own complaint, if it has one."""
    try:
        if tensor.layout is torch.sparse_coo:
            validate_coo(*coo_parts(tensor), tensor.shape, tensor.is_coalesced())
            return None
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            indices = tensor.crow_indices(), tensor.col_indices()
        else:
            indices = tensor.ccol_indices(), tensor.row_indices()
        # On the host: a GPU's validator asserts in its kernel, which ends the process's context.
        validate_compressed(
            *(each.cpu() for each in (*indices, tensor.values())), tensor.shape, tensor.layout
        )
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None
