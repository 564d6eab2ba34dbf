"""Reverse mode: a hook on each elementwise node repairs its outputs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._core.graph import metadata_of
from .._core.screens import is_finite
from .._ops import rows
from .._ops.names import is_built_in_node, key_of_node
from .._ops.table import Op, is_elementwise
from .._torch_private import Node

_PROTECTED = "torchseterr nansafe"


@cache
def _multiplies(name: str) -> bool:
    key = key_of_node(name)
    return is_built_in_node(name) and is_elementwise(key) and key not in rows.LINEAR_NODES


def protect(node: Node) -> Any:
    """The handle of the new hook, if the node needs one."""
    if _multiplies(node.name()) and _PROTECTED not in node.metadata:
        return node.register_hook(_repair)
    return None


def protect_new_nodes(op: Op, results: list[Tensor], first: int) -> None:
    """So that the protection holds even if backward runs after the scope has ended."""
    pending: list[Node] = (
        [t.grad_fn for t in results if t.requires_grad] if torch.is_grad_enabled() else []
    )
    if (
        op.elementwise
        and op.writes
        and pending
        and (base := private.view_base(results[0])) is not None
    ):
        # A write to a view hides its node inside one of the base's.
        wrapper: Node = base.grad_fn
        wrapper.register_hook(_repair)
    last = private.next_sequence_number()
    while pending:
        node = pending.pop()
        if (
            node
            and first <= private.sequence_number(node) < last
            and _PROTECTED not in node.metadata
        ):
            protect(node)
            metadata_of(node)[_PROTECTED] = True
            pending += [child for child, _ in node.next_functions]


def repeatable_unpacking() -> AbstractContextManager[Any]:
    """A repair runs the node again, and a checkpoint gives each saved tensor only once."""
    hooks = private.saved_tensor_hooks(False)
    if hooks is None or not torch.is_grad_enabled():
        return nullcontext()
    pack, unpack = hooks

    def unpack_once(box: list[Any]) -> Any:
        if len(box) == 1:
            box.append(unpack(box[0]))
        return box[1]

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: [pack(tensor)], unpack_once)


def _repair(outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> Any:
    with private.no_torch_function():
        gradient = inputs[0]
        if gradient is None or all(each is None or is_finite(each) for each in outputs):
            return None
        node: Any = private.running_node()
        try:  # again, because the engine has already summed over broadcast dimensions
            terms, slopes = (_as_tuple(node(g)) for g in (gradient, torch.ones_like(gradient)))
        except RuntimeError:  # a checkpoint whose forward ran outside the scope
            terms, slopes = tuple(outputs), (torch.ones_like(gradient),) * len(outputs)
        return tuple(
            _repaired(output, term, slope, gradient)
            for output, term, slope in zip(outputs, terms, slopes, strict=True)
        )


def _as_tuple(outputs: object) -> tuple[object, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _repaired(output: Tensor | None, term: Any, slope: Any, gradient: Tensor) -> Tensor | None:
    if output is None or term is None or term.shape != gradient.shape:
        return output
    term = torch.where(term.isnan() & ((gradient == 0) | (slope == 0)), 0, term)
    return torch.where(output.isnan(), term.sum_to_size(output.shape).to(output.dtype), output)
