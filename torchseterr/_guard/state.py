"""What a step can change before its first update, and how to put that back."""

import copy
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from .._core.contents import storage_of
from .._core.steps import trained_by
from .._core.streams import Streams, devices_in_use
from .._replay.saved import Buffers, modules_under, put_back
from .._torch_private import PARAMETERS, scaler_snapshot, version


class State:
    """The objects that were given to `guard`."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self.objects = list(objects)
        for each in self.objects:
            if not (isinstance(each, torch.Generator) or hasattr(each, "load_state_dict")):
                raise TypeError(
                    "guard takes modules, optimizers, scalers, schedulers and generators, as in "
                    f"@guard(model, optimizer), and not {type(each).__name__}"
                )
        self.models = [each for each in self.objects if isinstance(each, Module)]
        self.optimizers = [each for each in self.objects if isinstance(each, Optimizer)]
        self.others = [each for each in self.objects if not isinstance(each, Module | Optimizer)]


class Snapshot:
    """Taken before every step, so it copies no parameter and no optimizer state.

    Call all of its methods under `unobserved`.
    """

    def __init__(self, state: State) -> None:
        self.streams = Streams(devices_in_use())
        self.modules = [module for model in state.models for module in modules_under(model)]
        self.modes = [module.training for module in self.modules]
        self.buffers = Buffers(self.modules, lambda *_: True, attributes=True)
        #: By id: each one, its settings, and whether it had any state.
        self.optimizers: dict[int, tuple[Optimizer, list[dict[str, Any]], bool]] = {}
        self.undo: list[Callable[[], object]] = []
        self.scalers: list[GradScaler] = []
        found = [each for module in self.modules for each in vars(module)[PARAMETERS].values()]
        for optimizer in state.optimizers:
            found += self._keep_settings(optimizer)
        #: Each one, whether it had a gradient, and its version.
        self.parameters = [
            (p, p.grad is not None, version(p))
            for p in {id(p): p for p in found}.values()
            if p is not None
        ]
        for each in state.others:
            self.include(each)

    def adopt(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer that is about to step trains the model. If so, it is included."""
        if id(optimizer) not in self.optimizers:
            trained, known = trained_by(optimizer), {id(each) for each, _, _ in self.parameters}
            new = [each for each in trained if id(each) not in known]
            if self.modules and len(new) == len(trained):
                return False
            if not any(isinstance(each, Parameter) for each in trained):
                return False
            self._keep_settings(optimizer)
            self.parameters += [(each, False, version(each)) for each in new]
        return True

    def _keep_settings(self, optimizer: Optimizer) -> list[Tensor]:
        """Returns its parameters."""
        groups, trained = [], []
        for group in optimizer.param_groups:
            groups.append(group := group.copy())
            trained += group["params"]
            if isinstance(group.get("lr"), Tensor):  # which a scheduler changes in place
                group["lr"] = group["lr"].clone()
        self.optimizers[id(optimizer)] = optimizer, groups, bool(optimizer.state)
        return trained

    def include(self, other: Any) -> None:
        if isinstance(other, GradScaler):
            if other.is_enabled() and other not in self.scalers:
                self.scalers.append(other)
                self.undo.append(scaler_snapshot(other))
        elif isinstance(other, torch.Generator):
            saved = other.get_state()
            self.undo.append(lambda: other.set_state(saved))
        else:
            fields = copy.deepcopy(other.state_dict())
            self.undo.append(lambda: other.load_state_dict(copy.deepcopy(fields)))

    def changed_parameters(self, written: Container[int]) -> bool:
        """`written` are the storages that calls were seen to write to, through `.data` too."""
        return any(version(p) != old or storage_of(p) in written for p, _, old in self.parameters)

    def clear_gradients(self) -> None:
        """A step starts from no gradients, whether it clears them first or the one before did."""
        for parameter, had_grad, _ in self.parameters:
            if had_grad and parameter.grad is not None:
                parameter.grad.detach().zero_()
            else:
                parameter.grad = None

    def restore(self) -> None:
        self.streams.restore()
        for module, mode in zip(self.modules, self.modes, strict=True):
            module.training = mode
        self.buffers.restore()
        for undo in self.undo:
            undo()
        for optimizer, groups, had_state in self.optimizers.values():
            _put_back_settings(optimizer, groups)
            if not had_state:
                optimizer.state.clear()  # LBFGS makes its own before it calls the closure


def _put_back_settings(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    for group, old in zip(optimizer.param_groups, groups, strict=False):
        for key, value in old.items():
            if key == "lr" and isinstance(value, Tensor):
                put_back(group[key], value)
            else:
                group[key] = value
    for name in ("grad_scale", "found_inf"):  # lent by a scaler whose `step` was cut short
        vars(optimizer).pop(name, None)
