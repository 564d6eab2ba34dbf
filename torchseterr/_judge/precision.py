"""`precision`: finite, but further from the wider result than rounding explains."""

from functools import partial

import torch
from torch import Tensor

from .._ops.limits import FLOATS, is_inexact
from .._screen.immediate import is_finite
from .call import Call, Verdict
from .value import Value

#: float32 kernels add up in float32, so they are held to float16's epsilon and not their own.
_FINEST = torch.finfo(torch.float16).eps
#: A few random roundings of the inputs stand for all, so their effect gets a margin.
_DRAWS, _MARGIN = 2, 1.5


def judge_precision(call: Call, result: Value, verdict: Verdict) -> None:
    if result.dtype not in FLOATS or call.op.elementwise or result.raw.numel() == 0:
        return
    # The vectors of a decomposition are not unique.
    if call.op.key in ("svd", "eig", "eigh", "qr") or (wide := call.widened(result)) is None:
        return
    if call.op.key in ("arange", "linspace", "range"):
        collide = (result.data.diff() == 0) & (wide.diff() != 0)
        mask = torch.cat([collide.new_zeros(1), collide])
        verdict.find("precision", result, mask, "equal to the one before", wide)
        return
    info = torch.finfo(result.dtype)
    error, size = (wide - result.data).abs_(), wide.abs()
    comparable = ~result.nowhere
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
        torch.equal(first[value.place].nan_to_num(), value.raw.nan_to_num())  # type: ignore[index]
        for value in call.results
    )
