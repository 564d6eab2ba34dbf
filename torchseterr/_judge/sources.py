"""Where the non-finite elements of a call's operands came from, and which results they reach."""

import cmath
from typing import NamedTuple

import torch
from torch import Tensor

from .._ops import rows
from .._ops.limits import is_inexact
from .call import Call, pick
from .fault import RECEIVED, SENTINEL, UNREPORTED, Origin, Until
from .masks import some
from .value import Value


class Source(NamedTuple):
    origin: Origin
    is_nan: bool
    #: A factor of a matrix product or a convolution, where an infinity is no mask.
    multiplied: bool = False


#: Elements of operands. A number, which touches every element, stands under `None`.
Masks = dict[Value | None, Tensor]


def sources_of(call: Call) -> dict[Source, Masks]:
    found: dict[Source, Masks] = {}
    for value in call.inputs:
        if isinstance(value, Value):
            for origin, is_nan, mask in classify(value):
                found.setdefault(Source(origin, is_nan, call.multiplies(value)), {})[value] = mask
        elif isinstance(value, float | complex) and not cmath.isfinite(value):
            if cmath.isnan(value):
                source = Source(UNREPORTED, True)
            elif call.op.elementwise and call.op.key != "softplus":
                source = Source(SENTINEL if value.real < 0 else UNREPORTED, False)
            else:
                continue  # the order of a norm, or a limit
            found.setdefault(source, {})[None] = torch.tensor(True)
    return found


def classify(value: Value) -> list[tuple[Origin, bool, Tensor]]:
    """The non-finite elements, by origin and by whether they are NaN."""
    if value.finite:
        return []
    groups, unmarked = list(value.marks.items()), value.bad
    for _, mask in groups:
        unmarked = unmarked & ~mask
    groups += [(SENTINEL, unmarked & value.neginf & ~value.nan)]
    groups += [(UNREPORTED, unmarked & (value.nan | ~value.neginf))]
    merged: dict[tuple[Origin, bool], Tensor] = {}
    for origin, mask in groups:
        origin = UNREPORTED if origin is RECEIVED else origin
        for is_nan, kind in ((True, value.nan), (False, value.inf)):
            if some(part := mask & kind):
                merged[origin, is_nan] = merged.get((origin, is_nan), part) | part
    return [(origin, is_nan, mask) for (origin, is_nan), mask in merged.items()]


def reach(call: Call, result: Value, masks: Masks) -> Tensor:
    """The result's elements that depend on the masked ones. When in doubt, all of them."""
    everywhere = ~result.nowhere
    if None in masks:
        return everywhere
    if result.stand_in and call.op.key in rows.ADDITIVE and call.op.key != "sub":
        if all(value and not some(mask & ~value.neginf) for value, mask in masks.items()):
            return result.neginf | result.nan  # adding -inf makes no +inf
    if call.aligned:
        reached = result.nowhere
        for mask in masks.values():
            reached = reached | mask.to(reached.device)
        return reached
    if call.op.key in rows.NAN_AWARE or any(not some(~mask) for mask in masks.values()):
        return everywhere

    def probe(value: Value) -> Tensor:
        if not is_inexact(value.dtype):
            return value.raw
        ones = torch.ones_like(value.raw)
        return ones.masked_fill(masks[value], torch.nan) if value in masks else ones

    again = pick(call.rerun(probe), result)
    if again is None:
        return everywhere
    reached = ~again.isfinite()
    # Some kernels treat a NaN unlike an infinity, and then the probe tells nothing.
    return reached if some(reached) else everywhere


def harmful(origin: Origin) -> Origin:
    """What a log(0) becomes once it has made a NaN, a +inf or an infinite loss."""
    if origin.until is not Until.HARM:
        return origin
    origin.sequel = origin.sequel or Origin(origin.level, origin.fault, Until.USE)
    return origin.sequel
