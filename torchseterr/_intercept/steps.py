"""The guarded step that is running, which is told of backward passes, scalers and updates."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from threading import get_ident
from typing import Any, Protocol

from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._torch_private import never_compiled


class Listener(Protocol):
    def on_scale(self, scaler: GradScaler, outputs: Any) -> None: ...
    def after_backward(self, roots: Sequence[Any]) -> None: ...


class Step(Protocol):
    thread: int

    @property
    def screens(self) -> Listener: ...
    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]: ...
    def after_step(self, optimizer: Optimizer) -> None: ...


#: The innermost.
STEP: ContextVar[Step | None] = ContextVar("torchseterr step", default=None)
#: Those of all threads, innermost first. Unlike a context variable, Dynamo can trace it.
STEPS: list[Step] = []


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if not STEPS:
        return None
    if is_dynamo_compiling():  # a step may be compiled as a whole
        return _before_compiled_step(optimizer, args, kwargs)
    for step in STEPS[:]:
        if step.thread == get_ident():
            args, kwargs = step.before_step(optimizer, args, kwargs)
    return args, kwargs


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not STEPS:
        return
    if is_dynamo_compiling():
        _after_compiled_step(optimizer, args, kwargs)
        return
    for step in STEPS[:]:
        if step.thread == get_ident():
            step.after_step(optimizer)


_before_compiled_step, _after_compiled_step = map(never_compiled, (_before_step, _after_step))
after_compiled_backward = never_compiled(lambda step, roots: step.screens.after_backward(roots))


@cache
def hook_optimizers() -> None:
    """Global hooks also see an optimizer that was not given, or is inside a wrapper.

    They stay for good: torch loops over their dictionary, so a change to it, from another thread
    or the garbage collector, could fail an update.
    """
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
