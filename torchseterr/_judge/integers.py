"""Wraparound: the call runs again in float64, where a wrapped result is off by 2**bits."""

from typing import Any

import torch
from torch import Tensor

from .._ops.limits import INTEGERS
from .call import Call, Verdict, pick
from .fault import UNREPORTED
from .sources import classify
from .value import Value

_FACTORIES = ("arange", "range", "linspace", "logspace")


def judge_integers(call: Call, result: Value, verdict: Verdict) -> None:
    if call.flags is not None:
        wrapped, exact = torch.tensor(call.flags.get("over", False)), None
    elif (exact := unwrapped(call, result)) is not None:
        wrapped = is_wrapped(result, exact)
    else:
        return
    for origin, mask in verdict.marks_on(result).items():
        if origin.held:  # already garbage
            wrapped = wrapped & ~mask
    if exact is not None and not all(value.finite for value in call.operands):  # `sum(dtype=int)`
        if any(origin is UNREPORTED for value in call.operands for origin, _, _ in classify(value)):
            verdict.find("invalid", result, ~exact.isfinite(), "made from NaN or inf")
        wrapped = wrapped & exact.isfinite()
    verdict.find("over", result, wrapped, "wrapped around", exact)


def is_wrapped(result: Value, exact: Tensor) -> Tensor:
    # Rounding in float64 is far below this distance, even for int64.
    distance = (exact - result.raw.to(exact.device).double()).abs()
    return (distance > 2.0 ** (8 * result.dtype.itemsize - 1)).to(result.raw.device)


def unwrapped(call: Call, result: Value) -> Tensor | None:
    """The result in float64, with room to spare."""
    key = call.op.key
    if key == "lcm" and call.repeatable and len(call.operands) == 2:
        first, second = (value.raw for value in call.operands)
        return (first.double() / torch.gcd(first, second).clamp(min=1) * second).abs()
    # An index has the dtype int64 too, so it is known by its name.
    indexed = key.startswith(("index_", "scatter", "put"))

    def widen(value: Value) -> Tensor:
        is_index = indexed and value.place in (
            (1, "indices", "index") if "put" in key else (2, "index")
        )
        return value.raw if is_index else value.raw.double()

    def widen_dtype(dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if dtype in INTEGERS else dtype

    extra: dict[str, Any] = {"dtype": torch.float64} if key in _FACTORIES else {}
    exact = pick(call.rerun(widen, widen_dtype, **extra), result)
    if exact is not None and key == "pow":  # 0 ** -1 is defined as 0 for integers
        base = call.inputs[0]
        return exact.masked_fill(
            exact.isinf() & ((base.raw if isinstance(base, Value) else base) == 0), 0
        )
    return exact
