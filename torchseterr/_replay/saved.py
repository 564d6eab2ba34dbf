"""State that is saved so that it can be put back: tensors' values, and modules' attributes.

Call all of these under `unobserved`.
"""

import itertools
import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from .._core import marks
from .._core.contents import COMMON, PLAIN, contents
from .._core.screens import is_finite, non_finite
from .._core.value import Value
from .._ops.arguments import Args, Kwargs
from .._torch_private import (
    BUFFERS,
    CHILDREN,
    FORWARD_HOOKS,
    PARAMETERS,
    flatten_tensors,
    no_autocast,
)
from .structures import is_plain_object, items_of, tensors_inside

#: Up to this many elements, a copy at every call does not show in the time.
SMALL_STATE = 1 << 16
#: The tables inside a module's `__dict__` that a program may change around one call.
_TABLES = (PARAMETERS, BUFFERS, *FORWARD_HOOKS)


def put_back(tensor: Tensor, old: Tensor) -> None:
    """Through `.data`, so that a graph which has saved the tensor stays valid."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != old.shape or tensor.layout is not torch.strided or 0 in tensor.stride():
            tensor.data = old.clone()
        else:
            tensor.data.copy_(old)


class SavedTensors:
    """The values of some tensors. Those of one dtype and device are copied by one kernel."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.tensors: list[Tensor] = []
        self._groups: list[tuple[list[Tensor], list[torch.Size], Tensor]] = []
        self.add(tensors)

    def add(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            is_dense = (
                type(tensor) in PLAIN
                and tensor.layout is torch.strided
                and tensor.dtype in COMMON
                and not tensor.is_nested
            )
            if is_dense or not is_lazy(tensor):
                groups.setdefault(
                    (tensor.dtype, tensor.device) if is_dense else id(tensor), []
                ).append(tensor)
        for group in groups.values():
            if len(group) == 1:
                self._groups.append((group, [], group[0].detach().clone()))
            else:
                with no_autocast():
                    flat = flatten_tensors([t.detach() if t.requires_grad else t for t in group])
                self._groups.append((group, [tensor.shape for tensor in group], flat))
            self.tensors += group

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor, with its old values."""
        for group, shapes, flat in self._groups:
            pieces = flat.split([shape.numel() for shape in shapes]) if shapes else ()
            yield from zip(group, list(map(Tensor.view, pieces, shapes)) or [flat], strict=True)

    def restore(self) -> None:
        for tensor, old in reversed(list(self.pairs())):  # so that the oldest copy of one wins
            put_back(tensor, old)

    def newly_bad(
        self, current: Callable[[Tensor], Tensor | None] = lambda tensor: tensor
    ) -> list[Tensor]:
        """Those with more NaNs and infinities than they had. `current` follows a replacement."""
        pairs = [(now, old) for tensor, old in self.pairs() if (now := current(tensor)) is not None]
        bad = set(map(id, non_finite([now for now, _ in pairs])))
        return [now for now, old in pairs if id(now) in bad and _count_bad(now) > _count_bad(old)]


def _count_bad(tensor: Tensor) -> int:
    value = Value.of(tensor)
    return value.count(value.bad) if value and not value.finite else 0


def modules_under(root: Module) -> list[Module]:
    """Several times faster than `modules()`. A module that is shared may come more than once."""
    found, parents = [root], set()
    for module in found:
        if (children := vars(module)[CHILDREN]) and id(module) not in parents:
            parents.add(id(module))
            found += [child for child in children.values() if child is not None]
    return found


class Buffers:
    """Some modules' buffers as they were, whether a call then writes to them or replaces them."""

    def __init__(
        self,
        modules: Iterable[Module],
        wanted: Callable[[Module, Tensor], bool],
        *,
        attributes: bool = False,
    ) -> None:
        """`attributes`: also tensors in plain attributes, such as a hidden state, if replaced."""
        #: By the id of the tensor: the table that holds it, and its name there.
        self.homes: dict[int, tuple[dict[str, Tensor | None], str, Tensor]] = {}
        kept = []
        for module in modules:
            if table := vars(module)[BUFFERS]:
                for name, tensor in table.items():
                    if tensor is not None and id(tensor) not in self.homes:
                        self.homes[id(tensor)] = table, name, tensor
                        if not is_lazy(tensor) and wanted(module, tensor):
                            kept.append(tensor)
            for name in (own := vars(module)).keys() - _EVERY_MODULES if attributes else ():
                if isinstance(own[name], Tensor):
                    self.homes.setdefault(id(own[name]), (own, name, own[name]))
        self.saved = SavedTensors(kept)

    def current(self, tensor: Tensor) -> Tensor | None:
        """What now stands in the place of a buffer. Any other tensor stands for itself."""
        table, name, _ = self.homes.get(id(tensor), (None, "", None))
        # A scripted module's table has no `get`.
        return tensor if table is None else table[name] if name in table else None  # noqa: SIM401

    def changeable(self) -> list[Tensor]:
        """The floating-point buffers that were saved or have been replaced, as they are now."""
        replaced = (
            now for _, _, old in self.homes.values() if (now := self.current(old)) is not old
        )
        return [
            t for t in (*self.saved.tensors, *replaced) if t is not None and t.is_floating_point()
        ]

    def spoiled(self) -> list[Tensor]:
        saved = set(map(id, self.saved.tensors))
        others = [
            (self.current(old), old) for _, _, old in self.homes.values() if id(old) not in saved
        ]
        replaced = [
            now
            for now, old in others
            if now is not None and now is not old and _count_bad(now) > _count_bad(old)
        ]
        return self.saved.newly_bad(self.current) + replaced

    def restore(self) -> None:
        for table, name, tensor in self.homes.values():
            if self.current(tensor) is not tensor:
                table[name] = tensor
        self.saved.restore()
        for values in map(contents, self.saved.tensors if marks.MARKED else ()):
            if values is not None and is_finite(values):
                marks.write(values, {})


class Attributes:
    """The attributes of some modules, to be put back in place.

    For the modules in `deep`, so is what their attributes hold: lists, caches and the like.
    """

    def __init__(
        self, modules: list[Module], deep: Callable[[Module], bool] | None, *, tables: bool = True
    ) -> None:
        """`tables`: the parameters and hooks too, which may change before backward comes."""
        holders: list[Any] = list(map(vars, modules))
        for name in _TABLES if tables else (BUFFERS,):
            holders += [
                t
                for t in filter(None, map(itemgetter(name), holders[: len(modules)]))
                if isinstance(t, dict)
            ]
        #: Each container or random generator, with what it held.
        self.saved: list[tuple[Any, Any]] = list(zip(holders, map(dict, holders), strict=True))
        for module in filter(deep, modules) if deep else ():
            self.saved += _contents_of(own_attributes(module))

    def restore(self) -> None:
        for holder, old in self.saved:
            if _has_changed(holder, old):
                _refill(holder, old)

    def with_those_of(self, other: "Attributes") -> "Attributes":
        """Also saves, as they are now, the containers that `other` has saved."""
        self.saved += [(holder, _content(holder)) for holder, _ in other.saved]
        return self


class Deep:
    """Tells whether a call changes what the attributes of a module hold."""

    def __init__(self, module: Module) -> None:
        self.saved = _contents_of(own_attributes(module))

    def has_changed(self) -> bool:
        return any(itertools.starmap(_has_changed, self.saved))


_EVERY_MODULES = frozenset(vars(Module()))


def own_attributes(module: Module) -> list[object]:
    return [value for name, value in vars(module).items() if name not in _EVERY_MODULES]


def _contents_of(values: list[object], depth: int = 3) -> list[tuple[object, object]]:
    found: dict[int, tuple[object, object]] = {}
    for _ in range(depth):
        below: list[object] = []
        for value in values:
            holder = vars(value) if is_plain_object(value) else value
            if id(holder) not in found and (content := _content(holder)) is not None:
                found[id(holder)] = holder, content
            below += items_of(value)
        values = list({id(value): value for value in below}.values())
    return list(found.values())


def _content(holder: object) -> object:
    """`None` for what cannot change."""
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, list | set | deque):
        return list(holder)
    if isinstance(holder, random.Random) and not isinstance(holder, random.SystemRandom):
        return holder.getstate()
    if isinstance(holder, numpy.random.RandomState):
        return holder.get_state(legacy=False)
    return holder.bit_generator.state if isinstance(holder, numpy.random.Generator) else None


