"""`precision`: results that are finite, and that a dtype has made wrong for want of digits."""

from functools import partial

import torch
from torch import Tensor

from .._core.call import Call, Verdict
from .._core.parts import some
from .._core.screens import extremes, is_finite, magnitude, magnitudes
from .._core.value import Value
from .._explain.wording import UNMOVED
from .._ops import rows
from .._ops.arguments import converted
from .._ops.limits import FLOATS, INTEGERS, is_inexact, limits
from .._ops.table import Kind, Op
from .._site.modules import is_in_a_module_call, is_kept_by

#: float32 kernels add up in float32, so they are held to float16's epsilon and not their own.
_FINEST = torch.finfo(torch.float16).eps
#: A few random roundings of the inputs stand for all, so their effect gets a margin.
_DRAWS, _MARGIN = 2, 1.5


def _judge_error(call: Call, result: Value, verdict: Verdict) -> None:
    """Finite, but further from the result in a wider dtype than rounding explains."""
    if call.op.elementwise or call.op.kind is Kind.CAST:
        return
    # The vectors of a decomposition are not unique.
    if call.op.key in rows.DECOMPOSITIONS or (wide := call.widened(result)) is None:
        return
    data = result.data.to(wide.device)
    if call.op.key in rows.SEQUENCES:
        collide = (data.diff() == 0) & (wide.diff() != 0)
        mask = torch.cat([collide.new_zeros(1), collide])
        verdict.find("precision", result, mask, "equal to the one before", wide)
        return
    info = torch.finfo(result.dtype)
    error, size = (wide - data).abs_(), wide.abs()
    comparable = ~result.nowhere.to(wide.device)
    if not is_finite(error):
        comparable = error.isfinite()
        error, size = error.where(comparable, 0), size.where(comparable, 0)
    tolerance = max(info.eps, _FINEST) * size.amax() + info.tiny
    if error.amax() <= tolerance or _is_random(call):
        return
    # Cancellation magnifies the rounding of the inputs, through no fault of the call.
    eps, effect = max(info.eps, _FINEST / 64), 0.0
    for seed in range(_DRAWS):
        moved = call.widened(result, partial(_jittered, eps, seed))
        if moved is not None:
            effect = max(
                effect, (moved - wide).abs().where(comparable, 0).nan_to_num().max().item()
            )
    tolerance = tolerance + _MARGIN * effect
    verdict.find("precision", result, error > tolerance, "too far off", wide)


def _jittered(eps: float, seed: int, value: Value, data: Tensor) -> Tensor:
    if not is_inexact(data.dtype):
        return data
    generator = torch.Generator(data.device).manual_seed(seed)
    signs = torch.randint(2, data.shape, generator=generator, device=data.device) - 0.5
    return data * (1 + eps * signs.to(data.dtype))


def _is_random(call: Call) -> bool:
    """Whether the call draws numbers, which a rerun would draw anew."""
    first = call.rerun()
    return first is None or not all(
        torch.equal(first[value.position].nan_to_num(), value.raw.nan_to_num())  # type: ignore[index]
        for value in call.results
    )


def may_lose_precision(op: Op, operands: list[Tensor], results: list[Tensor]) -> bool:
    """The screen for these rules."""
    if not (floats := [each for each in results if each.dtype in FLOATS]):
        return False
    if op.kind is Kind.ARITHMETIC and (
        not op.elementwise or (op.key in rows.UPDATES and (op.writes or not is_in_a_module_call()))
    ):
        return True
    return any(
        _has_more_digits(each.dtype, floats[0].dtype) for each in operands
    ) or 0 in magnitudes(floats)


def judge_precision(call: Call, result: Value, verdict: Verdict) -> None:
    """The first rule that finds something is the one that is reported."""
    count = len(verdict.findings)
    for rule in (
        _judge_whole_numbers,
        _judge_vanishing,
        _judge_narrowing,
        _judge_update,
        _judge_error,
    ):
        if result.dtype in FLOATS and result.raw.numel() and len(verdict.findings) == count:
            rule(call, result, verdict)


