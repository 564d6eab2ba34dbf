"""Explains a fault in an optimizer's update."""

from typing import Any

from ..microscope import Inner
from .wording import Explanation, best_effort, explain_inner, inner_numbers, vanished_epsilon


@best_effort
def explain_update(inner: Inner, arguments: dict[str, Any]) -> Explanation | None:
    eps, numbers = arguments.get("eps"), inner_numbers(inner) or []
    if isinstance(eps, float) and 0 in numbers and not inner.overflowed:
        if eps and not inner.result.new_tensor(eps):
            return vanished_epsilon(eps, inner.result.dtype, "the update divides by zero")
        if not eps:
            return {"why": "eps is 0, and so is the gradient's scale", "advice": "a positive eps"}
    found = explain_inner(inner, "in a step on a copy")
    if found and inner.overflowed:
        found["advice"] = "clip the gradients, lower the learning rate, or keep float32 weights"
    return found
