"""Which elements of which storage hold a value that we already know about.

A mark is a boolean shadow of a whole storage, so views share it. It dies with the storage.
A blanket is a mark with no shadow, for every NaN and infinity in the storage: it costs no memory
and no wait, which suits all the gradients of a spoiled step.

All tensors here are plain contents, and all calls are made under `unobserved`.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._ops.arguments import may_hold_tensors
from .._torch_private import storage_key, unobserved, version
from .contents import PLAIN, contents
from .origins import FROM_UNIT, Origin
from .parts import some
from .unwritten import UNWRITTEN

Marks = dict[Origin, Tensor]


class _Shadows:
    def __init__(self, tensor: Tensor) -> None:
        # The callback is no Python function, which would swallow a Ctrl-C that arrives in it.
        forget = partial(MARKED.pop, storage_key(tensor))
        self.storage = weakref.ref(tensor.untyped_storage(), forget)
        self.version, self.watch = version(tensor), _watch
        self.element_size = tensor.element_size()
        self.by_origin: Marks = {}
        self.blanket: Origin | None = None
        #: Elements written since the shadows were last searched for empty ones.
        self.written = 0


MARKED: dict[int, _Shadows] = {}
_watch = object()
_QUICK_TO_SEARCH = 1 << 16


def end_watch() -> None:
    """From now on, writes can go unseen. Version counters will tell which marks they outdate."""
    global _watch
    _watch = object()
    UNWRITTEN.clear()


def any_marked(arguments: Iterable[object]) -> bool:
    """Whether a tensor among the arguments, or in a list among them, has marks or is unwritten."""
    for argument in arguments:
        if type(argument) in PLAIN:
            try:
                if (key := storage_key(argument)) in MARKED or key in UNWRITTEN:  # type: ignore[arg-type]
                    return True
                continue
            except RuntimeError:  # it has no storage of its own: sparse, or wrapped by a transform
                pass
        if isinstance(argument, Tensor):
            with unobserved():
                values = contents(argument)
                if values is not None and storage_key(values) in MARKED:
                    return True
        elif may_hold_tensors(argument) and any_marked(argument):  # type: ignore[arg-type]
            return True
    return False


def origins_in(tensor: Tensor) -> list[Origin]:
    """The origins anywhere in the tensor's storage, with no read by the host."""
    shadows = _shadows(tensor)
    found = [*shadows.by_origin, shadows.blanket] if shadows else []
    return [now for origin in found if origin and (now := origin.now())]


def held_on(tensor: Tensor) -> list[Origin]:
    """The held faults on the tensor's own elements."""
    shadows = _shadows(tensor)
    found = list(shadows.by_origin.items()) if shadows else []
    return [origin for origin, shadow in found if origin.held and some(_window(shadow, tensor))]


def is_in_use(origin: Origin) -> bool:
    found = (shadows.by_origin.get(origin) for shadows in list(MARKED.values()))
    return any(shadow is not None and some(shadow) for shadow in found)


def shadow_of(tensor: Tensor, origin: Origin) -> Tensor | None:
    """A view of the origin's marks on the tensor's elements."""
    shadows = _shadows(tensor)
    shadow = shadows.by_origin.get(origin) if shadows else None
    return None if shadow is None else _window(shadow, tensor)


def read(tensor: Tensor, region: Any = ()) -> Marks:
    """The marks on `tensor[region]`. A blanket comes as a mark on every element."""
    marks: Marks = {}
    if shadows := _shadows(tensor):
        for origin, shadow in list(shadows.by_origin.items()):
            if (now := origin.now()) and some(mask := _window(shadow, tensor)[region]):
                add(marks, now, mask.clone())
        if now := blanket_on(tensor):
            marks[now] = tensor.new_ones((), dtype=torch.bool).expand(tensor.shape)[region]
    return marks


