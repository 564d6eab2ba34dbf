"""Memory that `empty` has allocated and nothing has written to. Its values mean nothing.

Such memory is never filled, as that would change programs. A write that could have gone unseen
ends the tracking, so whatever is still tracked has surely not been written.
"""

from collections.abc import Iterable
from functools import partial
from weakref import ref

import torch
from torch import Tensor

from .._site.site import Site
from .._torch_private import storage_key, version
from .contents import is_ordinary, storage_of

_SAMPLES = 64


class Unwritten:
    def __init__(self, tensor: Tensor, site: Site, sources: frozenset[int]) -> None:
        key = storage_key(tensor)
        #: Where the memory was allocated.
        self.site = site
        #: Its own storage, and the unwritten ones that it was copied or computed from.
        self.storages = sources | {key}
        self.watch = ref(tensor.untyped_storage(), partial(UNWRITTEN.pop, key))
        # A kernel of an extension writes with no call that we see, and with no new version.
        self.sample = _sample(tensor).clone()


#: By storage.
UNWRITTEN: dict[int, Unwritten] = {}


def track(tensors: Iterable[Tensor], site: Site, sources: Iterable[Unwritten] = ()) -> None:
    storages = frozenset().union(*(each.storages for each in sources))
    for tensor in tensors:
        if (
            is_ordinary(tensor)
            and tensor.numel()
            and not tensor.is_quantized
            and storage_key(tensor) not in UNWRITTEN
        ):
            UNWRITTEN[storage_key(tensor)] = Unwritten(tensor, site, storages)


def forget(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if UNWRITTEN else ():
        UNWRITTEN.pop(storage_of(tensor), None)


def among(tensors: Iterable[Tensor]) -> list[Unwritten]:
    """Those of the tensors that are still as they were allocated."""
    found = []
    for tensor in tensors:
        if entry := UNWRITTEN.get(storage_of(tensor)):
            if (
                not version(tensor)
                and is_ordinary(tensor)
                and torch.equal(_sample(tensor), entry.sample)
            ):
                found.append(entry)
            else:
                forget([tensor])
    return found


def _sample(tensor: Tensor) -> Tensor:
    """Some bytes from all over the storage. An odd stride meets every byte of an element."""
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return memory[:: len(memory) // _SAMPLES | 1]
