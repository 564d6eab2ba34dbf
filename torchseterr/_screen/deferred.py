"""Screens that stay on the device: each tensor's range, read together at a drain point."""

import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .._ops.limits import is_inexact
from .._torch_private import version
from .contents import computable, contents
from .immediate import extremes, read


@dataclass(eq=False)
class Slot:
    """A tensor's contents at one moment."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    device: str
    #: The slot that last wrote to its storage, whose bad values these may be.
    parent: "Slot | None" = None
    #: Scalars on the device, until they are read; then numbers.
    pending: tuple[Tensor, ...] = ()
    bounds: tuple[float, float] = (0, 0)
    #: A parameter outlives the wait, so it is looked at only after a hit.
    parameter: Tensor | None = None
    #: For the judge: what was marked when it was screened, and the value that stands in for it.
    origins: list[Any] = field(default_factory=list)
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


class Buffer:
    """The slots since the last drain. Call its methods under `unobserved`."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.devices: set[torch.device] = set()
        #: By storage, then by view: the latest slot and the version that it saw.
        self.latest: WeakKeyDictionary[UntypedStorage, dict[Any, tuple[Slot, int]]] = (
            WeakKeyDictionary()
        )

    def screen(self, tensor: Tensor, *, written: bool = False, ranged: bool = False) -> Slot | None:
        """`written`: the tensor has new contents. `ranged`: an integer's range is needed too."""
        values = contents(tensor)
        if values is None:
            return None
        storage = values.untyped_storage()
        views = self.latest.setdefault(storage, {})
        whole = values.numel() * values.element_size() == storage.nbytes() and all(values.stride())
        view = values.dtype if whole else (values.storage_offset(), values.shape, values.stride())
        known, seen = views.get(view, (None, -1))
        if known and not written and seen == version(values) and (known.pending or not ranged):
            return known
        parent = None if written and whole else next(iter(views.values()), (None,))[0]
        slot = Slot(values.dtype, tuple(values.shape), str(values.device), parent)
        if type(tensor) is Parameter and not (written or ranged):
            slot.parameter = values
        elif values.numel() and (ranged or is_inexact(values.dtype)):
            numbers = computable(values)
            numbers = (
                torch.view_as_real(numbers.resolve_conj()) if numbers.is_complex() else numbers
            )
            slot.pending = tuple(torch.aminmax(numbers))
            self.devices.add(values.device)
        if written:
            views.clear()
        views[view] = slot, version(values)
        self.slots.append(slot)
        return slot

    def flag(self, condition: Tensor) -> Slot:
        slot = Slot(torch.bool, (), str(condition.device), pending=(condition.any().float(),) * 2)
        self.slots.append(slot)
        self.devices.add(condition.device)
        return slot

    def read(self) -> None:
        for device in self.devices:
            if device.type != "cpu":  # the screens may be waiting on other streams than this one
                torch.accelerator.synchronize(device)
        waiting = [slot for slot in self.slots if slot.pending]
        numbers = iter(read([scalar for slot in waiting for scalar in slot.pending]))
        for slot in waiting:
            slot.bounds, slot.pending = (next(numbers), next(numbers)), ()
