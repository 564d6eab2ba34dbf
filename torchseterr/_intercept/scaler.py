"""Under a `GradScaler`, backward faults wait for `update`: a smaller scale may cure them."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.amp import GradScaler

from .._actions import report
from .._event import NumericalError
from .._judge.fault import Fault
from .._judge.gradients import SCALED
from .._ops.arguments import tensors_in
from .._policy.scopes import current
from .._site.tracebacks import end_at_the_call
from .._torch_private import Node, no_torch_function
from .losses import check_loss
from .mode import checker_in_place
from .patches import Patch, Undo, wrap
from .steps import STEP

_waiting: WeakKeyDictionary[GradScaler, list[Fault]] = WeakKeyDictionary()


def _checked_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(self: GradScaler, outputs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.is_enabled():
            return original(self, outputs)
        if step := STEP.get():
            step.screens.on_scale(self, outputs)
        policy = current()
        if not policy.checking:
            return original(self, outputs)
        with checker_in_place(None):  # an overflow from the scale itself is the scaler's business
            try:
                for loss in tensors_in(outputs):
                    report(check_loss(loss, policy)[0])
            except NumericalError as error:
                end_at_the_call(error)
                raise
            scaled = original(self, outputs)
        with no_torch_function():
            for tensor in tensors_in(scaled):
                node: Node = tensor.grad_fn
                if node:
                    node.metadata[SCALED] = _waiting.setdefault(self, [])
        return scaled

    return scale


def _checked_update(original: Callable[..., Any]) -> Callable[..., Any]:
    def update(self: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if torch.compiler.is_compiling() or not (waiting := _waiting.get(self)):
            return
        faults, waiting[:] = sorted(waiting, key=lambda fault: fault.serial), []
        by_site = {(f.event.location, f.event.category): f for f in reversed(faults)}
        try:
            if self.get_scale() < 1:
                report(sorted(by_site.values(), key=lambda fault: fault.serial))
        except NumericalError as error:
            end_at_the_call(error)
            raise

    return update


def _install() -> list[Undo]:
    makers = {"scale": _checked_scale, "update": _checked_update}
    classes = [GradScaler, *GradScaler.__subclasses__()]
    return [
        wrap(cls, name, makers[name]) for cls in classes for name in makers if name in vars(cls)
    ]


SCALER = Patch(_install)
