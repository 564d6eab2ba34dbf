"""Verdicts on a change of dtype. They are read off the source, wherever it is written to."""

import math

import torch
from torch import Tensor

from .._core import marks
from .._core.call import Call, Verdict, pick
from .._core.contents import widen
from .._core.origins import SENTINEL, UNREPORTED, Origin, harmful
from .._core.parts import first_index, some
from .._core.value import Value, classify
from .._ops.arguments import converted
from .._ops.limits import INTEGERS, is_inexact, limits, mask_level, narrows
from .._ops.table import Kind


def judge_cast(call: Call, result: Value, verdict: Verdict) -> None:
    """For any move: several kinds convert what they copy."""
    judge_move(call, result, verdict)
    for source in converted(call.op, call.args, call.kwargs):
        if isinstance(source, Value):
            _judge_conversion(call, source, result, verdict)
        elif isinstance(source, int | float) and source <= -1 and result.dtype is torch.uint8:
            verdict.find("over", result, result.data == int(source) % 256, "out of range", source)


def _judge_conversion(call: Call, value: Value, result: Value, verdict: Verdict) -> None:
    quantized = call.op.quantizes
    if not (quantized or narrows(value.dtype, result.dtype)):
        return

    def landed(mask: Tensor) -> Tensor:
        if not (call.aligned or call.repeatable):
            return result.bad if not result.finite else ~result.nowhere
        return carried(call, result, {value: mask}, None)

    def report(category: str, mask: Tensor, symptom: str | None) -> None:
        if some(mask):
            first = value.data[first_index(mask)].item()
            verdict.find(category, result, landed(mask), symptom, first)

    if not quantized:  # whose scale is chosen to clip outliers
        unfit, symptom = _too_large(value, result.dtype)
        for origin, mask in value.marks.items():
            unfit = unfit & ~mask if origin.held else unfit
        report("over", unfit, symptom)
    if result.dtype in INTEGERS or quantized:
        new, inherited = value.nowhere, verdict.marks_on(result)
        for origin, is_nan, mask in classify(value):
            is_news = origin is UNREPORTED or not origin.explains_nan(call.policy, is_nan=is_nan)
            if is_news and (is_nan or not quantized):
                new = new | mask
            if origin.held:
                inherited.pop(origin, None)
                marks.add(inherited, harmful(origin), landed(mask))
        report("invalid", new, "made from NaN or inf")


def _too_large(value: Value, target: torch.dtype) -> tuple[Tensor, str | None]:
    floor, ceiling = limits(target)
    data = value.data
    if data.is_complex():
        parts = torch.view_as_real(data.resolve_conj())
        data = parts.abs().amax(-1) if target.is_complex else parts[..., 0]
    if not data.is_floating_point() and target in INTEGERS:
        lowest, highest = limits(data.dtype)
        return (data < int(max(floor, lowest))) | (
            data > int(min(ceiling, highest))
        ), "out of range"
    data = widen(data, torch.float64)
    if target in INTEGERS:
        whole = data.trunc()
        beyond = (whole < float(floor)) | (whole >= float(ceiling + 1))
        return (data.isfinite() & beyond).to(value.raw.device), "out of range"
    half_step = torch.finfo(target).eps * 2 ** math.floor(math.log2(ceiling)) / 2
    saturates = not torch.tensor(math.inf).to(target).to(torch.complex64).isinf()
    beyond = data.abs() > ceiling + half_step if saturates else data.abs() >= ceiling + half_step
    is_mask = data <= mask_level(value.dtype, target)
    return (beyond & data.isfinite() & ~is_mask).to(
        value.raw.device
    ), "out of range" if saturates else None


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
    target = next((value for value in call.operands if value.position in call.op.writes), None)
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
