"""`under`: zero or subnormal, because the true result is too small."""

import torch
from torch import Tensor

from .._ops import rows
from .._ops.limits import is_inexact, mask_level
from .._ops.table import Kind
from .call import Call, Verdict
from .masks import some
from .value import Value

# These give zero only for a zero or infinite operand, which settles it without a wider dtype.
_ZERO_FROM_ZERO = frozenset("mul div reciprocal square pow ldexp".split())
_NEVER_ZERO = frozenset("exp exp2 sigmoid softmax erfc".split())


def judge_underflow(call: Call, result: Value, verdict: Verdict) -> None:
    if not is_inexact(result.dtype) or result.stand_in or call.op.key in rows.EXACT_NEAR_ZERO:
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
        lost = small & (wide.abs() < torch.finfo(result.dtype).tiny) & (wide != result.data)
    if call.op.key in _ZERO_FROM_ZERO | _NEVER_ZERO:
        beyond_wide = small if wide is None else small & (wide == 0)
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
        ordinary = ordinary & (fine if call.op.key in _NEVER_ZERO else fine & (x != 0)).to(
            ordinary.device
        )
    return ordinary
