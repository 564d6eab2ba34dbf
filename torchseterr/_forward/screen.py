"""Whether a finished call can hold a fault. A wrong yes costs only time."""

import math
from typing import Any

import numpy
import torch
from torch import Tensor

from .._core.contents import is_ordinary
from .._core.screens import all_finite, extremes, magnitudes, total_of
from .._ops import rows
from .._ops.arguments import Args, Kwargs, cast_source, converted, given, operands_of, split_foreach
from .._ops.limits import FLOATS, INTEGERS, is_inexact, limits, narrows
from .._ops.table import Kind, Op
from .._torch_private import dispatch_mode_count, is_jit_tracing, no_torch_function
from .saving import Overwritten

_NUMBERS = (int, float, numpy.integer, numpy.floating)
_HALF_MAX = limits(torch.float16)[1]


def screen_one(op: Op, args: Args, kwargs: Kwargs, result: Tensor) -> bool | None:
    """`is_suspect` for the mode's short path, where no operand was written. `None`: cannot tell."""
    dtype = result.dtype
    if dtype is torch.bool or (op.converts and not narrows(args[0].dtype, dtype)):
        return False
    if is_jit_tracing() or dispatch_mode_count():
        return None
    if op.kind is Kind.ARITHMETIC and dtype in FLOATS:
        return not math.isfinite(total_of(result).item()) if is_ordinary(result) else None
    with no_torch_function():
        if op.kind is Kind.ARITHMETIC and dtype in INTEGERS:
            return may_wrap(op, args, kwargs, dtype)
        return is_suspect(op, args, kwargs, [result], Overwritten(op, args, kwargs))


def is_suspect(
    op: Op, args: Args, kwargs: Kwargs, results: list[Tensor], overwritten: Overwritten
) -> bool:
    """With one wait for a device at most."""
    if op.kind is Kind.ARITHMETIC:
        whole = {result.dtype for result in results if result.dtype in INTEGERS}
        if whole and "out" in kwargs:  # it computes in its operands' dtype, and then converts
            whole |= {each.dtype for each in operands_of(args, kwargs) if each.dtype in INTEGERS}
        if any(may_wrap(op, args, kwargs, dtype, overwritten) for dtype in whole):
            return True
        return not all_finite(
            list(map(overwritten.touched, results)) if overwritten.tensors else results
        )
    if op.kind is Kind.CAST and op.foreach:
        parts = split_foreach(args, kwargs, results)
        return any(_may_not_fit(op, a[1][0], result[0]) for a, _, result in parts)
    if op.kind is Kind.CAST and results:
        source = cast_source(op, args, kwargs)[1]
        return _may_not_fit(op, source, results[0]) or (bool(op.writes) and is_extreme(source))
    if op.kind is Kind.FILL and any(map(is_extreme, given(args, kwargs))):
        return True
    for source in converted(op, args, kwargs) if results else ():
        if isinstance(source, Tensor) and _may_not_fit(op, source, results[0]):
            return True
        if isinstance(source, int | float) and source < 0 and results[0].dtype is torch.uint8:
            return True
    return op.kind is Kind.SPARSE


def may_wrap(
    op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype, overwritten: Overwritten | None = None
) -> bool:
    """A product of all magnitudes and sizes bounds any sum or product of the operands."""
    bound = 1.0 if dtype.is_signed and op.key not in rows.EXPONENTIAL else math.inf
    dtypes, whole = [], []
    for value in given(args, kwargs):
        if type(value) is int:
            bound *= min(abs(value), 2**64) + 1  # a float cannot hold every int
        elif isinstance(value, Tensor):
            dtypes.append(value.dtype)
            if overwritten and isinstance(old := overwritten.saved.get(id(value)), Tensor):
                value = old
            if value.dtype in INTEGERS:
                whole.append(value)
            else:
                bound *= 2 if value.dtype is torch.bool else math.inf
            bound *= 1 if op.elementwise else value.numel() + 1
        elif isinstance(value, _NUMBERS):
            bound *= abs(float(value)) + 1
    if bound < math.inf:
        for size in magnitudes(whole):
            bound *= size + 1
    return bound > limits(dtype)[1] and op.can_wrap(dtypes, kwargs)


def _may_not_fit(op: Op, source: Any, result: Tensor) -> bool:
    target = result.dtype
    if not isinstance(source, Tensor):
        if target in FLOATS and not op.writes:
            return not all_finite([result])
        if isinstance(source, numpy.ndarray | numpy.generic):
            return source.dtype.name != str(target).removeprefix("torch.")
        return target not in FLOATS and (is_inexact(target) or not target.is_signed)
    if not narrows(source.dtype, target):
        return False
    if target in FLOATS and not op.writes:
        return not all_finite([result])
    (lowest, highest), (floor, ceiling) = extremes(source), limits(target)
    return not (floor <= lowest and highest <= ceiling and highest - lowest < math.inf)


def is_extreme(value: object) -> bool:
    """Whether `value` is a constant that can be written as +inf, or overflow on the way."""
    if isinstance(value, Tensor):
        if not value.dtype.is_floating_point or value.numel() != 1:
            return False
        value = extremes(value)[1]
    if isinstance(value, numpy.generic):  # whose comparisons answer to numpy's own `seterr`
        value = value.item()
    return isinstance(value, int | float) and (value > _HALF_MAX or -1e9 < value < -_HALF_MAX)
