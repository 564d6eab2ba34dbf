"""Clears a call that only writes or passes on masks, with one wait and no flags for each element.

This is a shortcut for healthy code. It says yes only where the full verdict would find nothing.
"""

import math
import operator
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from .._core import marks
from .._core.contents import is_ordinary, storage_of
from .._core.origins import SENTINEL
from .._core.parts import slabs, stack
from .._core.screens import magnitudes, read_scalars
from .._core.value import Value
from .._ops import rows
from .._ops.arguments import Args, Kwargs, converted, given, operands_of, places, tensors_in
from .._ops.limits import FLOATS, INTEGERS, limits, mask_level
from .._ops.table import Kind, Op
from .._torch_private import unobserved
from .saving import SMALL, Overwritten
from .screen import may_wrap


class Cleared(NamedTuple):
    #: The results may hold a +inf, and any that they hold is a sentinel.
    has_sentinels: bool = False

    def mark(self, results: list[Tensor], overwritten: Overwritten) -> None:
        if not (self.has_sentinels or (overwritten.tensors and marks.MARKED)):
            return
        with unobserved():
            for value in filter(
                None, (overwritten.value_of(t) for t in results if t.dtype in FLOATS)
            ):
                for part in value.slabs():
                    found = {SENTINEL: part.raw == math.inf} if self.has_sentinels else {}
                    marks.write(part.home, found, part.region)


class _Extent(NamedTuple):
    #: Both are NaN if any value is.
    lowest: float
    highest: float
    #: The highest value that has no sentinel's mark.
    highest_unmarked: float
    lowest_finite: float
    highest_finite: float
    #: The lowest finite value that is no mask value.
    lowest_ordinary: float


def clear_in_advance(
    op: Op, args: Args, kwargs: Kwargs, overwritten: Overwritten, marked: bool
) -> Cleared | None:
    """For a call that is about to write in place. If it is cleared, nothing need be copied."""
    target = overwritten.tensors[0]
    if op.foreach or not op.repeatable or not is_ordinary(target):
        return None
    if op.kind is Kind.ARITHMETIC and not op.elementwise:
        return None
    if target.dtype in INTEGERS and op.kind is Kind.ARITHMETIC:
        return (
            None
            if marked or kwargs or op.draws_in_place or may_wrap(op, args, kwargs, target.dtype)
            else Cleared()
        )
    if (
        target.dtype not in FLOATS
        or "out" in kwargs
        or (growth := _growth(op, args, kwargs)) is None
    ):
        return None
    if op.kind is Kind.ARITHMETIC and not marked:
        if (
            target.numel() <= SMALL
            or op.key in rows.HARMLESS_IN_PLACE
            or overwritten.region is not None
        ):
            return None
        sizes = magnitudes(operands_of(args, kwargs)) + list(map(abs, _numbers(op, args, kwargs)))
        if growth * sum(sizes) < limits(target.dtype)[1] / 2:
            return Cleared()
    elif not (marked or math.inf in _numbers(op, args, kwargs)):
        return None
    with unobserved():
        return _prove(op, args, kwargs, overwritten, target.dtype, [])


def clear_afterwards(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    results: list[Tensor],
    overwritten: Overwritten,
    marked: bool,
) -> Cleared | None:
    """For a call that has met a sentinel's mark, or whose results have failed the screen."""
    if op.kind is Kind.VIEW or (op.kind is Kind.MOVE and not overwritten.tensors):
        if (
            args
            and isinstance(args[0], Tensor)
            and {storage_of(args[0])} == set(map(storage_of, results))
        ):
            return Cleared()  # a view shares its marks
    floats = [result for result in results if result.dtype in FLOATS]
    if not floats or op.foreach or not all(map(is_ordinary, results)):
        return None
    if len(floats) < len(results) and op.kind is not Kind.PICK:
        return None
    if overwritten.tensors and (
        op.kind is not Kind.ARITHMETIC or (marked and not overwritten.saved)
    ):
        return None  # the target's old values are gone
    with unobserved():
        values = [value for result in floats if (value := overwritten.value_of(result))]
        return _prove(op, args, kwargs, overwritten, floats[0].dtype, values)


