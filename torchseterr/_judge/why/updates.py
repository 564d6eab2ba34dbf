"""Explains a fault in an optimizer's update."""

from typing import Any

from ..._event import number
from ..microscope import Inner
from ..value import Value
from .wording import (
    Explanation,
    because,
    best_effort,
    element,
    explain_inner,
    inner_numbers,
    range_of,
    vanished_epsilon,
)


@best_effort
def explain_update(
    inner: Inner, arguments: dict[str, Any], grad: Value | None
) -> Explanation | None:
    dtype, eps = inner.result.dtype, arguments.get("eps")
    if inner.overflowed:  # the copy's other operands are not those that the real step had
        why = f"its {inner.op.key} overflowed"
        if grad and grad.raw.shape == inner.result.shape:
            why += f" where the gradient is {number(element(grad.data, grad.shape, inner.index))}"
        advice = "clip the gradients, lower the learning rate, or keep float32 weights"
        return because(f"{why}; {range_of(dtype)}", advice)
    if isinstance(eps, float) and 0 in (inner_numbers(inner) or []):
        if not eps:
            return because("eps is 0, and so is the gradient's scale", "a positive eps")
        if not inner.result.new_tensor(eps):
            return vanished_epsilon(eps, dtype, "the update divides by zero")
    return explain_inner(inner, "in a step on a copy")


def explain_setting(name: str, value: float) -> Explanation:
    return because(f"{name} is {value}", "look at what sets it, such as a scheduler")


def explain_infinity() -> Explanation:
    return because("the update made a NaN of an infinite gradient, parameter or state")


def explain_state(value: Value) -> Explanation:
    return because(
        f"a step from finite values is sound, so {value.name} or the optimizer's state was NaN or "
        "infinite before it",
        "look at the checkpoint; a parameter that holds -inf on purpose cannot have weight decay",
    )
