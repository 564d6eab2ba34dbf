"""Two accelerators, "gpu:0" and "gpu:1", that live in host memory. `load()` registers them.

Like CUDA's devices, they have autograd threads and random streams of their own, use CUDA's
autocast lists, get foreach optimizers by default, and refuse tensors from another device. They
count what would be slow on a GPU, and have switches for three hazards of real hardware.

The arithmetic is the CPU's. There are no concurrent streams, graph capture, NCCL, cuDNN or
Inductor, no LSTM or GRU cells, and no sparse, nested or quantized tensors.
"""

import atexit
import ctypes
import functools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch

from . import backend, build
from .backend import NAME
from .build import why_unavailable

__all__ = [
    "NAME",
    "counting",
    "load",
    "no_float64",
    "poison",
    "sticky_asserts",
    "why_unavailable",
]


def load() -> None:
    """Makes the device this process's `torch.accelerator`, for good.

    Call it before the first backward pass, which is when autograd counts the devices.
    """
    _controls()


@functools.cache
def _controls() -> ctypes.CDLL:
    kernels, autocast = build.libraries()
    torch.ops.load_library(kernels)
    torch.ops.load_library(autocast)
    backend.register()
    # An autograd thread frees Python objects just after `backward` has returned, and aborts the
    # process if the interpreter has begun to shut down by then.
    atexit.register(time.sleep, 0.2)
    controls = ctypes.CDLL(str(kernels))
    controls.read_totals.restype = ctypes.c_char_p
    return controls


@contextmanager
def no_float64() -> Iterator[None]:
    """Inside this context a float64 tensor on the device is a `TypeError`, as on Apple's MPS."""
    with _set("no_float64", True), backend.scaler_as_on_mps():
        yield


def poison() -> AbstractContextManager[None]:
    """Inside this context new memory is full of NaN, as a caching allocator may hand it out."""
    return _set("poison", True)


@contextmanager
def sticky_asserts() -> Iterator[None]:
    """A bad probability trips an assert, as on CUDA. Every op then fails until the context ends."""
    with _set("sticky_asserts", True), _set("assert_tripped", False):
        yield


@contextmanager
def _set(name: str, value: bool) -> Iterator[None]:
    switch = ctypes.c_bool.in_dll(_controls(), name)
    before, switch.value = switch.value, value
    try:
        yield
    finally:
        switch.value = before


@dataclass
class Counts:
    """The host's waits for the device, its kernel launches, and the memory that it asked for."""

    waits_by_cause: Counter[str] = field(default_factory=Counter)
    launches_by_op: Counter[str] = field(default_factory=Counter)
    bytes_allocated: int = 0

    @property
    def waits(self) -> int:
        return self.waits_by_cause.total()

    @property
    def launches(self) -> int:
        return self.launches_by_op.total()


@contextmanager
def counting() -> Iterator[Counts]:
    """Counts the work of all threads. The counts are filled in when the context ends."""
    before, counts = _totals(), Counts()
    try:
        yield counts
    finally:
        after = _totals()
        counts.waits_by_cause = after["wait"] - before["wait"]
        counts.launches_by_op = after["launch"] - before["launch"]
        counts.bytes_allocated = after["memory"]["bytes"] - before["memory"]["bytes"]


def _totals() -> dict[str, Counter[str]]:
    totals = {"wait": Counter(), "launch": Counter(), "memory": Counter()}
    for line in _controls().read_totals().decode().splitlines():
        kind, name, count = line.split()
        totals[kind][name] = int(count)
    return totals