def _prove(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    overwritten: Overwritten,
    dtype: torch.dtype,
    results: list[Value],
) -> Cleared | None:
    """Clears the call if its results are finite, or if all of these hold.

    - It is a copy, or arithmetic that cannot reach the end of the dtype from its finite operands.
    - Every +inf in its operands is a sentinel.
    - It makes no NaN. Before the call there are no results to show that, so infinities that could
      cancel are enough to refuse.
    """
    growth, numbers = _growth(op, args, kwargs), _numbers(op, args, kwargs)
    tensors = [
        t
        for place, arg in places(args, kwargs)
        if not op.lends_only(place, kwargs)
        for t in tensors_in(arg)
    ]
    computes = op.kind is Kind.ARITHMETIC
    converts = computes or op.kind is Kind.CAST or op.joins or op.key in rows.CONVERTING_FILLS
    sources = converted(op, args, kwargs) if not computes else tensors
    if not all(map(is_ordinary, tensors)) or any(
        isinstance(t, Tensor) and t.dtype not in FLOATS and t.dtype is not torch.bool
        for t in (sources if converts else ())
    ):
        growth = None
    if op.kind is Kind.CAST and not all(isinstance(each, Tensor | int | float) for each in sources):
        growth = None
    operands = [
        v
        for t in tensors
        if growth and t.dtype in FLOATS and (v := overwritten.value_of(t, old=True))
    ]
    extents = _survey(results, operands, dtype)
    made, given_ = extents[: len(results)], extents[len(results) :]
    if made and all(-math.inf < each.lowest <= each.highest < math.inf for each in made):
        return Cleared()
    if (
        growth is None
        or (op.factors and len(operands) != 3)
        or any(map(math.isnan, [*numbers, *(each.lowest for each in extents)]))
    ):
        return None
    writes_constants = op.kind is Kind.FILL or (op.kind is Kind.CAST and bool(op.writes))
    for value, extent in zip(operands, given_, strict=True):
        if extent.highest_unmarked == math.inf and not (
            writes_constants and value.home.numel() == 1
        ):
            return None
    if math.inf in numbers and not writes_constants:
        return None

    # A mask value may round to -inf, unless the call can turn its sign.
    turns = op.key in rows.SIGN_TURNING or (op.key in rows.SCALING and args[1] < 0)
    sizes = [
        max(-(e.lowest_finite if turns else e.lowest_ordinary), e.highest_finite) for e in given_
    ]
    level = -math.inf if turns else mask_level(torch.float32, dtype)
    constants = [abs(number) for number in numbers if level < number < math.inf]
    ceiling = limits(dtype)[1]
    if op.factors:
        left, right = (max(-each.lowest, each.highest) for each in given_[1:])
        if not (left * right * operands[1].shape[-1] + sizes[0] < ceiling / 2):
            return None
    elif computes:
        counts = [value.raw.numel() if op.key in rows.ACCUMULATING else 1 for value in operands]
        if not growth * (sum(map(operator.mul, sizes, counts)) + sum(constants)) < ceiling / 2:
            return None
    elif max(sizes + constants, default=0) > ceiling:
        return None

    below = sum(
        each.lowest == -math.inf or each.lowest_finite < each.lowest_ordinary for each in given_
    ) + (-math.inf in numbers)
    above = sum(each.highest == math.inf for each in given_) + (math.inf in numbers)
    if made:
        return Cleared(any(each.highest == math.inf for each in made))
    if computes and below + above > 1 and (turns or (below and above)):
        return None
    return Cleared(bool(above or (below and turns)))


def _growth(op: Op, args: Args, kwargs: Kwargs) -> float | None:
    """A bound on the call's finite results, as a multiple of its operands' summed magnitudes.

    `None` for a call that can do worse with a mask than to pass it on.
    """
    if not op.repeatable or op.quantizes or kwargs.get("out") is not None:
        return None
    if op.kind is not Kind.ARITHMETIC:
        return 1 if op.kind in (Kind.MOVE, Kind.VIEW, Kind.PICK, Kind.FILL, Kind.CAST) else None
    if op.factors and 0 not in op.factors:  # a product that is added to a mask
        scales = [kwargs.get(name, 1) for name in ("alpha", "beta")]
        fits = len(args) == 3 and all(
            type(each) in (int, float) and 0 < each <= 1 for each in scales
        )
        return 1 if fits and not kwargs.keys() - {"alpha", "beta"} else None
    if kwargs.keys() - {"dim", "keepdim", "dtype", "_stacklevel", "min", "max", "inplace"}:
        return None
    if op.key in rows.SCALING and len(args) == 2 and type(args[1]) in (int, float):
        if op.is_reflected or not 0 < abs(args[1]) < math.inf:
            return None
        return abs(args[1]) ** rows.SCALING[op.key]
    if op.key in rows.ADDITIVE:
        return (1 if len(args) < 3 else None) if op.elementwise else 2
    return 1 if op.key in rows.NEVER_GROWING else None


def _numbers(op: Op, args: Args, kwargs: Kwargs) -> list[float]:
    """The Python numbers that can end up in the result."""
    if op.key in rows.SCALING:
        return []
    found = [x for x in given(args, kwargs) if isinstance(x, int | float | numpy.floating)]
    whole_too = op.elementwise or op.kind in (Kind.FILL, Kind.CAST)
    return [float(x) for x in found if not isinstance(x, int) or (whole_too and abs(x) < 1e300)]


def _survey(results: list[Value], operands: list[Value], dtype: torch.dtype) -> list[_Extent]:
    """With one wait for a device. Of a result, only the lowest and highest values are taken."""
    scalars = []
    for value in (*results, *operands):
        shadow = None if value in results else marks.shadow_of(value.home, SENTINEL)
        shadow = shadow if shadow is None or value.region is None else shadow[value.region]
        level, rows_ = mask_level(value.dtype, dtype), []
        for slab in slabs(value.raw.shape):
            part = value.raw[slab] if value.raw.numel() else value.raw.new_zeros(1)
            lowest, highest = torch.aminmax(part)
            row = [lowest, highest, highest, lowest, highest, lowest]
            # On the host a look costs no wait, and spares most operands the passes below.
            if value not in results and not (
                part.is_cpu and level < lowest.item() <= highest.item() < math.inf
            ):
                if shadow is not None and value.raw.numel():
                    row[2] = part.masked_fill(shadow[slab], 0).amax()
                finite = part.nan_to_num(0, 0, 0)
                row[3:5] = torch.aminmax(finite)
                row[5] = finite.masked_fill_(finite <= level, 0).amin()
            rows_.append(stack(row))
        lows, highs = torch.aminmax(stack(rows_), dim=0)
        scalars += [lows[0], highs[1], highs[2], lows[3], highs[4], lows[5]]
    numbers = read_scalars(scalars)
    return [_Extent(*numbers[start : start + 6]) for start in range(0, len(numbers), 6)]
