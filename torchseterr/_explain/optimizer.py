"""Explains a fault in an optimizer's update."""

from typing import Any

from .._core.births import Details
from .._core.microscope import Inner, vanishes
from .._core.value import Value
from .._event import number
from .wording import (
    because,
    best_effort,
    element,
    explain_inner,
    inner_numbers,
    range_of,
    vanished_epsilon,
)


@best_effort
def explain_update(inner: Inner, arguments: dict[str, Any], grad: Value | None) -> Details | None:
    dtype, eps = inner.dtype, arguments.get("eps")
    if inner.overflowed:  # the copy's other operands are not those that the real step had
        why = f"its {inner.op.key} overflowed"
        if grad and grad.raw.shape == inner.shape:
            why += (
                f" where the gradient is {number(element(grad.data, grad.raw.shape, inner.index))}"
            )
        advice = "clip the gradients, lower the learning rate, or keep float32 weights"
        return because(f"{why}; {range_of(dtype)}", advice)
    if isinstance(eps, float) and 0 in (inner_numbers(inner) or []):
        if not eps:
            return because("eps is 0, and so is the gradient's scale", "a positive eps")
        if vanishes(eps, dtype):
            return vanished_epsilon(eps, dtype, "the update divides by zero")
    return explain_inner(inner, "in a step on a copy")


def explain_setting(name: str, value: float) -> Details:
    return because(f"{name} is {value}", "look at what sets it, such as a scheduler")


def explain_infinity() -> Details:
    return because("the update made a NaN of an infinite gradient, parameter or state")


def explain_state(value: Value) -> Details:
    return because(
        f"a step from finite values is sound, so {value.name} or the optimizer's state was NaN or "
        "infinite before it",
        "look at the checkpoint; a parameter that holds -inf on purpose cannot have weight decay",
    )


def explain_foreign_update() -> Details:
    return because(
        "the gradients were finite, and the update was checked as one call",
        "run it without deferred, which names the call inside the optimizer",
    )
