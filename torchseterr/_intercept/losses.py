"""Looks at a loss before its backward starts."""

from collections.abc import Callable

from torch import Tensor

from .._judge.backlog import backlog, drain
from .._judge.fault import Fault, Origin
from .._judge.loss import judge_loss
from .._judge.notes import NOTE
from .._judge.value import Value
from .._policy.settings import Policy
from .._screen.immediate import is_finite
from .._site.site import here
from .._torch_private import Node, no_torch_function, unobserved


def check_loss(
    root: object, policy: Policy, counts: Callable[[], bool] = lambda: True
) -> tuple[list[Fault], Origin | None]:
    """The faults to report, and the origin of a bad loss. `counts` is asked only after a hit."""
    with no_torch_function():
        # Anything larger is an output, whose -inf may be a mask that the caller's gradient skips.
        if not isinstance(root, Tensor) or root.is_nested or root.numel() != 1:
            return drain(), None
        due: list[Fault] = []
        if policy.defers:
            with unobserved():
                slot = backlog().screen(root)
            backlog().add([slot], list)
            due = drain()
            if slot is None or slot.is_finite or any(fault.action == "raise" for fault in due):
                return due, None
        if is_finite(root) or not counts():
            return due, None
        node: Node = root.grad_fn
        with unobserved():
            value = Value.of(root, "result")
            assert value
            more, origin = judge_loss(value, node and node.metadata.get(NOTE), policy, here())
    return due + more, origin
