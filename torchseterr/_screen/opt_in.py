"""The screen for `under` and `precision`, whose faults are finite. A wrong yes costs only time."""

from collections.abc import Mapping
from functools import reduce

import torch
from torch import Tensor

from .._ops import rows
from .._ops.arguments import Args, Kwargs, operands_of
from .._ops.limits import FLOATS
from .._ops.table import Kind, Op
from .._torch_private import unobserved
from .contents import is_ordinary
from .immediate import has_tiny_values
from .saving import Saved


def needs_second_look(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    results: list[Tensor],
    saved: dict[int, Saved],
    actions: Mapping[str, str],
) -> bool:
    if op.kind not in (Kind.ARITHMETIC, Kind.CAST):
        return False
    if actions["precision"] != "ignore" and op.kind is Kind.ARITHMETIC and not op.elementwise:
        if any(result.dtype in FLOATS for result in results):
            return True
    if actions["under"] == "ignore" or op.key in rows.EXACT_NEAR_ZERO:
        return False
    if not any(map(has_tiny_values, results)):
        return False
    if op.key not in rows.ZERO_AT_ZERO or op.foreach or len(results) != 1:
        return True
    operands = [saved[id(t)].values if id(t) in saved else t for t in operands_of(args, kwargs)]
    return not _zeros_explain(op, operands, results[0])


def _zeros_explain(op: Op, operands: list[Tensor | None], result: Tensor) -> bool:
    """Whether every tiny result is where the operands are zero, as behind a ReLU."""
    plain = [t for t in operands if t is not None and t.dtype is result.dtype and is_ordinary(t)]
    if not plain or len(plain) < len(operands) or result.dtype not in FLOATS:
        return False
    with unobserved():
        sizes = [t.detach().abs() for t in plain]
        size = reduce(torch.minimum if op.key == "mul" else torch.maximum, sizes)
        if not is_ordinary(result) or size.shape != result.shape or size.device != result.device:
            return False
        # In place, a comparison keeps the dtype, and is many times quicker.
        unexplained = size.eq_(0).add_(result.detach().abs())
        return bool(unexplained.amin().item() >= torch.finfo(result.dtype).tiny)
