"""Optimizers that are not torch's own, and have no functional form.

Under `deferred`, such an update is one call too: the mode stays on, and lets the calls pass for as
long as its `step` is on the stack. Under `skip`, a withheld `step` does not run at all.
"""

import sys
import traceback
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .._core import steps
from .._core.origins import Fault
from .._core.screens import all_finite, bounds
from .._core.steps import Count, trained_by
from .._forward.mode import Checker, present_checker
from .._ops.arguments import Args, Kwargs
from .._ops.table import Kind, Op
from .._policy.settings import Policy
from .._site.site import here
from .._torch_private import OPTIMIZER_STEP, unobserved, wrapped_step
from .verdict import Update, judge_update, name_of_step


class _PassBy:
    def __init__(self, checker: Checker, step: FrameType) -> None:
        self.checker, self.step = checker, step

    def __call__(self, op: Op, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self.step:
            frame = frame.f_back
        if frame is None:  # an exception has ended the update
            self.checker.detour = None
        return op.func(*args, **kwargs) if frame and op.kind is not Kind.BACKWARD else proceed()


def begin_foreign_update(optimizer: Optimizer, count: Count, policy: Policy) -> None:
    """The first update, each Nth and the one after a fault are checked call by call.

    So is every one under a guard, whose report of a fault in the update is always whole.
    """
    if not policy.deferred or policy.guarded or count.in_full:
        return
    checker = present_checker()
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    if checker and not checker.detour and is_foreign(optimizer):
        if step := next((frame for frame in frames if frame.f_code is OPTIMIZER_STEP), None):
            checker.detour = _PassBy(checker, step)


def end_foreign_update() -> None:
    if (checker := present_checker()) and isinstance(checker.detour, _PassBy):
        checker.detour = None


def check_foreign_update(optimizer: Optimizer, policy: Policy) -> list[Fault]:
    checker = present_checker()
    if (
        not (checker and isinstance(checker.detour, _PassBy))
        or checker.detour.step.f_locals["args"][0] is not optimizer
    ):
        return []
    checker.detour = None
    with unobserved():
        parameters = [each for each in trained_by(optimizer) if each.grad is not None]
        states = [optimizer.state.get(each, {}) for each in parameters]
        columns: dict[str, list[Tensor | None]] = {"params": list(parameters)}
        for name in {name for state in states for name in state if isinstance(name, str)} - {
            "params",
            "grads",
        }:
            columns[name] = [
                value if isinstance(value := state.get(name), Tensor) else None for state in states
            ]
        if all_finite(
            [tensor for column in columns.values() for tensor in column if tensor is not None]
        ):
            return []
        arguments = {
            **optimizer.param_groups[0],
            **columns,
            "grads": [each.grad for each in parameters],
        }
        return judge_update(
            Update(None, name_of_step(optimizer), arguments, list(columns), "grads", policy, here())
        )


def is_foreign(optimizer: Optimizer) -> bool:
    return not type(optimizer).step.__module__.startswith("torch.optim")


def note_foreign_sizes(optimizer: Optimizer) -> None:
    """No screen of an update reads these parameters as a whole, so their history gets its own."""
    if is_foreign(optimizer):
        with unobserved():
            count, parameters = steps.count_of(optimizer), trained_by(optimizer)
            count.history.add(count.updates + 1, parameters, bounds(parameters))


class Withheld(BaseException):
    """Ends a `step` after its closure. It carries the closure's result."""


def make_withholdable(optimizer: Optimizer) -> bool:
    """torch's optimizers pass over a missing gradient, but another may fail or move all the same.

    A scheduler keeps the `step` that it first saw, so ours goes inside torch's wrapper, and stays.
    """
    cell = wrapped_step(type(optimizer)) if is_foreign(optimizer) else None
    if cell is None or getattr(cell.cell_contents, "is_withholdable", False):
        return cell is not None
    original = cell.cell_contents

    @wraps(original)
    def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> object:
        if is_dynamo_compiling():
            return original(optimizer, *args, **kwargs)
        try:
            return (
                None
                if steps.count_of(optimizer).is_withheld
                else original(optimizer, *args, **kwargs)
            )
        except Withheld as withheld:
            return withheld.args[0]

    vars(step)["is_withholdable"], cell.cell_contents = True, step
    return True
