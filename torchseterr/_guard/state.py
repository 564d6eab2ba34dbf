"""What a step can change before its first update, and how to put that back."""

import copy
import ctypes
import dataclasses
import random
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from .._torch_private import scaler_snapshot, tables_of

Undo = Callable[[], object]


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
        "torch": torch.get_rng_state(),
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
        self.unused = [optimizer for optimizer in state.optimizers if not optimizer.state]
        for optimizer in state.optimizers:
            self.undo.append(_settings_of(optimizer))
            for group in optimizer.param_groups:
                parameters.update(zip(map(id, group["params"]), group["params"], strict=True))
        parameters.pop(id(None), None)
        self.parameters = list(parameters.values())
        self.had_grad = [parameter.grad is not None for parameter in self.parameters]
        self.scalers: list[GradScaler] = []
        for each in state.others:
            self.include(each)
        for each in (*batch[0], *batch[1].values()):
            _keep_batch(each, self.undo, seen)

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
            _put_back(buffer, old)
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


def _settings_of(optimizer: Optimizer) -> Undo:
    groups = [group.copy() for group in optimizer.param_groups]
    for group in groups:
        if isinstance(group.get("lr"), Tensor):  # which a scheduler changes in place
            group["lr"] = group["lr"].clone()

    def undo() -> None:
        for group, old in zip(optimizer.param_groups, groups, strict=False):
            for key, value in old.items():
                if key == "lr" and isinstance(value, Tensor):
                    _put_back(group[key], value)
                else:
                    group[key] = value
        for name in ("grad_scale", "found_inf"):  # lent by a scaler whose `step` was cut short
            vars(optimizer).pop(name, None)

    return undo


def _put_back(tensor: Tensor, old: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != old.shape:
            tensor.data = old.clone()
        elif tensor.layout is not torch.strided or not _same_bits(tensor, old):
            tensor.copy_(old)


def _same_bits(tensor: Tensor, old: Tensor) -> bool:
    return bool(((tensor == old) | ((tensor != tensor) & (old != old))).all())


def _keep_batch(batch: Any, undo: list[Undo], seen: set[int]) -> None:
    """A step may change its batch in place, or take entries out of it."""
    if id(batch) in seen:
        return
    seen.add(id(batch))
    inside: Iterable[Any] = ()
    if isinstance(batch, Tensor):
        tensor = batch.detach().clone()
        undo.append(lambda: _put_back(batch, tensor))
    elif isinstance(batch, numpy.ndarray) and batch.flags.writeable:
        array = batch.copy()
        undo.append(lambda: numpy.copyto(batch, array))
    elif isinstance(batch, MutableMapping):
        items = dict(batch)
        undo.append(lambda: (batch.clear(), batch.update(items)))  # type: ignore[func-returns-value]
        inside = items.values()
    elif isinstance(batch, list):
        inside = list(batch)
        undo.append(lambda: batch.__setitem__(slice(None), inside))
    elif isinstance(batch, tuple):
        inside = batch
    elif dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__"):
        inside = [vars(batch)] if not isinstance(batch, type) else ()
    for each in inside:
        _keep_batch(each, undo, seen)
