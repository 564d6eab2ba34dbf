"""Looks at a loss before its backward starts."""

from collections.abc import Callable

from torch import Tensor

from .._judge.backlog import Backlog
from .._judge.fault import Fault, Origin
from .._judge.loss import judge_loss
from .._judge.notes import NOTE
from .._judge.value import Value
from .._policy.settings import Policy
from .._screen.immediate import is_finite
from .._site.site import here
from .._torch_private import no_torch_function, unobserved


def check_loss(
    root: object, policy: Policy, backlog: Backlog | None, counts: Callable[[], bool] = lambda: True
) -> tuple[list[Fault], Origin | None]:
    """The faults to report, and the origin of a bad loss. `counts` is asked only after a hit."""
    due: list[Fault] = []
    with no_torch_function():
        # Anything larger is an output, whose -inf may be a mask that the caller's gradient skips.
        is_loss = isinstance(root, Tensor) and not root.is_nested and root.numel() == 1
        if backlog:
            with unobserved():
                slot = backlog.screen(root) if isinstance(root, Tensor) and is_loss else None
            due = backlog.drain()
            if slot is None or slot.is_finite or any(fault.action == "raise" for fault in due):
                return due, None
        if not isinstance(root, Tensor) or not is_loss or is_finite(root) or not counts():
            return due, None
        note = root.grad_fn.metadata.get(NOTE) if root.grad_fn else None
        with unobserved():
            value = Value.of(root, "result")
            assert value
            more, origin = judge_loss(value, note, policy, here())
    return due + more, origin
