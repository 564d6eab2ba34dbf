"""What a step can change before its first update, and how to put that back."""

import copy
import ctypes
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from .._torch_private import scaler_snapshot, tables_of, version
from .batch import Undo, keep_batch, put_back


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


def random_state() -> dict[str, Any]:
    return {
        "torch": torch.default_generator.get_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "python": random.getstate(),
        "numpy": _numpy_state(),
    }


_last_numpy: tuple[bytes, Any] = (b"", None)


def _numpy_state() -> Any:
    """`get_state` takes as long as a small layer, so it is called only if numbers were drawn."""
    global _last_numpy
    generator = numpy.random.get_bit_generator()  # type: ignore[attr-defined]
    if not isinstance(generator, numpy.random.MT19937):
        return numpy.random.get_state(legacy=False)
    raw = ctypes.string_at(generator.ctypes.state_address, 625 * 4)  # 624 words and a position
    if raw != _last_numpy[0] or _last_numpy[1]["has_gauss"]:
        _last_numpy = raw, numpy.random.get_state(legacy=False)
    return _last_numpy[1]


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])


class Snapshot:
    """Taken before every step, so it copies no parameter and no optimizer state."""

    def __init__(self, state: State, batch: tuple[Any, dict[str, Any]]) -> None:
        self.random = random_state()
        self.modules = modules = list(state.models)
        seen = set(map(id, modules))
        parameters: dict[int, Any] = {}
        #: Each buffer's module, name, tensor and old value.
        self.buffers: list[tuple[Module, str, Tensor, Tensor]] = []
        for module in modules:  # which grows: this is several times faster than `modules()`
            children, own, buffers = tables_of(module)
            for child in children.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
            for parameter in own.values():
                parameters[id(parameter)] = parameter
            for name, buffer in buffers.items():
                if buffer is not None and not torch.nn.parameter.is_lazy(buffer):
                    self.buffers.append((module, name, buffer, buffer.detach().clone()))
        self.modes = [module.training for module in modules]
        self.undo: list[Undo] = []
        parameters.pop(id(None), None)
        self._by_id = parameters
        self.parameters = list(parameters.values())
        self.had_grad = [parameter.grad is not None for parameter in self.parameters]
        self.versions = list(map(version, self.parameters))
        self.optimizers: list[Optimizer] = []
        self.unused: list[Optimizer] = []
        for optimizer in state.optimizers:
            self._include_optimizer(optimizer)
        self.scalers: list[GradScaler] = []
        for each in state.others:
            self.include(each)
        for each in (*batch[0], *batch[1].values()):
            keep_batch(each, self.undo, seen)

    def adopt(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer that is about to step trains the model. If so, it is included."""
        if optimizer not in self.optimizers:
            trained = trained_by([optimizer])
            if self.modules and not any(id(each) in self._by_id for each in trained):
                return False
            if not any(isinstance(each, torch.nn.Parameter) for each in trained):
                return False
            self._include_optimizer(optimizer)
        return True

    def _include_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers.append(optimizer)
        self.undo.append(_settings_of(optimizer))
        if not optimizer.state:
            self.unused.append(optimizer)
        for parameter in trained_by([optimizer]):
            if id(parameter) not in self._by_id:
                self._by_id[id(parameter)] = parameter
                self.parameters.append(parameter)
                self.had_grad.append(False)
                self.versions.append(version(parameter))

    def changed_parameters(self, *, trained: bool = True) -> list[Tensor]:
        left_out = set() if trained else set(map(id, trained_by(self.optimizers)))
        pairs = zip(self.parameters, self.versions, strict=True)
        return [p for p, old in pairs if version(p) != old and id(p) not in left_out]

    @contextmanager
    def preserving(self, tensors: list[Tensor]) -> Iterator[None]:
        copies = [tensor.detach().clone() for tensor in tensors]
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
            tables_of(module)[2][name] = buffer
            put_back(buffer, old)
        # A step starts from no gradients, whether it clears them first or the one before did.
        for parameter, had_grad in zip(self.parameters, self.had_grad, strict=True):
            if had_grad and parameter.grad is not None:
                parameter.grad.detach().zero_()
            else:
                parameter.grad = None
        for undo in self.undo:
            undo()
        for optimizer in () if updated else self.unused:
            optimizer.state.clear()  # LBFGS makes its own before it calls the closure


def trained_by(optimizers: list[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _settings_of(optimizer: Optimizer) -> Undo:
    groups = [group.copy() for group in optimizer.param_groups]
    for group in groups:
        if isinstance(group.get("lr"), Tensor):  # which a scheduler changes in place
            group["lr"] = group["lr"].clone()

    def undo() -> None:
        for group, old in zip(optimizer.param_groups, groups, strict=False):
            for key, value in old.items():
                if key == "lr" and isinstance(value, Tensor):
                    put_back(group[key], value)
                else:
                    group[key] = value
        for name in ("grad_scale", "found_inf"):  # lent by a scaler whose `step` was cut short
            vars(optimizer).pop(name, None)

    return undo
