"""Marks follow copies and selections, and a fill marks the +inf that it writes."""

import math

import torch
from torch import Tensor

from .._ops.limits import is_inexact, limits, mask_level
from .._ops.table import Kind
from . import marks
from .call import Call, Verdict, pick
from .fault import SENTINEL, UNREPORTED, Origin
from .masks import some
from .sources import classify
from .value import Value


def judge_move(call: Call, result: Value, verdict: Verdict) -> None:
    origins = {origin for value in call.operands for origin in value.marks}
    for origin in origins:
        masks = {value: value.marks[origin] for value in call.operands if origin in value.marks}
        marks.add(verdict.marks_on(result), origin, carried(call, result, masks, origin))
    if call.op.kind is Kind.FILL or (call.op.kind is Kind.CAST and call.op.writes):
        _judge_constant(call, result, verdict)


def carried(call: Call, result: Value, masks: dict[Value, Tensor], origin: Origin | None) -> Tensor:
    """The elements of the result that are copies of the masked ones."""
    if call.aligned:
        return next(iter(masks.values())).to(result.raw.device)
    if result.stand_in and call.op.kind is Kind.CAST and not call.op.writes:
        if not any(is_inexact(value.dtype) for value in masks):  # garbage, which a cast keeps
            return ~result.nowhere
    all_the_bad = origin is not None and all(
        torch.equal(masks[value], value.bad) if value in masks else value.finite
        for value in call.operands
    )
    constants = any(isinstance(x, float) and not math.isfinite(x) for x in call.inputs)
    if call.op.kind is not Kind.PICK and (constants or not all_the_bad):
        # What changes when the masked elements change is a copy of them.
        first, second = (pick(_rerun_with(call, masks, filler), result) for filler in (0, 1))
        if first is not None and second is not None:
            return (first != second) & (first == first)
    kinds = result.nowhere
    for value, mask in masks.items():
        for mine, theirs in ((value.nan, result.nan), (value.inf, result.inf)):
            if some(mask & mine):
                kinds = kinds | theirs
    return kinds


def _rerun_with(call: Call, masks: dict[Value, Tensor], filler: int) -> list[Tensor] | None:
    return call.rerun(lambda v: v.raw.masked_fill(masks[v], filler) if v in masks else v.raw)


def _judge_constant(call: Call, result: Value, verdict: Verdict) -> None:
    if not is_inexact(result.dtype) or result.finite:
        return
    target = next((value for value in call.operands if value.place in call.op.writes), None)
    single = [
        v for v in call.operands if math.prod(v.shape) == 1 and v is not target and not v.marks
    ]
    constants = [x for x in call.inputs if not isinstance(x, Value | complex)]
    constants += [math.inf for value in single if some(value.inf & ~value.neginf)]
    # The infinities that were there before are not this call's doing.
    old = {
        value: mask
        for value in call.operands
        if value not in single and value is not target
        for origin, is_nan, mask in classify(value)
        if origin is UNREPORTED and not is_nan
    }
    fresh = result.inf & ~carried(call, result, old, None) if old else result.inf
    if target is not None and call.repeatable:
        wiped = pick(
            call.rerun(lambda v: torch.zeros_like(v.raw) if v is target else v.raw), result
        )
        fresh = fresh if wiped is None else fresh & wiped.isinf()
    for mask in verdict.marks_on(result).values():
        fresh = fresh & ~mask
    floor, ceiling = limits(result.dtype)
    for constant in constants:
        if constant == math.inf:
            marks.add(verdict.marks_on(result), SENTINEL, fresh & ~result.neginf)
        elif call.op.kind is Kind.FILL and constant > ceiling:
            verdict.find("over", result, fresh & ~result.neginf, None, constant)
        elif (
            call.op.kind is Kind.FILL and mask_level(torch.float32, result.dtype) < constant < floor
        ):
            verdict.find("over", result, fresh & result.neginf, None, constant)
