"""Verdicts on floating-point and complex arithmetic, element by element."""

import cmath
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import marks
from .._core.births import infinity_category
from .._core.call import Call, Verdict, pick
from .._core.microscope import could_overflow, largest_finite
from .._core.origins import SENTINEL, UNREPORTED, Origin, harmful
from .._core.parts import some
from .._core.screens import extremes
from .._core.value import Value, classify
from .._ops import poles, rows
from .._ops.arguments import given
from .._ops.limits import INTEGERS, is_inexact, limits, mask_level

_EXP_LIMIT = 80  # about where `exp` overflows float32
_EXTREMES = ("max", "min", "amax", "amin")


class Source(NamedTuple):
    origin: Origin
    is_nan: bool
    #: A factor of a matrix product or a convolution, where an infinity is no mask.
    multiplied: bool = False


#: Elements of operands. A number, which touches every element, stands under `None`.
Elements = dict[Value | None, Tensor]


def judge_floats(call: Call, result: Value, verdict: Verdict) -> None:
    """Accounts for every NaN and infinity in one result of an arithmetic call.

    Each such element was either handed down by an operand or born here. The operands' own bad
    elements are grouped into sources, by origin, and `reach` tells which elements of the result
    each source touches. What a source touches is taken off the list of new elements, and is then:

    - marked with the source's origin, if that is known, so that it stays silent;
    - a finding of `nan` or `inf`, if the source is bad data that nobody has reported.

    NaN sources go first, because a NaN explains any NaN that it touches. An infinity explains only
    infinities, unless it was dealt with strictly enough for its NaNs to be old news too. A -inf
    that was reached from a mask value is a sentinel. Whatever is left on the list was born in this
    call, and `_find_births` names its category.
    """
    if result.finite:
        return
    inherited = verdict.marks_on(result)
    sources = sources_of(call)
    reached = {source: reach(call, result, elements) for source, elements in sources.items()}
    if not call.aligned:
        _extend_to_all_nans_caused(call, result, reached)
    new_nan, new_inf = result.nan, result.inf
    nan_from_data = inf_from_data = result.nowhere

    for source, where in reached.items():
        if not source.is_nan:
            continue
        new_nan = new_nan & ~where
        if source.origin is not UNREPORTED:
            marks.add(inherited, source.origin, where & result.nan)
        elif not call.op.skips_nan:
            nan_from_data = nan_from_data | (where & result.nan)
        if not call.aligned:  # a kernel's maximum can turn a NaN into an infinity
            new_inf = new_inf & ~where

    for source, where in reached.items():
        if source.is_nan:
            continue
        origin, infinite, made_nan = source.origin, where & result.inf, where & new_nan
        new_inf = new_inf & ~where
        # Even an infinity that is meant does harm in a matrix product, or as the loss.
        harms = source.multiplied or (call.op.is_loss and not result.shape)
        if (origin is UNREPORTED and not _is_meant(call, source, result, infinite)) or (
            origin is SENTINEL and harms
        ):
            inf_from_data = inf_from_data | infinite
        elif origin is SENTINEL or (origin is UNREPORTED and None in sources[source]):
            marks.add(inherited, SENTINEL, infinite & ~result.neginf)  # a -inf needs no mark
        elif origin is not UNREPORTED:
            harmless = result.nowhere if harms else infinite & result.neginf
            marks.add(inherited, origin, harmless)
            marks.add(inherited, harmful(origin), (infinite & ~harmless) | made_nan)
            if origin.explains_nan(call.policy):
                new_nan = new_nan & ~where

    if some(new_inf & result.neginf):
        new_inf = new_inf & ~(result.neginf & _from_mask_values(call, result, new_inf))
    if any(isinstance(x, str) and x in _EXTREMES for x in given(call.args, call.kwargs)):
        marks.add(inherited, SENTINEL, new_inf)  # the maximum of an empty segment
        new_inf = result.nowhere
    if call.communicated:  # what looks new may have come from another rank
        nan_from_data, inf_from_data = nan_from_data | new_nan, inf_from_data | new_inf
    else:
        _find_births(call, result, new_nan, new_inf, verdict)
    verdict.find("inf", result, inf_from_data)
    verdict.find("nan", result, nan_from_data)


def _extend_to_all_nans_caused(call: Call, result: Value, reached: dict[Source, Tensor]) -> None:
    """With pivoting, say, a NaN reaches further on the real values than it did on the probe's."""
    carriers = [source for source in reached if source.is_nan]
    rest = reduce(lambda left, source: left & ~reached[source], carriers, result.nan)
    if carriers and some(rest):
        without = pick(call.rerun(lambda value: value.raw.masked_fill(value.nan, 1)), result)
        if without is not None:
            reached |= {source: reached[source] | (rest & ~without.isnan()) for source in carriers}


