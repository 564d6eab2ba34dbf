"""`under`: results that are zero or subnormal, because the true ones are too small."""

from collections.abc import Mapping
from functools import reduce

import torch
from torch import Tensor

from .._core.call import Call, Verdict
from .._core.contents import is_ordinary
from .._core.parts import is_large, some
from .._core.screens import has_tiny_values
from .._core.value import Value
from .._ops import rows
from .._ops.arguments import Args, Kwargs, operands_of
from .._ops.limits import FLOATS, is_inexact, mask_level
from .._ops.table import Kind, Op
from .._torch_private import unobserved
from .precision import may_lose_precision
from .saving import Saved


def judge_underflow(call: Call, result: Value, verdict: Verdict) -> None:
    """Zero or subnormal, because the true result is too small."""
    if not is_inexact(result.dtype) or call.op.key in rows.EXACT_NEAR_ZERO:
        return
    small = result.data.abs() < torch.finfo(result.dtype).tiny
    if not some(small):
        return
    if call.op.kind is Kind.CAST:
        wide = call.operands[-1].data.to(small.device) if call.aligned and call.operands else None
    else:
        wide = call.widened(result)
    lost = result.nowhere
    if wide is not None:  # as in IEEE 754, an exact subnormal is no underflow
        inexact = (wide.abs() < torch.finfo(result.dtype).tiny) & (
            wide != result.data.to(wide.device)
        )
        lost = small & inexact.to(small.device)
    if call.op.key in rows.ZERO_ONLY_FROM_ZERO | rows.NEVER_ZERO:  # which needs no wider dtype
        beyond_wide = small if wide is None else small & (wide == 0).to(small.device)
        lost = lost | (beyond_wide & _has_ordinary_operands(call, result))
    verdict.find("under", result, lost, "zero or subnormal", wide)


def _has_ordinary_operands(call: Call, result: Value) -> Tensor:
    ordinary = ~result.nowhere
    for value in call.inputs if call.aligned else call.operands[:1]:
        x = value.data if isinstance(value, Value) else torch.tensor(value, dtype=torch.complex128)
        if not call.aligned and x.shape != ordinary.shape:
            return result.nowhere
        fine = x.isfinite() & (
            x.real > mask_level(x.dtype, result.dtype) if is_inexact(x.dtype) else True
        )
        ordinary = ordinary & (fine if call.op.key in rows.NEVER_ZERO else fine & (x != 0)).to(
            ordinary.device
        )
    return ordinary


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
    if actions["precision"] != "ignore" and may_lose_precision(
        op, operands_of(args, kwargs), results
    ):
        return True
    if actions["under"] == "ignore" or op.key in rows.EXACT_NEAR_ZERO:
        return False
    if not any(map(has_tiny_values, results)):
        return False
    if op.key not in rows.ZERO_AT_ZERO or op.foreach or len(results) != 1:
        return True
    operands = [saved.get(id(t), t) for t in operands_of(args, kwargs)]
    return not _zeros_explain(op, operands, results[0])


def _zeros_explain(op: Op, operands: list[Saved], result: Tensor) -> bool:
    """Whether every tiny result is where the operands are zero, as behind a ReLU."""
    plain = [
        t for t in operands if isinstance(t, Tensor) and t.dtype is result.dtype and is_ordinary(t)
    ]
    if is_large(result) or not plain or len(plain) < len(operands) or result.dtype not in FLOATS:
        return False
    with unobserved():
        sizes = [t.detach().abs() for t in plain]
        size = reduce(torch.minimum if op.key in rows.ZERO_AT_ANY_ZERO else torch.maximum, sizes)
        if not is_ordinary(result) or size.shape != result.shape or size.device != result.device:
            return False
        # In place, a comparison keeps the dtype, and is many times quicker.
        unexplained = size.eq_(0).add_(result.detach().abs())
        return bool(unexplained.amin().item() >= torch.finfo(result.dtype).tiny)
