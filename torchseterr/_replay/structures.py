"""Walks the containers and plain objects in which models take, return and keep their tensors."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

_ATOMS = frozenset(
    (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size)
)
_MAX_DEPTH = 6
#: A longer container whose first item is a number or a string is data, and is not looked through.
_LONG = 64


def is_plain_object(value: object) -> bool:
    """Whether an object is nothing but its attributes, as a KV cache is."""
    kind = type(value)
    if kind not in _plain_types:
        special = issubclass(kind, Module) or hasattr(kind, "__del__") or "__call__" in dir(kind)
        has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
        _plain_types[kind] = (
            kind.__new__ is object.__new__
            and bool(kind.__dictoffset__)
            and not (special or has_slots)
        )
    return _plain_types[kind]


_plain_types: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def items_of(value: object) -> Collection[object]:
    """What a container or a plain object holds."""
    if isinstance(value, dict):
        items: Collection[object] = dict.values(value)
    elif isinstance(value, list | tuple | deque):
        items = value
    else:
        return vars(value).values() if is_plain_object(value) else ()
    return () if len(items) > _LONG and type(next(iter(items))) in _ATOMS else items


def tensors_inside(value: object, passed_over: Iterable[int] = ()) -> list[Tensor]:
    """In a fixed order, each once. `passed_over` are the ids of objects to leave out."""
    found: list[Tensor] = []
    seen, level = set(passed_over), [value]
    for _ in range(_MAX_DEPTH):
        below: list[object] = []
        for each in level:
            if type(each) not in _ATOMS and id(each) not in seen:
                seen.add(id(each))
                if isinstance(each, Tensor):
                    found.append(each)
                else:
                    below += items_of(each)
        if not (level := below):
            break
    return found


class Copy:
    """A copy of a value's containers and plain objects, with `change(tensor)` for each tensor."""

    def __init__(self, value: object, change: Callable[[Tensor], Tensor] | None = None) -> None:
        self.change = change
        #: The tensors of the original, and those of them that are inside plain objects.
        self.tensors: list[Tensor] = []
        self.in_objects: list[Tensor] = []
        #: By the id of each container and object of the original.
        self.copies: dict[int, object] = {}
        #: It holds something that a call uses up, and that cannot be copied.
        self.has_iterator = False
        self.value: Any = self._copy(value, 0, in_object=False)

    def _copy(self, value: Any, depth: int, *, in_object: bool) -> object:
        kind = type(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            if in_object:
                self.in_objects.append(value)
            return self.change(value) if self.change else value
        if id(value) in self.copies or depth > _MAX_DEPTH:
            return self.copies.get(id(value), value)
        if isinstance(value, tuple):
            if not items_of(value) or not (kind is tuple or hasattr(kind, "_fields")):
                return value
            return tuple.__new__(
                kind,
                [
                    x if type(x) in _ATOMS else self._copy(x, depth + 1, in_object=in_object)
                    for x in value
                ],
            )
        if isinstance(value, dict | list):
            made = table = value.copy() if kind in (dict, list) else copy.copy(value)
        elif is_plain_object(value) and vars(value):
            made, in_object = object.__new__(kind), True
            (table := vars(made)).update(vars(value))
        else:
            self.has_iterator |= hasattr(kind, "__next__")
            return value
        self.copies[id(value)] = made
        pairs = enumerate(items_of(table)) if isinstance(table, list) else list(table.items())
        for key, item in pairs:
            if type(item) not in _ATOMS:
                table[key] = self._copy(item, depth + 1, in_object=in_object)
        return made
