"""Verdicts on floating-point and complex arithmetic, element by element."""

from functools import reduce

import torch
from torch import Tensor

from .._ops import poles, rows
from .._ops.arguments import given
from .._ops.limits import limits, mask_level
from .._screen.immediate import magnitude
from . import marks
from .call import Call, Verdict, pick
from .fault import SENTINEL, UNREPORTED, Origin, strictness
from .masks import some
from .microscope import Microscope
from .sources import Masks, Source, harmful, reach, sources_of
from .value import Value

_EXTREMES = ("max", "min", "amax", "amin")


def judge_floats(call: Call, result: Value, verdict: Verdict) -> None:
    if result.finite:
        return
    inherited = verdict.marks_on(result)
    sources = sources_of(call)
    reached = {source: reach(call, result, masks) for source, masks in sources.items()}
    if not call.aligned:
        _extend_to_all_nans_caused(call, result, reached)
    new_nan, new_inf = result.nan, result.inf
    bad_nan = bad_inf = result.nowhere

    for source, where in reached.items():
        if source.is_nan:
            new_nan = new_nan & ~where
            if source.origin is not UNREPORTED:
                marks.add(inherited, source.origin, where & result.nan)
            elif call.op.key not in rows.NAN_AWARE:
                bad_nan = bad_nan | (where & result.nan)
            if not call.aligned:  # a kernel's maximum can turn a NaN into an infinity
                new_inf = new_inf & ~where

    for source, where in reached.items():
        if source.is_nan:
            continue
        origin, infinite, made_nan = source.origin, where & result.inf, where & new_nan
        new_inf = new_inf & ~where
        harms = source.multiplied or (call.op.is_loss and not result.shape)
        if (origin is UNREPORTED and not _is_meant(call, source, result, infinite)) or (
            origin is SENTINEL and harms
        ):
            bad_inf = bad_inf | infinite
        elif origin is SENTINEL or (origin is UNREPORTED and None in sources[source]):
            marks.add(inherited, SENTINEL, infinite & ~result.neginf)
        elif origin is not UNREPORTED:
            harmless = result.nowhere if harms else infinite & result.neginf
            marks.add(inherited, origin, harmless)
            marks.add(inherited, harmful(origin), (infinite & ~harmless) | made_nan)
            if covers_nan(origin, call):
                new_nan = new_nan & ~where

    if some(new_inf & result.neginf):
        new_inf = new_inf & ~(result.neginf & _from_mask_values(call, result, new_inf))
    if any(isinstance(x, str) and x in _EXTREMES for x in given(call.args, call.kwargs)):
        marks.add(inherited, SENTINEL, new_inf)  # the maximum of an empty segment
        new_inf = result.nowhere
    if call.communicated:
        bad_nan, bad_inf = bad_nan | new_nan, bad_inf | new_inf
    else:
        _find_births(call, result, new_nan, new_inf, verdict)
    verdict.find("inf", result, bad_inf)
    verdict.find("nan", result, bad_nan)


def _extend_to_all_nans_caused(call: Call, result: Value, reached: dict[Source, Tensor]) -> None:
    """With pivoting, say, a NaN reaches further on the real values than it did on the probe's."""
    carriers = [source for source in reached if source.is_nan]
    rest = reduce(lambda left, source: left & ~reached[source], carriers, result.nan)
    if carriers and some(rest):
        without = pick(call.rerun(lambda value: value.raw.masked_fill(value.nan, 1)), result)
        if without is not None:
            reached |= {source: reached[source] | (rest & ~without.isnan()) for source in carriers}


def covers_nan(origin: Origin, call: Call) -> bool:
    """Whether a NaN made from this infinity is the same fault, and not a new one."""
    if origin is SENTINEL or origin is UNREPORTED:
        return False
    return origin.level >= strictness(call.policy.actions["invalid"])


def _is_meant(call: Call, source: Source, result: Value, infinite: Tensor) -> bool:
    """Whether an unreported +inf is a bound, or on its way to being a mask: `-tensor(inf)`."""
    if call.op.key in rows.BOUNDED:
        return True
    constant = all(value.finite or not value.shape for value in call.operands)
    negated = call.op.elementwise and not some(infinite & ~result.neginf)
    return negated and (constant or call.op.key == "neg")


def _from_mask_values(call: Call, result: Value, new_inf: Tensor) -> Tensor:
    masks: Masks = {}
    for value in call.inputs:
        if isinstance(value, Value) and value.dtype.is_floating_point:
            if call.multiplies(value):
                continue
            if some(mask := value.data <= mask_level(value.dtype, result.dtype)):
                masks[value] = mask
        elif isinstance(value, int | float) and call.op.elementwise:
            nearly_lowest = 1.01 >= value / limits(result.dtype)[0] >= 0.99
            if nearly_lowest or value <= mask_level(torch.float32, result.dtype):
                masks[None] = torch.tensor(True)
    if masks:
        return reach(call, result, masks)
    if call.op.repeatable or call.is_tangent:
        return result.nowhere
    # Nobody knows what a foreign op is for, and its -inf may be a mask that it wrote itself.
    suspect = _zeros_match(call, new_inf) or could_overflow(call.operands, result.dtype)
    return result.nowhere if suspect else ~result.nowhere


def _find_births(
    call: Call, result: Value, new_nan: Tensor, new_inf: Tensor, verdict: Verdict
) -> None:
    has_nan, has_inf = some(new_nan), some(new_inf)
    if not (has_nan or has_inf):
        return
    key, inner = call.op.key, None
    if call.flags is not None:
        exact = torch.tensor(call.flags.get("divide", False))
    elif call.is_tangent:
        exact = torch.tensor(poles.derivative_has_poles(key))
    elif call.aligned and poles.has_poles(key):
        exact = poles.at_pole(key, [x.data if isinstance(x, Value) else x for x in call.inputs])
    elif call.repeatable:
        microscope = Microscope()
        call.rerun(around=microscope)
        inner = microscope.birth()
        exact = torch.tensor(inner.category == "divide" if inner else poles.has_poles(key))
        if has_nan and inner and inner.overflowed:
            new_inf, exact = new_inf | new_nan, torch.tensor(False)
    else:
        exact = torch.tensor(poles.has_poles(key) or _zeros_match(call, new_inf))
    exact = exact.to(new_inf.device)
    verdict.find("divide", result, new_inf & exact, None, inner)
    verdict.find("over", result, new_inf & ~exact, None, inner)
    verdict.find("invalid", result, new_nan, None, inner)


def _zeros_match(call: Call, new_inf: Tensor) -> bool:
    """Whether the infinities are exactly where an operand is zero: the sign of a pole."""
    same_shape = (v for v in call.operands if v.raw.shape == new_inf.shape and not v.stand_in)
    return any(torch.equal(value.data.to(new_inf.device) == 0, new_inf) for value in same_shape)


def could_overflow(operands: list[Value], dtype: torch.dtype) -> bool:
    largest = max((magnitude(value.data[~value.bad]) for value in operands), default=0)
    count = max((value.raw.numel() for value in operands), default=0)
    return largest * largest * count >= limits(dtype)[1] or largest > 80  # where exp gives out
