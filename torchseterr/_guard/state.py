"""What a step can change before its first update, and how to put that back."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._screen.saving import copy_of
from .._torch_private import buffers_of, scaler_snapshot, tables_of, version
from .batch import Undo, keep_batch, put_back
from .streams import random_state, set_random_state

_is_something = partial(is_not, None)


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
    """Taken before every step, so it copies no parameter and no optimizer state."""

    def __init__(self, state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.random = random_state()
        self.modules = modules = state.models.copy()
        self.modes: list[bool] = []
        #: Each buffer's module, name, tensor and old value.
        self.buffers: list[tuple[Module, str, Tensor, Tensor]] = []
        #: By id: each one, its settings, and whether it had any state.
        self.optimizers: dict[int, tuple[Optimizer, list[dict[str, Any]], bool]] = {}
        self.undo: list[Undo] = []
        self.scalers: list[GradScaler] = []
        seen: set[int] = set()
        found: list[Tensor] = []
        for module in modules:  # which grows: this is several times faster than `modules()`
            children, parameters, buffers, training = tables_of(module)
            self.modes.append(training)
            if children and id(module) not in seen:
                seen.add(id(module))
                modules += filter(_is_something, children.values())
            if parameters:
                found += parameters.values()
            if buffers:
                self._keep_buffers(module, buffers)
        for optimizer in state.optimizers:
            found += self._keep_settings(optimizer)
        #: Each one, whether it had a gradient, and its version.
        self.parameters = [
            (each, each.grad is not None, version(each))
            for each in dict(zip(map(id, found), found)).values()  # noqa: B905
            if each is not None
        ]
        for each in state.others:
            self.include(each)
        for each in (*args, *kwargs.values()) if kwargs else args:
            keep_batch(each, self.undo, seen)

    def adopt(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer that is about to step trains the model. If so, it is included."""
        if id(optimizer) not in self.optimizers:
            trained, known = trained_by([optimizer]), {id(each) for each, _, _ in self.parameters}
            new = [each for each in trained if id(each) not in known]
            if self.modules and len(new) == len(trained):
                return False
            if not any(isinstance(each, Parameter) for each in trained):
                return False
            self._keep_settings(optimizer)
            self.parameters += [(each, False, version(each)) for each in new]
        return True

    def _keep_buffers(self, module: Module, buffers: dict[str, Tensor | None]) -> None:
        for name, buffer in buffers.items():
            if buffer is not None and not is_lazy(buffer):
                self.buffers.append((module, name, buffer, copy_of(buffer)))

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

    def changed_parameters(self, *, trained: bool = True) -> list[Tensor]:
        optimizers = () if trained else (each for each, _, _ in self.optimizers.values())
        left_out = set(map(id, trained_by(optimizers)))
        return [p for p, _, old in self.parameters if version(p) != old and id(p) not in left_out]

    @contextmanager
    def preserving(self, tensors: list[Tensor]) -> Iterator[None]:
        copies = list(map(copy_of, tensors))
        try:
            yield
        finally:
            for tensor, old in zip(tensors, copies, strict=True):
                put_back(tensor, old)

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

    def restore(self, *, updated: bool = False) -> None:
        set_random_state(self.random)
        for module, mode in zip(self.modules, self.modes, strict=True):
            module.training = mode
        for module, name, buffer, old in self.buffers:
            buffers_of(module)[name] = buffer
            put_back(buffer, old)
        # A step starts from no gradients, whether it clears them first or the one before did.
        for parameter, had_grad, _ in self.parameters:
            if had_grad and parameter.grad is not None:
                parameter.grad.detach().zero_()
            else:
                parameter.grad = None
        for undo in self.undo:
            undo()
        for optimizer, groups, had_state in self.optimizers.values():
            _put_back_settings(optimizer, groups)
            if not (had_state or updated):
                optimizer.state.clear()  # LBFGS makes its own before it calls the closure


def trained_by(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _put_back_settings(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    for group, old in zip(optimizer.param_groups, groups, strict=False):
        for key, value in old.items():
            if key == "lr" and isinstance(value, Tensor):
                put_back(group[key], value)
            else:
                group[key] = value
    for name in ("grad_scale", "found_inf"):  # lent by a scaler whose `step` was cut short
        vars(optimizer).pop(name, None)