def _has_more_digits(source: torch.dtype, target: torch.dtype) -> bool:
    if source in INTEGERS:
        return limits(source)[1] > 2 / torch.finfo(target).eps
    return source in FLOATS and torch.finfo(source).eps < torch.finfo(target).eps


def _judge_whole_numbers(call: Call, result: Value, verdict: Verdict) -> None:
    """Positions, ids or time steps that a cast, a promotion or autocast has changed."""
    is_cast = call.op.kind is Kind.CAST
    for value in call.operands:
        # An elementwise kernel takes a tensor with no dimensions as a number, in full precision.
        is_converted = is_cast or (call.op.elementwise and value.shape) or call.multiplies(value)
        if not (is_converted and _has_more_digits(value.dtype, result.dtype) and value.finite):
            continue
        data, rounded = value.data, value.data.to(result.dtype)
        changed = (rounded.to(data.dtype) != data) & rounded.isfinite()
        if data.is_floating_point():  # in which every very large value is whole
            if (
                some(data != data.round())
                or magnitude(data.abs().amax()) > 2 / torch.finfo(data.dtype).eps
            ):
                continue
        lowest, highest = extremes(data[changed])
        if some(changed) and not lowest == highest < 0:  # which is a mask, such as -10,000
            where = changed if call.aligned else ~result.nowhere
            verdict.find(
                "precision",
                result,
                where,
                "made from whole numbers that were rounded",
                data[changed][0].item(),
            )
            return


def _judge_vanishing(call: Call, result: Value, verdict: Verdict) -> None:
    """The whole result has underflowed to zero."""
    if magnitude((result.whole or result).raw) or call.op.key in rows.EXACT_NEAR_ZERO:
        return
    wide = _source(call, result) if call.op.kind is Kind.CAST else call.widened(result)
    if (
        wide is not None
        and 0
        < magnitude(wide.abs().amax())
        < torch.finfo(result.dtype).tiny * torch.finfo(result.dtype).eps
    ):
        verdict.find("precision", result, wide != 0, "zero, as is the whole result", wide)


def _judge_narrowing(call: Call, result: Value, verdict: Verdict) -> None:
    """Values that lie close together, such as biases in a narrow band, become indistinguishable.

    Inside a model, activations such as the weights of a flat softmax do that with no harm done.
    """
    source = _source(call, result) if call.op.kind is Kind.CAST else None
    if source is None or source.dtype not in FLOATS or source.numel() < 8 or not result.finite:
        return
    error = (source - result.data.to(source)).square().mean().sqrt().item()
    spread, mean = (each.item() for each in torch.std_mean(source))
    # A gain near 1 is only ever a factor, whose relative error is all that matters.
    if spread and error > (0.3 if abs(mean) < 2 else 0.1) * spread and not is_in_a_module_call():
        verdict.find(
            "precision", result, source != result.data.to(source), "rounded together", source
        )


def _source(call: Call, result: Value) -> Tensor | None:
    source = next(iter(converted(call.op, call.args, call.kwargs)), None)
    fits = isinstance(source, Value) and source.raw.shape == result.raw.shape
    return source.data if isinstance(source, Value) and fits else None


def _judge_update(call: Call, result: Value, verdict: Verdict) -> None:
    """An update that is not zero, and leaves most of its target as it was.

    An epsilon, a mask and a model's residual additions are absorbed as a matter of course.
    """
    if (
        call.op.key not in rows.UPDATES
        or not call.aligned
        or call.operands[0].raw.shape != result.raw.shape
    ):
        return
    target = call.operands[0]
    if is_in_a_module_call() and not (
        call.op.writes and is_kept_by(call.site.modules[0], target.home)
    ):
        return
    if target.stand_in or (wide := call.widened(result)) is None:
        return
    step = (wide - target.data.to(wide.device)).abs().to(result.raw.device, torch.float32)
    # In float32, an average that has converged loses its updates too, so only whole steps count.
    is_coarse = result.dtype.itemsize == 2 and len(call.operands) > 1
    lost = (
        (result.data == target.data) & (step > 0 if is_coarse else step >= 1) & (target.data > -1e4)
    )
    if 2 * result.count(lost) > lost.numel():
        verdict.find("precision", result, lost, UNMOVED, wide)
