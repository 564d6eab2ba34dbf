"""Turns any batch into what `torch.load(weights_only=True)` accepts, and back."""

import dataclasses
import io
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

import numpy
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from .._core.contents import COMMON, contents
from .._torch_private import has_own_dispatch

_TAG = "__torchseterr__"
_CONSTANTS = {
    str(each): each
    for each in vars(torch).values()
    if isinstance(each, torch.memory_format | torch.layout | torch.dtype)
}
#: Each gives an instance of a subclass as the type itself, and runs none of the subclass's code.
_SCALARS: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    complex: complex.__pos__,
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
}
_COLLECTIONS = {"set": set, "frozenset": frozenset, "deque": deque}
#: Pickling recurses, so what lies deeper is left out.
_MAX_DEPTH = 40
#: The widest integer that `weights_only=True` reads.
_MAX_BITS = 255 * 8 - 1


class Fields(dict[Any, Any]):
    """Stands in for a batch whose own class cannot be loaded without running its code."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, *args: Any, **kwargs: Any) -> "Fields":
        moved = {k: v.to(*args, **kwargs) for k, v in self.items() if isinstance(v, Tensor)}
        return Fields(self | moved)


def load_safely(file: BinaryIO) -> Any:
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True, mmap=False)


class Encoder:
    """Turns any value into one that `weights_only=True` will load.

    What that loader refuses is stored as a kind and a plain value. What has no such form becomes
    a placeholder: an opaque object, one that raises when it is read, a container inside itself.
    """

    def __init__(self) -> None:
        #: By id: the value, which keeps the id taken, and its stored form.
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._depth = 0

    def encode(self, value: Any) -> Any:
        if _is_stored_as_it_is(value):
            return value
        if id(value) not in self._seen:
            if self._depth >= _MAX_DEPTH:
                return _placeholder(value)
            self._seen[id(value)] = value, _placeholder(value)
            self._depth += 1
            with suppress(Exception):
                self._seen[id(value)] = value, self._convert(value)
            self._depth -= 1
        return self._seen[id(value)][1]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return _stored_tensor(value)
        if isinstance(value, numpy.ndarray):
            return self._array(numpy.asarray(value))
        if isinstance(value, numpy.generic):
            if value.dtype.kind in "biufcSU" and value.dtype.char not in "gG":  # long doubles
                return self.encode(value.item())
            return _tagged("scalar", self._array(numpy.asarray(value)))
        for cls, exactly in _SCALARS.items():
            if isinstance(value, cls):
                return _stored_scalar(exactly(value))
        if isinstance(value, bytearray):
            return _tagged("bytearray", value.hex())
        if value is Ellipsis or isinstance(value, torch.memory_format | torch.layout | torch.dtype):
            return _tagged("constant", str(value))
        if isinstance(value, slice):
            return _tagged("slice", self.encode((value.start, value.stop, value.step)))
        return None if isinstance(value, torch.Generator) else self._container(value)

    def _container(self, value: Any) -> Any:
        if type(value) in (dict, OrderedDict):
            return self._mapping(value)
        if type(value) is Counter:
            if all(map(_is_stored_as_it_is, (*value, *value.values()))):
                return Counter(value)
            return _tagged("counter", self._mapping(value))
        if (fields := _fields_of(value)) is not None:
            return _tagged("tuple" if isinstance(value, tuple) else "record", self._mapping(fields))
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.encode, value))
        for kind, cls in _COLLECTIONS.items():
            if isinstance(value, cls):
                return _tagged(kind, list(map(self.encode, value)))
        return _placeholder(value)

    def _mapping(self, value: Mapping[Any, Any]) -> Any:
        pairs = [(self.encode(key), self.encode(item)) for key, item in value.items()]
        if all(_is_stored_as_it_is(key) and key != _TAG for key, _ in pairs):
            if len(plain := dict(pairs)) == len(pairs):
                return plain
        return _tagged("pairs", pairs)

    def _array(self, array: numpy.ndarray[Any, Any]) -> Any:
        with suppress(TypeError, ValueError):  # torch lacks the dtype or the byte order
            return _tagged("array", torch.from_numpy(array.copy()))
        if array.dtype.hasobject:
            return _tagged("objects", (array.shape, self.encode(array.ravel().tolist())))
        memory = torch.from_numpy(numpy.frombuffer(array.tobytes(), numpy.uint8).copy())
        return _tagged("memory", (array.shape, self.encode(dtype_to_descr(array.dtype)), memory))


def _is_stored_as_it_is(value: Any) -> bool:
    cls = type(value)
    if cls is int:
        return value.bit_length() <= _MAX_BITS
    if cls is bytes:
        return len(value) > 0  # pickle writes b"" as a call of `bytes`
    if cls is torch.dtype:
        return value in COMMON
    return value is None or cls in (bool, float, complex, str, torch.device)


def _stored_scalar(value: Any) -> Any:
    if _is_stored_as_it_is(value):
        return value
    return _tagged("int", hex(value)) if type(value) is int else _tagged("bytes", value.hex())


def _stored_tensor(tensor: Tensor) -> Tensor | None:
    """A copy on the CPU. If torch cannot load that, just its numbers; `None` if it has none."""
    numbers = contents(tensor)
    if numbers is None:
        return None
    is_special = tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested
    if is_special and not has_own_dispatch(tensor):
        with suppress(Exception):
            return _loadable(_copy(tensor.detach(), tensor.requires_grad))
    copy = _copy(numbers, tensor.requires_grad)
    return copy if copy.dtype in COMMON or copy.is_complex() else _loadable(copy)


def _copy(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.to("cpu", copy=True).requires_grad_(requires_grad)


def _loadable(tensor: Tensor) -> Tensor:
    """Raises if torch saves the tensor and will not load it, as with broken sparse invariants."""
    torch.save(tensor, file := io.BytesIO())
    load_safely(file)
    return tensor


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TAG: kind, "value": value}


def _placeholder(value: Any) -> str:
    return f"<{type(value).__name__}, not saved>"


def _fields_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, tuple):
        return dict(zip(value._fields, value, strict=True)) if hasattr(value, "_fields") else None
    if isinstance(value, Mapping) or (_is_record(value) and hasattr(value, "keys")):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return vars(value) if _is_record(value) else None


class Decoder:
    def __init__(self) -> None:
        #: By id, so that what was one object in the batch is one object again.
        self._seen: dict[int, Any] = {}

    def decode(self, stored: Any) -> Any:
        if type(stored) not in (list, tuple, dict):
            return stored
        if id(stored) not in self._seen:
            self._seen[id(stored)] = self._convert(stored)
        return self._seen[id(stored)]

    def _convert(self, stored: Any) -> Any:
        if type(stored) is not dict:
            return type(stored)(map(self.decode, stored))
        kind = stored.get(_TAG)
        if type(kind) is str and kind in _KINDS:
            return _KINDS[kind](self.decode(stored["value"]))
        return {key: self.decode(item) for key, item in stored.items()}


def _distinct(keys: list[Any]) -> list[Any]:
    """What stands in for a key may be unhashable, or the same as for another. It gets a number."""
    found: dict[Any, None] = {}
    for position, key in enumerate(keys):
        with suppress(TypeError):
            found.setdefault(key)
        stand_in = f"<key {position}, not saved>"
        while len(found) <= position:
            found.setdefault(stand_in)
            stand_in += "'"
    return list(found)


def _from_pairs(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    keys = _distinct([key for key, _ in pairs])
    return {key: item for key, (_, item) in zip(keys, pairs, strict=True)}


def _from_objects(shape: tuple[int, ...], items: list[Any]) -> Any:
    return numpy.fromiter(items, object, len(items)).reshape(shape)


def _from_memory(shape: tuple[int, ...], description: Any, memory: Tensor) -> Any:
    dtype = descr_to_dtype(description)
    if dtype.hasobject:  # numpy would take the bytes for pointers
        raise ValueError("an array of objects is never stored as memory")
    return numpy.ndarray(shape, dtype, memory.numpy())


#: For each kind of stored value, what makes the original from it.
_KINDS: dict[str, Callable[[Any], Any]] = {
    "array": lambda tensor: tensor.numpy(),
    "bytearray": bytearray.fromhex,
    "bytes": bytes.fromhex,
    "constant": lambda name: _CONSTANTS.get(name, Ellipsis),
    "counter": Counter,
    "deque": deque,
    "frozenset": lambda items: frozenset(_distinct(items)),
    "int": lambda digits: int(digits, 16),
    "memory": lambda parts: _from_memory(*parts),
    "objects": lambda parts: _from_objects(*parts),
    "pairs": _from_pairs,
    "record": Fields,
    "scalar": lambda array: array[()],
    "set": lambda items: set(_distinct(items)),
    "slice": lambda parts: slice(*parts),
    "tuple": lambda fields: namedtuple("Fields", fields, rename=True)(*fields.values()),
}


def _is_record(value: object) -> bool:
    """A batch that keeps its tensors in attributes: a dataclass, or anything with a `to`."""
    if isinstance(value, type | Tensor | torch.nn.Module) or not hasattr(value, "__dict__"):
        return False
    return dataclasses.is_dataclass(value) or callable(getattr(type(value), "to", None))
