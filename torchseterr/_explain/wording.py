"""Phrases that several explanations share."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec

import torch
from torch import Tensor

from .._core.births import Details
from .._core.microscope import Inner
from .._core.streams import autocast_state
from .._event import number
from .._ops import rows
from .._ops.arguments import leaves
from .._ops.limits import INTEGERS, WIDER, limits, more_range_than, name_of

_P = ParamSpec("_P")
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "remainder": "%"}


UNMOVED = "unchanged by an update"


def best_effort(explain: Callable[_P, Details | None]) -> Callable[_P, Details]:
    """An explanation that fails must not hide the event."""

    @wraps(explain)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> Details:
        try:
            return explain(*args, **kwargs) or {}
        except Exception:
            logging.getLogger("torchseterr").debug("no explanation", exc_info=True)
            return {}

    return guarded


def because(why: str, advice: str | None = None) -> Details:
    return {"why": why, "advice": advice}


def element(tensor: Tensor, shape: Sequence[int], index: tuple[int, ...]) -> complex:
    return tensor.expand(*shape)[index].item() if shape else tensor.reshape(()).item()


def expression(key: str, numbers: Sequence[complex]) -> str:
    if key in _SYMBOLS and len(numbers) == 2:
        left, right = map(number, numbers[:2])
        return f"{f'({left})' if key == 'pow' and '-' in left[0] else left} {_SYMBOLS[key]} {right}"
    if key == "reciprocal":
        return f"1 / {number(numbers[0])}"
    if key == "addcdiv":
        return expression("div", numbers[1:3])
    return f"{key}({', '.join(map(number, numbers))})"


def inner_numbers(inner: Inner) -> list[complex] | None:
    """The operands of an elementwise inner op at its first bad element."""
    if not inner.op.elementwise:
        return None
    inputs = (leaf for arg in (*inner.args, *inner.kwargs.values()) for leaf in leaves(arg))
    return [
        element(x, inner.shape, inner.index) if isinstance(x, Tensor) else x
        for x in inputs
        if isinstance(x, Tensor | int | float | complex)
    ]


def range_of(dtype: torch.dtype, value: complex = 1) -> str:
    """Such as "float16 ends at 65,504"."""
    end = limits(dtype)[value.real >= 0]
    whole = abs(end) < 1e6 or dtype in INTEGERS
    return f"{name_of(dtype)} {'ends' if end else 'starts'} at {number(int(end) if whole else end)}"


def more_range(dtype: torch.dtype) -> str:
    if dtype is not torch.float16:
        return "scale or clamp the values, or work in log space; look for what makes them grow"
    if dtype in autocast_state().values():
        return (
            "autocast chose float16 here, whatever the operands are: give it dtype=torch.bfloat16, "
            "or put this part under torch.autocast(..., enabled=False) with float32 operands"
        )
    return "bfloat16, or run this part in float32"


def margin_advice(what: str, point: complex, dtype: torch.dtype) -> str:
    """To keep an operand off a point, by a margin that the dtype does not round away."""
    advice = f"keep {what}, with clamp or an epsilon"
    if dtype not in (torch.float16, torch.bfloat16):
        return advice
    if point:
        return (
            f"{advice} of at least {number(spacing(abs(point), dtype))}, as {name_of(dtype)} "
            "rounds a smaller one away; or compute the operand in float32"
        )
    least = " of at least 6e-05" if dtype is torch.float16 else ""
    return f"{advice}{least}, put on the operand itself: in {name_of(dtype)}, 1 - 1e-4 is already 1"


def wider_name(dtype: torch.dtype) -> str:
    return name_of(more_range_than(dtype) or dtype)


def explain_inner(inner: Inner, place: str) -> Details | None:
    """What went wrong in an inner op. `place` is "inside the call" or the like."""
    dtype, numbers = inner.dtype, inner_numbers(inner)
    step = expression(inner.op.key, numbers) if numbers else inner.op.key
    if inner.overflowed:
        wide = (
            "" if inner.wide is None else f" (in {wider_name(dtype)} it gives {number(inner.wide)})"
        )
        step = step if numbers else in_words(inner.op.key)
        return because(f"{place}, {step} overflowed{wide}; {range_of(dtype)}", more_range(dtype))
    if not numbers:
        return None
    if inner.vanished and 0 in numbers:
        constant, where = inner.vanished
        return vanished_epsilon(constant, where, f"{place} comes {step}")
    if inner.underflowed_in and 0 in numbers:
        cause = f"{inner.underflowed_in} underflowed to zero in {name_of(dtype)}"
        why = f"{place}, {cause}, and then comes {step}"
        return because(why, "a wider dtype, or keep the operand away from zero")
    verdict = "is infinite" if inner.category == "divide" else "is undefined"
    return because(f"{place} comes {step}, which {verdict}")


def vanished_epsilon(constant: float, dtype: torch.dtype, outcome: str) -> Details:
    return because(
        f"the epsilon {constant:g} rounds to zero in {name_of(dtype)}, so {outcome}",
        f"an epsilon of at least {torch.finfo(dtype).tiny:.0e}, or a wider dtype",
    )


def in_words(key: str) -> str:
    return "the cast" if key in rows.CASTS else key


def spacing(value: float, dtype: torch.dtype) -> float:
    """The distance from a value to the next larger one that the dtype holds."""
    return float(
        torch.finfo(dtype).eps
        * 2.0 ** (math.frexp(max(abs(value), torch.finfo(dtype).tiny))[1] - 1)
    )


def explain_unmoved(value: float, dtype: torch.dtype) -> Details:
    return because(
        f"next to {number(value)}, {name_of(dtype)} has steps of {number(spacing(value, dtype))}, "
        "and the update is less than half of one",
        f"keep what is updated in {name_of(WIDER[dtype])}",
    )


def told_apart(first: complex, second: complex) -> tuple[str, str]:
    """Two numbers, with as many figures as it takes to see that they differ."""
    pairs = ((f"{first:.{n}g}", f"{second:.{n}g}") for n in range(4, 18))
    return next((pair for pair in pairs if pair[0] != pair[1]), (number(first), number(second)))
