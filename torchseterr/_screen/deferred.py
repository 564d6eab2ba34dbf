"""Screens that stay on the device: each tensor's range, read together at a drain point."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .._ops.limits import FLOATS, is_inexact
from .._torch_private import version
from .contents import COMMON, computable, contents, is_ordinary
from .immediate import extremes, read


@dataclass(eq=False, slots=True)
class Slot:
    """A tensor's contents at one moment."""

    dtype: torch.dtype
    shape: Sequence[int]
    device: torch.device
    #: Stands for its storage.
    home: "ref[UntypedStorage] | None" = None
    #: The slot that last wrote to its storage, whose bad values these may be.
    parent: "Slot | None" = None
    #: An earlier slot of these very elements, whose marks they have.
    same: "Slot | None" = None
    #: Scalars on the device, until they are read; then numbers.
    pending: tuple[Tensor, ...] = ()
    bounds: tuple[float, float] = (0, 0)
    #: A parameter outlives the wait, so it is looked at only after a hit.
    parameter: Tensor | None = None
    #: For the judge: what was marked when it was screened, and the value that stands in for it.
    origins: Sequence[Any] = ()
    value: Any = None
    #: The origins that earlier writers of its storage have left there.
    left: list[Any] | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.bounds[0]) and math.isfinite(self.bounds[1])

    def stand_in(self) -> Tensor:
        """Two numbers on the host that have the tensor's range."""
        bounds = self.bounds if self.parameter is None else extremes(self.parameter)
        wide = torch.float64 if isinstance(bounds[0], float) else torch.int64
        return torch.tensor(bounds, dtype=wide, device="cpu").to(self.dtype)


#: Whether something is so. It may be asked only after the buffer has been read.
Flag = Callable[[], bool]
#: By view of one storage: the latest slot, and the version that it saw.
_Views = dict[Any, tuple[Slot, int]]


class Buffer:
    """The slots since the last drain. Call its methods under `unobserved`."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.devices: set[torch.device] = set()
        self._by_storage: dict[int, tuple[ref[UntypedStorage], _Views]] = {}

    def screen(
        self,
        tensor: Tensor,
        written: bool = False,
        ranged: bool = False,
        unless_view_of: Sequence[Slot] = (),
    ) -> Slot | None:
        """`written`: the tensor has new contents. `ranged`: an integer's range is needed too."""
        values = tensor if tensor.dtype in COMMON and is_ordinary(tensor) else contents(tensor)
        if values is None:
            return None
        storage = values.untyped_storage()
        home, views = self._by_storage.get(id(storage), _UNKNOWN)
        if home() is not storage:  # or a dead one had its id
            home, views = self._by_storage[id(storage)] = ref(storage), {}
        elif any(slot.home is home for slot in unless_view_of):
            return None
        dtype, now = values.dtype, version(values)
        whole = values.nbytes == storage.nbytes() and (
            values.is_contiguous() or all(values.stride())
        )
        view = dtype if whole else (values.storage_offset(), values.shape, values.stride())
        parent = same = None
        if views:
            known, seen = views.get(view, (None, -1))
            if known and not written and seen == now:
                if not ranged:  # a range is a verdict, and bit operations or numpy can outdate it
                    return known
                same = known.same or known
            parent = None if written and whole else next(iter(views.values()))[0]
            if written:
                views.clear()
        slot = Slot(dtype, values.shape, values.device, home, parent, same)
        if type(tensor) is Parameter and not (written or ranged):
            slot.parameter = values.detach()
        elif (ranged or dtype in FLOATS or is_inexact(dtype)) and values.numel():
            slot.pending = torch.aminmax(values.detach() if dtype in FLOATS else _real(values))
            self.devices.add(slot.device)
        views[view] = slot, now
        self.slots.append(slot)
        return slot

    def flag(self, condition: Tensor) -> Flag:
        """Whether any element is true."""
        slot = Slot(torch.bool, (), condition.device, pending=(condition.any().float(),) * 2)
        self.slots.append(slot)
        self.devices.add(slot.device)
        return lambda: bool(slot.bounds[1])

    def read(self) -> bool:
        """Fills in the bounds. Returns whether they are all finite."""
        for device in self.devices:
            if device.type != "cpu":  # the screens may be waiting on other streams than this one
                torch.accelerator.synchronize(device)
        waiting = [slot for slot in self.slots if slot.pending]
        numbers = read([scalar for slot in waiting for scalar in slot.pending])
        for slot, bounds in zip(
            waiting, zip(numbers[::2], numbers[1::2], strict=True), strict=True
        ):
            slot.bounds, slot.pending = bounds, ()
        return all(map(math.isfinite, numbers))

    def latest(self) -> Iterator[tuple[UntypedStorage, list[Slot]]]:
        """The storages that are still alive, and the last slot of each of their views."""
        for home, views in self._by_storage.values():
            if (storage := home()) is not None:
                yield storage, [slot for slot, _ in views.values()]


_UNKNOWN: tuple[Any, _Views] = lambda: None, {}


def _real(values: Tensor) -> Tensor:
    numbers = computable(values.detach())
    return torch.view_as_real(numbers.resolve_conj()) if numbers.is_complex() else numbers
