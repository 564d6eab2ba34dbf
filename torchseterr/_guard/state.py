"""What a step can change before its first update, and how to put that back."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from .._torch_private import buffers_of, scaler_snapshot, version, versions
from .batch import Undo, copy_of, keep_batch, put_back
from .parts import Parts, any_sharded, trained_by
from .streams import random_state, set_random_state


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
        self.parts = Parts(self.models, self.optimizers)


class Snapshot:
    """Taken before every step, so it copies no parameter and no optimizer state."""

    def __init__(self, state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not state.parts.are_current():
            state.parts = Parts(state.models, state.optimizers)
        self.parts = parts = state.parts
        self.random = random_state()
        self.modes: list[bool] = []
        #: Each buffer's module, name, tensor and old value.
        self.buffers: list[tuple[Module, str, Tensor, Tensor]] = []
        for module in parts.modules:
            self.modes.append(module.training)
            for name, buffer in buffers_of(module).items():
                if buffer is not None and not torch.nn.parameter.is_lazy(buffer):
                    self.buffers.append((module, name, buffer, copy_of(buffer)))
        self.parameters, self.sharded = parts.parameters, parts.sharded
        self.had_grad = [parameter.grad is not None for parameter in self.parameters]
        self.versions = versions(self.parameters)
        #: Each one's settings, and whether it had any state.
        self.optimizers: dict[Optimizer, tuple[list[dict[str, Any]], bool]] = {}
        for optimizer in state.optimizers:
            self._keep_settings(optimizer)
        self.undo: list[Undo] = []
        self.scalers: list[GradScaler] = []
        for each in state.others:
            self.include(each)
        seen: set[int] = set()
        for each in (*args, *kwargs.values()):
            keep_batch(each, self.undo, seen)

    def adopt(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer that is about to step trains the model. If so, it is included."""
        if optimizer in self.optimizers:
            return True
        trained, known = trained_by([optimizer]), set(map(id, self.parameters))
        new = [each for each in trained if id(each) not in known]
        if self.parts.modules and len(new) == len(trained):
            return False
        if not any(isinstance(each, torch.nn.Parameter) for each in trained):
            return False
        self._keep_settings(optimizer)
        if new:
            self.parameters, self.sharded = self.parameters + new, self.sharded or any_sharded(new)
            self.had_grad += [False] * len(new)
            self.versions += versions(new)
        return True

    def _keep_settings(self, optimizer: Optimizer) -> None:
        groups = list(map(dict.copy, optimizer.param_groups))
        for group in groups:
            if isinstance(group.get("lr"), Tensor):  # which a scheduler changes in place
                group["lr"] = group["lr"].clone()
        self.optimizers[optimizer] = groups, bool(optimizer.state)

    def changed_parameters(self, *, trained: bool = True) -> list[Tensor]:
        left_out = set() if trained else set(map(id, trained_by(self.optimizers)))
        pairs = zip(self.parameters, self.versions, strict=True)
        return [p for p, old in pairs if version(p) != old and id(p) not in left_out]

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
        for module, mode in zip(self.parts.modules, self.modes, strict=True):
            module.training = mode
        for module, name, buffer, old in self.buffers:
            buffers_of(module)[name] = buffer
            put_back(buffer, old)
        # A step starts from no gradients, whether it clears them first or the one before did.
        for parameter, had_grad in zip(self.parameters, self.had_grad, strict=True):
            if had_grad and parameter.grad is not None:
                parameter.grad.detach().zero_()
            else:
                parameter.grad = None
        for undo in self.undo:
            undo()
        for optimizer, (groups, had_state) in self.optimizers.items():
            _put_back_settings(optimizer, groups)
            if not (had_state or updated):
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
