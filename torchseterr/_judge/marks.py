"""Which elements of which storage hold a value that we already know about.

A mark is a boolean shadow of a whole storage, so views share it. It dies with the storage.
All tensors here are plain contents, and all calls are made under `unobserved`.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from .._screen.contents import contents, is_ordinary
from .._torch_private import storage_key, unobserved, version
from .fault import Origin
from .masks import some

Marks = dict[Origin, Tensor]


class _Shadows:
    def __init__(self, tensor: Tensor) -> None:
        key = storage_key(tensor)
        self.storage = weakref.ref(tensor.untyped_storage(), lambda _: MARKED.pop(key, None))
        self.version, self.watch = version(tensor), _watch
        self.element_size = tensor.element_size()
        self.by_origin: Marks = {}


MARKED: dict[int, _Shadows] = {}
_watch = object()


def end_watch() -> None:
    """From now on, writes can go unseen. Version counters will tell which marks they outdate."""
    global _watch
    _watch = object()


def any_marked(tensors: Iterable[Tensor]) -> bool:
    for tensor in tensors:
        if not is_ordinary(tensor):
            with unobserved():
                values = contents(tensor)
            if values is None:
                continue
            tensor = values
        if storage_key(tensor) in MARKED:
            return True
    return False


def origins_in(tensor: Tensor) -> list[Origin]:
    """The origins anywhere in the tensor's storage, with no read by the host."""
    shadows = _shadows(tensor)
    return [now for origin in shadows.by_origin if (now := origin.now())] if shadows else []


def is_in_use(origin: Origin) -> bool:
    return any(origin in shadows.by_origin for shadows in list(MARKED.values()))


def read(tensor: Tensor) -> Marks:
    marks: Marks = {}
    if shadows := _shadows(tensor):
        for origin, shadow in list(shadows.by_origin.items()):
            if (now := origin.now()) and some(mask := _window(shadow, tensor)):
                add(marks, now, mask.clone())
    return marks


def write(tensor: Tensor, marks: Marks) -> None:
    """Replaces the marks on the tensor's elements."""
    marks = {origin: mask for origin, mask in marks.items() if some(mask)}
    shadows = _shadows(tensor)
    if not tensor.numel() or not (shadows or marks):
        return
    shadows = MARKED[storage_key(tensor)] = shadows or _Shadows(tensor)
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
    with torch.inference_mode(False):  # a shadow is written again after that mode ends
        for origin in {*shadows.by_origin, *marks}:
            shadow = shadows.by_origin.get(origin)
            if shadow is None:
                shadow = shadows.by_origin[origin] = tensor.new_zeros(size, dtype=torch.bool)
            mask = marks[origin].expand(tensor.shape)[distinct] if origin in marks else False
            _window(shadow, tensor)[distinct] = mask
            if origin not in marks and not (origin.now() and some(shadow)):
                del shadows.by_origin[origin]
    if not shadows.by_origin:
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
