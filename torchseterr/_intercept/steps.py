"""The guarded steps that are running, which are told of backward passes, scalers and updates."""

from collections.abc import Sequence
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
from .patches import Patch


class Listener(Protocol):
    def on_scale(self, scaler: GradScaler, outputs: Any) -> None: ...
    def after_backward(self, roots: Sequence[Any]) -> None: ...


class Step(Protocol):
    @property
    def screens(self) -> Listener: ...
    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]: ...
    def after_step(self, optimizer: Optimizer) -> None: ...


#: By thread, outermost first. Not a context variable, which Dynamo could not trace.
STEPS: dict[int, tuple[Step, ...]] = {}


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if not STEPS:
        return None
    if is_dynamo_compiling():  # a step may be compiled as a whole
        return _before_compiled_step(optimizer, args, kwargs)
    for step in STEPS.get(get_ident(), ()):
        args, kwargs = step.before_step(optimizer, args, kwargs)
    return args, kwargs


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not STEPS:
        return
    if is_dynamo_compiling():
        _after_compiled_step(optimizer, args, kwargs)
        return
    for step in STEPS.get(get_ident(), ()):
        step.after_step(optimizer)


_before_compiled_step, _after_compiled_step = map(never_compiled, (_before_step, _after_step))

#: Global hooks also see an optimizer that was not given, or is inside a wrapper. They stay between
#: steps: torch loops over their dictionary, and adding one would fail another thread's update.
STEP_HOOKS = Patch(
    lambda: [
        register_optimizer_step_pre_hook(_before_step).remove,
        register_optimizer_step_post_hook(_after_step).remove,
    ]
)