def _is_meant(call: Call, source: Source, result: Value, infinite: Tensor) -> bool:
    """Whether an unreported +inf is a bound, or on its way to being a mask: `-tensor(inf)`."""
    if call.op.takes_bounds:
        return True
    constant = all(value.finite or not value.shape for value in call.operands)
    negated = call.op.elementwise and not some(infinite & ~result.neginf)
    return negated and (constant or call.op.key in rows.NEGATIONS)


def _from_mask_values(call: Call, result: Value, new_inf: Tensor) -> Tensor:
    masks: Elements = {}
    for value in call.inputs:
        if isinstance(value, Value) and value.dtype.is_floating_point:
            if call.multiplies(value):
                continue
            level = mask_level(value.dtype, result.dtype)
            if not extremes(value.raw)[0] > level and some(mask := value.data <= level):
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
    tensors = [value.raw for value in call.operands]
    large = could_overflow(tensors, result.dtype) or largest_finite(tensors) > _EXP_LIMIT
    suspect = large or _zeros_match(call, new_inf)
    return result.nowhere if suspect else ~result.nowhere


def _find_births(
    call: Call, result: Value, new_nan: Tensor, new_inf: Tensor, verdict: Verdict
) -> None:
    has_nan, has_inf = some(new_nan), some(new_inf)
    if not (has_nan or has_inf):
        return
    key, inner = call.op.key, None
    if call.is_tangent:
        exact = torch.tensor(poles.derivative_has_poles(key))
    elif call.aligned and poles.has_poles(key):
        exact = poles.at_pole(key, [x.data if isinstance(x, Value) else x for x in call.inputs])
    elif call.repeatable or (call.whole and call.whole.repeatable):
        inner = call.inner
        exact = torch.tensor(inner.category == "divide" if inner else poles.has_poles(key))
        if has_nan and inner and inner.overflowed:
            new_inf, exact = new_inf | new_nan, torch.tensor(False)
    else:
        exact = torch.tensor(poles.has_poles(key) or _zeros_match(call, new_inf))
    exact = exact.to(new_inf.device)
    verdict.find(infinity_category(exact=True), result, new_inf & exact, None, inner)
    verdict.find(infinity_category(exact=False), result, new_inf & ~exact, None, inner)
    verdict.find("invalid", result, new_nan, None, inner)


def _zeros_match(call: Call, new_inf: Tensor) -> bool:
    """Whether the infinities are exactly where an operand is zero: the sign of a pole."""
    same_shape = (v for v in call.operands if v.raw.shape == new_inf.shape and not v.stand_in)
    return any(torch.equal(value.data.to(new_inf.device) == 0, new_inf) for value in same_shape)


def sources_of(call: Call) -> dict[Source, Elements]:
    found: dict[Source, Elements] = {}
    for value in call.inputs:
        if isinstance(value, Value):
            for origin, is_nan, mask in classify(value):
                found.setdefault(Source(origin, is_nan, call.multiplies(value)), {})[value] = mask
        elif isinstance(value, float | complex) and not cmath.isfinite(value):
            if cmath.isnan(value):
                source = Source(UNREPORTED, True)
            elif call.op.elementwise and call.op.key not in rows.LIMITED:
                source = Source(SENTINEL if value.real < 0 else UNREPORTED, False)
            else:
                continue  # the order of a norm, or a limit
            found.setdefault(source, {})[None] = torch.tensor(True)
    return found


def reach(call: Call, result: Value, masks: Elements) -> Tensor:
    """The result's elements that depend on the masked ones. When in doubt, all of them."""
    everywhere = ~result.nowhere
    if None in masks:
        return everywhere
    if call.aligned:
        reached = result.nowhere
        for mask in masks.values():
            reached = reached | mask.to(reached.device)
        return reached
    if call.op.skips_nan or any(
        not some(~mask) or (value and value.dtype in INTEGERS) for value, mask in masks.items()
    ):
        return everywhere

    def probe(value: Value) -> Tensor:
        if not is_inexact(value.dtype):
            return value.raw
        ones = torch.ones_like(value.raw)
        return ones.masked_fill_(masks[value], torch.nan) if value in masks else ones

    again = pick(call.rerun(probe), result)
    if again is None:
        return everywhere
    reached = ~again.isfinite()
    # Some kernels treat a NaN unlike an infinity, and then the probe tells nothing.
    return reached if some(reached) else everywhere
