"""Whether a finished call can hold a fault. A wrong yes costs only time."""

import math
from typing import Any

import numpy
import torch
from torch import Tensor

from .._ops import rows
from .._ops.arguments import Args, Kwargs, cast_source, converted, given, operands_of, split_foreach
from .._ops.limits import FLOATS, INTEGERS, is_inexact, limits, narrows
from .._ops.table import CONVERT, JOIN, SCREEN, Kind, Op
from .._torch_private import dispatch_mode_count, is_jit_tracing, no_torch_function, unobserved
from .contents import contents, is_ordinary
from .immediate import extremes, is_finite, magnitude
from .saving import Saved

_NUMBERS = (int, float, numpy.integer, numpy.floating)
_NONE: dict[int, Saved] = {}
_sum = torch.sum
_HALF_MAX = limits(torch.float16)[1]


def is_clear(op: Op, args: Args, kwargs: Kwargs, result: Tensor) -> bool:
    """The hot path's screen, for a call that has written to no operand. No means "look closer"."""
    dtype, lane = result.dtype, op.lane
    if lane == JOIN:
        return dtype is not torch.float16  # which an integer can overflow
    if dtype is torch.bool or (lane == CONVERT and not narrows(args[0].dtype, dtype)):
        return True
    if is_jit_tracing() or dispatch_mode_count():
        return False
    if lane == SCREEN and dtype in FLOATS:
        if not is_ordinary(result):
            return False
        return math.isfinite(_sum(result.detach() if result.requires_grad else result).item())
    with no_torch_function():
        if lane == SCREEN and dtype in INTEGERS:
            return not _may_wrap(op, args, kwargs, result, _NONE)
        return lane != SCREEN and not is_suspect(op, args, kwargs, [result], _NONE)


def is_safe_count(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Asked before a call: whether it is an integer update in place that cannot wrap around."""
    if not (op.elementwise and op.repeatable and op.writes and args) or op.foreach or kwargs:
        return False
    if type(args[0]) is not Tensor or is_jit_tracing() or dispatch_mode_count():
        return False
    with no_torch_function():
        return args[0].dtype in INTEGERS and not _may_wrap(op, args, kwargs, args[0], _NONE)


def is_suspect(
    op: Op, args: Args, kwargs: Kwargs, results: list[Tensor], saved: dict[int, Saved]
) -> bool:
    if op.kind is Kind.ARITHMETIC:
        for result in results:
            if result.dtype in INTEGERS:
                if _may_wrap(op, args, kwargs, result, saved):
                    return True
            elif not is_finite(result) and not _only_masks(op, args, kwargs, result):
                return True
        return False
    if op.kind is Kind.CAST and op.foreach:
        parts = split_foreach(args, kwargs, results)
        return any(_may_not_fit(op, a[1][0], result[0]) for a, _, result in parts)
    if op.kind is Kind.CAST and results:
        source = cast_source(op, args, kwargs)[1]
        return _may_not_fit(op, source, results[0]) or (bool(op.writes) and _is_extreme(source))
    if op.kind is Kind.FILL and any(map(_is_extreme, given(args, kwargs))):
        return True
    for source in converted(op, args, kwargs) if results else ():
        if isinstance(source, Tensor) and _may_not_fit(op, source, results[0]):
            return True
        if isinstance(source, int | float) and source < 0 and results[0].dtype is torch.uint8:
            return True
    return op.kind is Kind.SPARSE


def _may_wrap(op: Op, args: Args, kwargs: Kwargs, result: Tensor, saved: dict[int, Saved]) -> bool:
    """A product of all magnitudes and sizes bounds any sum or product of the operands."""
    dtype, values = result.dtype, given(args, kwargs)
    bound = 1.0 if dtype.is_signed and op.key not in rows.EXPONENTIAL else math.inf
    for value in values:
        if type(value) is int:
            bound *= min(abs(value), 2**64) + 1  # a float cannot hold every int
        elif isinstance(value, Tensor) and bound < math.inf:
            old = saved[id(value)].values if id(value) in saved else value
            if old is not None and old.dtype in INTEGERS:
                bound *= magnitude(old) + 1
            else:
                bound *= 2 if value.dtype is torch.bool else math.inf
            bound *= 1 if op.elementwise else value.numel() + 1
        elif isinstance(value, _NUMBERS):
            bound *= abs(float(value)) + 1
    if bound <= limits(dtype)[1]:
        return False
    return op.can_wrap([value.dtype for value in values if isinstance(value, Tensor)], kwargs)


def _only_masks(op: Op, args: Args, kwargs: Kwargs, result: Tensor) -> bool:
    """Whether the result's only non-finite values are -inf, and the call cannot have made one."""
    scales = op.key in ("mul", "div") and len(args) == 2 and type(args[1]) in (int, float)
    if not (scales or op.key in rows.ADDITIVE) or op.writes or result.dtype not in FLOATS:
        return False
    if kwargs.keys() - {"dim", "keepdim", "dtype", "_stacklevel"} or op.is_reflected:
        return False
    with unobserved():
        values = contents(result)
        operands = [contents(tensor) for tensor in operands_of(args, kwargs)]
        if values is None or not values.amax().item() < math.inf:
            return False
        total = sum(abs(x) for x in args if type(x) in (int, float) and x != -math.inf)
        for operand in operands:
            if operand is None or operand.dtype not in FLOATS:
                return False
            finite_part = operand if is_finite(operand) else operand.nan_to_num(neginf=0.0)
            total += magnitude(finite_part) * (1 if op.elementwise else operand.numel())
    if scales:
        if not 0 < args[1] < math.inf:
            return False
        total *= args[1] if op.key == "mul" else 1 / args[1]
    return bool(total < limits(result.dtype)[1] / 2)


def _may_not_fit(op: Op, source: Any, result: Tensor) -> bool:
    target = result.dtype
    if not isinstance(source, Tensor):
        if target in FLOATS and not op.writes:
            return not is_finite(result)
        if isinstance(source, numpy.ndarray | numpy.generic):
            return source.dtype.name != str(target).removeprefix("torch.")
        return target not in FLOATS and (is_inexact(target) or not target.is_signed)
    if not narrows(source.dtype, target):
        return False
    if target in FLOATS and not op.writes:
        return not is_finite(result)
    (lowest, highest), (floor, ceiling) = extremes(source), limits(target)
    return not (floor <= lowest and highest <= ceiling and highest - lowest < math.inf)


def _is_extreme(value: Any) -> bool:
    """Whether `value` is a constant that can be written as +inf, or overflow on the way."""
    if isinstance(value, Tensor):
        if not value.dtype.is_floating_point or value.numel() != 1:
            return False
        value = extremes(value)[1]
    return isinstance(value, _NUMBERS) and bool(value > _HALF_MAX or -1e9 < value < -_HALF_MAX)