def _has_changed(holder: Any, old: Any) -> bool:
    if isinstance(holder, dict):
        return len(holder) != len(old) or any(
            dict.get(holder, k, holder) is not v for k, v in old.items()
        )
    if isinstance(holder, list | set | deque):
        return len(holder) != len(old) or not all(map(operator.is_, holder, old))
    return pickle.dumps(_content(holder)) != pickle.dumps(old)


def _refill(holder: Any, old: Any) -> None:
    if isinstance(holder, dict):  # never empty on the way, as another thread may be reading it
        for key, value in old.items():
            if dict.get(holder, key, holder) is not value:
                holder[key] = value
        for key in holder.keys() - old.keys():
            del holder[key]
    elif isinstance(holder, list | set | deque):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(old)
    elif isinstance(holder, random.Random):
        holder.setstate(old)
    elif isinstance(holder, numpy.random.RandomState):
        holder.set_state(old)
    else:
        holder.bit_generator.state = old


def state_of(model: Module, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors, other than its outputs, in which a call may have left a bad value."""
    modules = modules_under(model)
    buffers = [each for module in modules for each in vars(module)[BUFFERS].values()]
    attributes = [each for module in modules for each in own_attributes(module)]
    found = tensors_inside([*args, *kwargs.values(), *buffers, *attributes])
    return [each for each in found if not is_lazy(each)]
