"""Wraparound: the call runs again in float64, where a wrapped result is off by 2**bits."""

import torch
from torch import Tensor

from .._core.call import Call, Verdict
from .._core.contents import widen
from .._core.origins import UNREPORTED
from .._core.parts import is_large, some
from .._core.value import Value, classify
from .._ops import rows
from .._ops.limits import INTEGERS
from .splitting import split


def judge_integers(call: Call, result: Value, verdict: Verdict) -> None:
    if (exact := unwrapped(call, result)) is None:
        return
    wrapped = is_wrapped(call, result, exact)
    for origin, mask in verdict.marks_on(result).items():
        if origin.held:  # already garbage
            wrapped = wrapped & ~mask
    if not all(value.finite for value in call.operands):  # `sum(dtype=int)`
        if any(origin is UNREPORTED for value in call.operands for origin, _, _ in classify(value)):
            verdict.find("invalid", result, ~exact.isfinite(), "made from NaN or inf")
        wrapped = wrapped & exact.isfinite().to(wrapped.device)
    verdict.find("over", result, wrapped, "wrapped around", exact)


def is_wrapped(call: Call, result: Value, exact: Tensor) -> Tensor:
    """Half of the narrowest dtype's range is far more than float64 rounds by, except near 2**64."""
    bits = 8 * min(
        value.dtype.itemsize for value in (result, *call.operands) if value.dtype in INTEGERS
    )
    distance = (exact - result.raw.to(exact.device)).abs_()
    if bits < 8 * result.dtype.itemsize:
        distance.sub_(exact.abs().nan_to_num_(0, 0), alpha=2.0**-30)
    return (distance > 2.0 ** (bits - 1)).to(result.raw.device)


def unwrapped(call: Call, result: Value) -> Tensor | None:
    """The result in float64, with room to spare."""
    key = call.op.key
    if key == "lcm" and call.repeatable and len(call.operands) == 2:
        first, second = (widen(value.raw, torch.float64) for value in call.operands)
        divisor = torch.gcd(*(value.raw for value in call.operands)).clamp(min=1)
        return (first / divisor.to(first.device) * second).abs()

    def in_float64(value: Value) -> Tensor:
        return (
            value.raw
            if value.position in call.op.index_position
            else widen(value.raw, torch.float64)
        )

    def wider(dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if dtype in INTEGERS else dtype

    extra = {"dtype": torch.float64} if key in rows.SEQUENCES else {}
    exact = call.rerun_wide(result, torch.float64, in_float64, wider, **extra)
    if exact is not None and key == "pow":  # 0 ** -1 is defined as 0 for integers
        base = call.inputs[0]
        return exact.masked_fill(
            exact.isinf() & ((base.raw.to(exact.device) if isinstance(base, Value) else base) == 0),
            0,
        )
    return exact


def nothing_wrapped(call: Call) -> bool:
    """For a large elementwise call on unmarked integers: one wait, and not one for each slab."""
    wrapped = []
    for part in split(call):
        if (exact := unwrapped(part, part.results[0])) is not None:
            wrapped.append(is_wrapped(part, part.results[0], exact).any())
    return not (wrapped and some(torch.stack(wrapped)))


def is_large_integer_arithmetic(call: Call) -> bool:
    whole = all(value.dtype in INTEGERS for value in (*call.operands, *call.results))
    return whole and call.aligned and call.op.elementwise and is_large(call.results[0].raw)
