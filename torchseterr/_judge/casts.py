"""Verdicts on a change of dtype. They are read off the source, wherever it is written to."""

import math
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from .._ops.arguments import converted
from .._ops.limits import INTEGERS, limits, mask_level, narrows
from .._torch_private import version
from . import marks
from .call import Call, Verdict
from .fault import UNREPORTED
from .floats import covers_nan
from .masks import first_index, some
from .moves import carried, judge_move
from .sources import classify, harmful
from .value import Value

#: Storages that `torch.empty` made. Until they are written, their values mean nothing.
UNINITIALISED: WeakSet[UntypedStorage] = WeakSet()


def is_uninitialised(values: Tensor | None) -> bool:
    return values is not None and values.untyped_storage() in UNINITIALISED and not version(values)


def judge_cast(call: Call, result: Value, verdict: Verdict) -> None:
    """For any move: several kinds convert what they copy."""
    judge_move(call, result, verdict)
    for source in converted(call.op, call.args, call.kwargs):
        if isinstance(source, Value):
            _judge_conversion(call, source, result, verdict)
        elif isinstance(source, int | float) and source <= -1 and result.dtype is torch.uint8:
            verdict.find("over", result, result.data == int(source) % 256, "out of range", source)


def _judge_conversion(call: Call, value: Value, result: Value, verdict: Verdict) -> None:
    quantized = call.op.key.startswith("quantize")
    if not (quantized or narrows(value.dtype, result.dtype)):
        return
    if is_uninitialised(value.home):
        return

    def landed(mask: Tensor) -> Tensor:
        if value.stand_in or not (call.aligned or call.repeatable):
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
            is_news = origin is UNREPORTED or not (is_nan or covers_nan(origin, call))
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
    data = data.double()
    if target in INTEGERS:
        whole = data.trunc()
        return data.isfinite() & (
            (whole < float(floor)) | (whole >= float(ceiling + 1))
        ), "out of range"
    half_step = torch.finfo(target).eps * 2 ** math.floor(math.log2(ceiling)) / 2
    saturates = not torch.tensor(math.inf).to(target).to(torch.complex64).isinf()
    beyond = data.abs() > ceiling + half_step if saturates else data.abs() >= ceiling + half_step
    is_mask = data <= mask_level(value.dtype, target)
    return beyond & data.isfinite() & ~is_mask, "out of range" if saturates else None
