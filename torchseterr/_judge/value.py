"""An operand or a result, as the judge sees it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._event import Summary
from .._ops.limits import is_inexact, name_of
from .._ops.table import Place
from .._screen.contents import computable, contents
from .._screen.immediate import extremes, is_finite
from . import marks
from .fault import Origin
from .marks import Marks
from .masks import some


@dataclass(eq=False)
class Value:
    name: str
    #: The numbers; for an overwritten operand, as they were before the call.
    raw: Tensor
    #: The tensor whose storage carries the marks.
    home: Tensor
    shape: tuple[int, ...]
    device: str
    place: Place = 0
    #: `raw` only stands in for the numbers: it has their range, or just their finiteness.
    stand_in: bool = False

    @classmethod
    def of(cls, tensor: Tensor | None, name: str, place: Place = 0) -> "Value | None":
        values = None if tensor is None else contents(tensor)
        if values is None:
            return None
        return cls(name, values, values, tuple(values.shape), str(values.device), place)

    @property
    def dtype(self) -> torch.dtype:
        return self.raw.dtype

    @cached_property
    def data(self) -> Tensor:
        return computable(self.raw)

    @cached_property
    def finite(self) -> bool:
        return is_finite(self.data)

    @cached_property
    def nan(self) -> Tensor:
        return self.nowhere if self.finite else self.data.isnan()

    @cached_property
    def inf(self) -> Tensor:
        return self.data.isinf() if self._has_inf else self.nowhere

    @cached_property
    def neginf(self) -> Tensor:
        return self.data.real == -torch.inf if self._has_inf else self.nowhere

    @cached_property
    def bad(self) -> Tensor:
        return self.nan | self.inf if self._has_inf else self.nan

    @cached_property
    def _has_inf(self) -> bool:
        """Found by a sum, which is far quicker than a comparison."""
        if self.finite or self.data.is_complex():
            return not self.finite
        return not is_finite(self.data.nan_to_num(0.0, torch.inf, -torch.inf))

    @cached_property
    def nowhere(self) -> Tensor:
        return torch.zeros((), dtype=torch.bool, device=self.raw.device).expand(self.raw.shape)

    @cached_property
    def marks(self) -> Marks:
        found = marks.read(self.home)
        # Only a held fault can sit in a finite element; any other such mark is stale.
        masks = {
            o: m.view_as(self.raw) if o.held else m.view_as(self.raw) & self.bad
            for o, m in found.items()
        }
        return {origin: mask for origin, mask in masks.items() if some(mask)}

    def mark(self, new: Marks) -> None:
        marks.write(
            self.home, {o: m.expand_as(self.raw).reshape(self.home.shape) for o, m in new.items()}
        )

    def mark_bad(self, origins: Iterable[Origin]) -> None:
        """Puts every non-finite element down to `origins`."""
        self.mark({now: self.bad for origin in origins if (now := origin.now())})

    def summary(self) -> Summary:
        counts = [0, 0, 0]
        if not self.finite:
            masks = (self.nan, self.inf & ~self.neginf, self.neginf)
            counts = [int(mask.count_nonzero()) for mask in masks]
        good = self.data if self.finite else self.data[~self.bad]
        lowest: float | None = None
        highest: float | None = None
        ranged = not self.stand_in or (self.finite and 0 not in self.raw.stride())
        if ranged and good.numel() and not good.is_complex() and good.dtype is not torch.bool:
            lowest, highest = extremes(good)
            if not is_inexact(self.dtype):
                lowest, highest = int(lowest), int(highest)
        nan, posinf, neginf = [None] * 3 if self.stand_in and not self.finite else counts
        return Summary(
            self.name,
            name_of(self.dtype),
            self.shape,
            self.device,
            nan,
            posinf,
            neginf,
            lowest,
            highest,
        )


def symptom(values: Tensor) -> str:
    """What non-finite `values` are, in words."""
    kinds = {
        "NaN": values.isnan(),
        "+inf": values.real == torch.inf,
        "-inf": values.real == -torch.inf,
    }
    return " or ".join(name for name, mask in kinds.items() if some(mask)) or "infinite"
