"""The global random streams of torch, Python and numpy."""

import _random
import ctypes
import random
from typing import Any

import numpy
import torch


class _Twister:
    """Listing a Mersenne Twister's 624 words takes as long as a small layer.

    So its memory is compared with the last time, and the list is made only after a draw.
    """

    def __init__(self, generator: object, address: int, size: int) -> None:
        self.generator = generator  # which owns the memory
        self.memory = (ctypes.c_char * size).from_address(address)
        #: The memory as it was, and the state that it stood for.
        self.last: tuple[bytes, Any] = b"", None


_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_HEADER = object.__basicsize__
_python = _Twister(_PYTHONS, id(_PYTHONS) + _HEADER, _random.Random.__basicsize__ - _HEADER)
_numpy: _Twister | None = None


def random_state() -> dict[str, Any]:
    return {
        "torch": torch.default_generator.get_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "python": _python_state(),
        "numpy": _numpy_state(),
    }


def set_random_state(state: dict[str, Any]) -> None:
    global _numpy
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    _numpy = None


def _python_state() -> Any:
    before, state = _python.last
    # A spare normal is kept outside that memory. Unlike `==`, `startswith` needs no copy of it.
    if not before.startswith(_python.memory) or state[2] != _PYTHONS.gauss_next:
        _python.last = _, state = _python.memory.raw, random.getstate()
    return state


def _numpy_state() -> Any:
    global _numpy
    generator, twister = numpy.random.get_bit_generator(), _numpy  # type: ignore[attr-defined]
    if twister is None or twister.generator is not generator:
        if not isinstance(generator, numpy.random.MT19937):
            return numpy.random.get_state(legacy=False)
        size = 625 * 4  # the words and a position
        twister = _numpy = _Twister(generator, generator.ctypes.state_address, size)
    before, state = twister.last
    if not before.startswith(twister.memory) or state["has_gauss"]:
        twister.last = _, state = twister.memory.raw, numpy.random.get_state(legacy=False)
    return state