def write(tensor: Tensor, marks: Marks, region: Any = None) -> None:
    """Replaces the marks on the tensor's elements, or on those of `tensor[region]`."""
    if not tensor.numel() or not (marks or _shadows(tensor)):
        return
    shadows = MARKED[storage_key(tensor)] = _shadows(tensor) or _Shadows(tensor)
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
    with torch.inference_mode(False):  # a shadow is written again after that mode ends
        for origin in {*shadows.by_origin, *marks}:
            shadow = shadows.by_origin.get(origin)
            if shadow is None:
                shadow = shadows.by_origin[origin] = tensor.new_zeros(size, dtype=torch.bool)
            mask = marks[origin] if origin in marks else shadow.new_zeros(())
            if region is None:
                _window(shadow, tensor)[distinct] = mask.expand(tensor.shape)[distinct]
            else:
                _window(shadow, tensor)[region] = mask
    # A search reads whole shadows, so small writes to a large storage share the cost of one.
    shadows.written += tensor.numel() if region is None else 1
    if shadows.written >= size or size <= _QUICK_TO_SEARCH:
        shadows.written = 0
        for origin, shadow in list(shadows.by_origin.items()):
            if origin not in marks and not (origin.now() and some(shadow)):
                del shadows.by_origin[origin]
    if region is None and spans_storage(tensor):
        shadows.blanket = None
    _drop_if_bare(tensor, shadows)


def blanket(tensors: Iterable[Tensor], origin: Origin | None) -> None:
    """Puts a blanket on each tensor's storage, or with `None` takes it off."""
    for values in map(contents, tensors):
        if values is not None and values.numel() and (origin or _shadows(values)):
            shadows = MARKED[storage_key(values)] = _shadows(values) or _Shadows(values)
            shadows.blanket = origin
            shadows.by_origin.pop(FROM_UNIT, None)
            _drop_if_bare(values, shadows)


def blanket_on(tensor: Tensor) -> Origin | None:
    shadows = _shadows(tensor)
    return shadows.blanket.now() if shadows and shadows.blanket else None


def _drop_if_bare(tensor: Tensor, shadows: _Shadows) -> None:
    if not (shadows.by_origin or shadows.blanket):
        MARKED.pop(storage_key(tensor), None)


def add(marks: Marks, origin: Origin, mask: Tensor) -> None:
    marks[origin] = marks[origin] | mask if origin in marks else mask


def refresh(tensors: Iterable[Tensor]) -> None:
    """Call before and after a write that we judge, so that it does not pass for an unseen one."""
    for values in map(contents, tensors if MARKED else ()):
        if values is not None:
            _shadows(values)


def _shadows(tensor: Tensor) -> _Shadows | None:
    key = storage_key(tensor)
    shadows = MARKED.get(key)
    if shadows is None:
        return None
    if shadows.watch is not _watch and version(tensor) > shadows.version:
        MARKED.pop(key, None)
        return None
    shadows.version, shadows.watch = max(shadows.version, version(tensor)), _watch
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    if shadows.element_size != tensor.element_size():  # seen as another dtype: view_as_real
        shadows.by_origin = {
            origin: _rescaled(shadow, shadows.element_size, tensor.element_size())
            for origin, shadow in shadows.by_origin.items()
        }
        shadows.element_size = tensor.element_size()
    if any(len(shadow) != size for shadow in shadows.by_origin.values()):  # resized
        MARKED.pop(key, None)
        return None
    return shadows


def _rescaled(shadow: Tensor, old: int, new: int) -> Tensor:
    with torch.inference_mode(False):
        if old > new:
            return shadow.repeat_interleave(old // new)
        group = new // old
        return shadow[: len(shadow) // group * group].view(-1, group).any(1)


def _window(shadow: Tensor, tensor: Tensor) -> Tensor:
    return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def spans_storage(tensor: Tensor) -> bool:
    return tensor.nbytes >= tensor.untyped_storage().nbytes()


def whole_storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def origins_on(tensors: Iterable[Tensor]) -> list[Origin]:
    """`origins_in`, for tensors of any kind."""
    found = (values for values in map(contents, tensors if MARKED else ()) if values is not None)
    return list(dict.fromkeys(origin for values in found for origin in origins_in(values)))


def cover(tensor: Tensor, origins: Sequence[Origin]) -> None:
    """Puts all that is bad in the tensor's storage down to the strictest of the origins."""
    alive = [now for origin in origins if (now := origin.now())]
    if alive:
        blanket([tensor], max(alive, key=attrgetter("level")))


@contextmanager
def kept(tensor: Tensor) -> Iterator[None]:
    """Afterwards the tensor's storage has the marks again that it has now."""
    values = contents(tensor)
    old = None if values is None else copy.copy(_shadows(values))
    if old:
        old.by_origin = {origin: shadow.clone() for origin, shadow in old.by_origin.items()}
    try:
        yield
    finally:
        with unobserved():
            if values is not None:
                MARKED.pop(storage_key(values), None)
                MARKED.update({storage_key(values): old} if old else {})
