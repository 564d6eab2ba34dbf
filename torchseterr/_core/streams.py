"""What a call reads besides its arguments: the random streams, and autocast's state."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from numpy.random import get_state as numpy_state

from .._torch_private import no_torch_function


class Streams:
    """The random streams of torch on the host and on some devices, of Python and of numpy."""

    def __init__(
        self,
        devices: Iterable[torch.device],
        generators: Iterable[torch.Generator] = (),
        *,
        torch_only: bool = False,
    ) -> None:
        with no_torch_function():
            self.generators = [
                (each, each.get_state()) for each in (torch.default_generator, *generators)
            ]
            self.devices = {
                device: torch.get_device_module(device).get_rng_state(device)
                for device in devices
                if device.type not in ("cpu", "meta")
            }
        self.torch_only = torch_only
        if not torch_only:
            self.python, self.numpy = random.getstate(), numpy_state(legacy=False)

    def again(self) -> "Streams":
        """The same streams and Python's and numpy's, as they are now."""
        return Streams(self.devices, (each for each, _ in self.generators[1:]))

    def only_torch_has_drawn(self) -> bool:
        return self.python == random.getstate() and pickle.dumps(self.numpy) == pickle.dumps(
            numpy_state(legacy=False)
        )

    def restore(self) -> None:
        with no_torch_function():
            for generator, state in self.generators:
                generator.set_state(state)
            for device, state in self.devices.items():
                torch.get_device_module(device).set_rng_state(state, device)
        if not self.torch_only:
            random.setstate(self.python)
            numpy.random.set_state(self.numpy)

    def stored(self) -> dict[str, Any]:
        """In the form that a bundle holds."""
        devices = {str(device): state for device, state in self.devices.items()}
        return {
            "torch": self.generators[0][1],
            "cuda": [],
            "devices": devices,
            "python": self.python,
            "numpy": self.numpy,
        }


def restore_stored(stored: dict[str, Any]) -> None:
    """Sets the streams from a bundle, as far as this machine has their devices."""
    torch.set_rng_state(stored["torch"])
    random.setstate(stored["python"])
    numpy.random.set_state(stored["numpy"])
    states = {f"cuda:{index}": state for index, state in enumerate(stored["cuda"])}
    states |= stored.get("devices", {})
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        for index in range(torch.accelerator.device_count()):
            if (state := states.get(f"{accelerator.type}:{index}")) is not None:
                torch.get_device_module(accelerator).set_rng_state(state, index)


def devices_in_use() -> list[torch.device]:
    """The accelerator's devices, if the program has started it. Asking must not start it."""
    if accelerator := torch.accelerator.current_accelerator():
        module = torch.get_device_module(accelerator)
        if getattr(module, "is_initialized", module.is_available)():
            return [
                torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())
            ]
    return []


def _device_types() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu", accelerator.type] if accelerator else ["cpu"]


def autocast_state() -> dict[str, torch.dtype]:
    """The dtype of each type of device for which autocast is on."""
    return {d: torch.get_autocast_dtype(d) for d in _device_types() if torch.is_autocast_enabled(d)}


@contextmanager
def autocast_as(state: dict[str, torch.dtype]) -> Iterator[None]:
    """With no cache, whose casts of the weights would outlive the block."""
    with ExitStack() as stack:
        for kind in {*state, *autocast_state()}:
            stack.enter_context(
                torch.autocast(kind, state.get(kind), kind in state, cache_enabled=False)
            )
        yield
