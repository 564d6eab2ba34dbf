"""An operand or a result, as a verdict sees it: whole, in part, or as a digest."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .._cached import cached
from .._event import Summary
from .._ops.limits import is_inexact, name_of
from .._ops.table import Position
from . import marks
from .contents import computable, contents
from .marks import Marks
from .origins import RECEIVED, SENTINEL, UNREPORTED, Origin
from .parts import Slab, first_index, is_large, slabs, some
from .screens import extremes, is_finite


class Value:
    """A tensor's numbers and marks. Flags such as `nan` have the shape of `raw`."""

    #: For a slab, a region or a digest: the value that it was taken from.
    whole: "Value | None" = None
    #: For a slab: the index of its first element in the whole.
    offset: tuple[int, ...] = ()
    #: For a region: `raw` is `home[region]`, the elements that an indexed call touches.
    region: Any = None
    #: The call has overwritten the numbers, which were finite and no larger than those in `raw`.
    stand_in = False

    def __init__(self, name: str, home: Tensor, position: Position = 0) -> None:
        self.name, self.position = name, position
        #: The tensor whose storage carries the marks.
        self.home = home
        #: The numbers; for an overwritten operand, as they were before the call.
        self.raw = home

    @staticmethod
    def of(tensor: Tensor | None, name: str = "", position: Position = 0) -> "Value | None":
        """`None` if there are no numbers, and a digest if there are very many."""
        value = Value.exactly(tensor, name, position)
        return value and value.condensed()

    @staticmethod
    def exactly(tensor: Tensor | None, name: str = "", position: Position = 0) -> "Value | None":
        """Never a digest. The caller must not ask a large one for its flags."""
        values = None if tensor is None else contents(tensor)
        return None if values is None else Value(name, values, position)

    def condensed(self) -> "Value":
        return Digest(self) if is_large(self.raw) else self

    def slab(self, slab: Slab) -> "Value":
        if not slab:
            return self
        part = Value(self.name, self.home.view_as(self.raw)[slab], self.position)
        part.raw, part.stand_in = self.raw[slab], self.stand_in
        part.whole, part.offset = self, tuple(cut.start for cut in slab)
        return part

    def slabs(self) -> Iterator["Value"]:
        """One at a time, so that each one's flags are freed before the next one's are made."""
        return map(self.slab, slabs(self.raw.shape))

    def within(self, region: Any) -> "Value":
        part = Value(self.name, self.home, self.position)
        part.raw, part.region, part.whole = self.raw[region], region, self
        return part

    @property
    def numbers(self) -> Tensor:
        """What to run a call or a node on again: `raw`, unless that is only a digest."""
        return self.raw

    @property
    def dtype(self) -> torch.dtype:
        return self.home.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole."""
        return tuple((self.whole or self).home.shape)

    @cached
    def data(self) -> Tensor:
        return computable(self.raw)

    @cached
    def finite(self) -> bool:
        return is_finite(self.raw)

    @cached
    def nan(self) -> Tensor:
        return self.nowhere if self.finite else self.data.isnan()

    @cached
    def inf(self) -> Tensor:
        return self.data.isinf() if self._has_inf else self.nowhere

    @cached
    def neginf(self) -> Tensor:
        return self.data.real == -torch.inf if self._has_inf else self.nowhere

    @cached
    def bad(self) -> Tensor:
        return self.nan | self.inf if self._has_inf else self.nan

    @property
    def kinds(self) -> tuple[Tensor, Tensor, Tensor]:
        """The NaNs, the +infs and the -infs."""
        return self.nan, self.inf & ~self.neginf, self.neginf

    @cached
    def _has_inf(self) -> bool:
        """Found by a sum, which is far quicker than a comparison."""
        if self.finite or self.data.is_complex():
            return not self.finite
        return not is_finite(self.data.nan_to_num(0.0, torch.inf, -torch.inf))

    @cached
    def nowhere(self) -> Tensor:
        return torch.zeros((), dtype=torch.bool, device=self.raw.device).expand(self.raw.shape)

    @cached
    def marks(self) -> Marks:
        found = marks.read(self.home, () if self.region is None else self.region)
        # Only a held fault can sit in a finite element; any other such mark is stale.
        masks = {
            o: m.view_as(self.raw) if o.held else m.view_as(self.raw) & self.bad
            for o, m in found.items()
        }
        return {origin: mask for origin, mask in masks.items() if some(mask)}

    @property
    def unmarked(self) -> Tensor:
        """The non-finite elements that have no mark."""
        return without(self.bad, self.marks)

    def mark(self, new: Marks) -> None:
        shape = (self.home if self.region is None else self.raw).shape
        masks = {o: m.expand_as(self.raw).reshape(shape) for o, m in new.items() if some(m)}
        marks.write(self.home, masks, self.region)

    def mark_bad(self, origins: Iterable[Origin]) -> None:
        """Puts every non-finite element down to `origins`."""
        self.mark({now: self.bad for origin in origins if (now := origin.now())})

    def count(self, mask: Tensor) -> int:
        return int(mask.count_nonzero())

    def first(self, mask: Tensor) -> tuple[int, ...]:
        """The index, in the whole, of the first element that `mask` picks."""
        return self.index_in_whole(first_index(mask))

    def index_in_whole(self, index: tuple[int, ...]) -> tuple[int, ...]:
        if self.region is None:
            return tuple(map(sum, itertools.zip_longest(index, self.offset, fillvalue=0)))
        ranges = [torch.arange(length, device=self.home.device) for length in self.home.shape]
        return tuple(
            int(grid[self.region][index]) for grid in torch.meshgrid(ranges, indexing="ij")
        )

    def summary(self) -> Summary:
        """That of the whole."""
        if self.whole:
            return self.whole.summary()
        counts, ends = [0, 0, 0], []
        for part in self.slabs():
            if not part.finite:
                counts = [n + part.count(kind) for n, kind in zip(counts, part.kinds, strict=True)]
            ends += part.finite_ends()
        if self.stand_in or self.dtype.is_complex or self.dtype is torch.bool:
            ends = []
        ends = ends if is_inexact(self.dtype) else list(map(int, ends))
        lowest, highest = (min(ends), max(ends)) if ends else (None, None)
        nan, posinf, neginf = counts
        kind = name_of(self.dtype), self.shape, str(self.home.device)
        return Summary(self.name, *kind, nan, posinf, neginf, lowest, highest)

    def finite_ends(self) -> list[float]:
        good = self.data if self.finite else self.data[~self.bad]
        return list(extremes(good)) if good.numel() else []


class Digest(Value):
    """Eight numbers that stand for a large tensor, so that the same rules can judge it.

    They are a NaN, a +inf and a -inf that have marks, the same three without, and the lowest and
    highest finite value. Where the tensor has no such element, the digest has a finite one. A
    verdict on a digest tells kinds of element apart, but not places.
    """

    whole: Value
    _KINDS = (math.nan, math.inf, -math.inf)

    def __init__(self, whole: Value) -> None:
        self.name, self.position, self.home = whole.name, whole.position, whole.home
        self.whole, self.stand_in = whole, whole.stand_in

    @property
    def numbers(self) -> Tensor:
        return self.whole.raw

    @cached
    def finite(self) -> bool:
        return self.whole.finite

    @cached
    def raw(self) -> Tensor:
        dtype = computable(self.home.new_empty(0)).dtype
        return torch.tensor(self._survey[0], dtype=dtype).to(self.home.device)

    @cached
    def marks(self) -> Marks:
        found = self._survey[1].items()
        return {origin: torch.tensor(mask, device=self.home.device) for origin, mask in found}

    @cached
    def _survey(self) -> tuple[list[float], dict[Origin, list[bool]]]:
        present, ends = {}, []
        marked: dict[Origin, list[bool]] = {}
        for part in self.whole.slabs():
            ends += part.finite_ends()
            for place, kind in enumerate(() if part.finite else part.kinds):
                for origin, mask in part.marks.items():
                    if some(mask & kind):
                        present[place] = self._KINDS[place]
                        marked.setdefault(origin, [False] * 8)[place] = True
                if some(without(kind, part.marks)):
                    present[place + 3] = self._KINDS[place]
            for origin, mask in part.marks.items():
                if some(mask & ~part.bad):
                    marked.setdefault(origin, [False] * 8)[6:] = True, True
        lowest, highest = (min(ends), max(ends)) if ends else (1, 1)
        return [*(present.get(place, highest) for place in range(6)), lowest, highest], marked

    def mark(self, new: Marks) -> None:
        if new or marks.origins_in(self.home):
            chosen = {origin: self._kinds_in(mask) for origin, mask in new.items()}
            for part in self.whole.slabs():
                part.mark({origin: _of_kinds(part, kinds) for origin, kinds in chosen.items()})

    def count(self, mask: Tensor) -> int:
        kinds = self._kinds_in(mask)
        return sum(part.count(_of_kinds(part, kinds)) for part in self.whole.slabs())

    def first(self, mask: Tensor) -> tuple[int, ...]:
        kinds = self._kinds_in(mask)
        picked = ((part, _of_kinds(part, kinds)) for part in self.whole.slabs())
        return next(part.first(mask) for part, mask in picked if some(mask))

    def _kinds_in(self, mask: Tensor) -> list[bool]:
        return [some(mask & kind) for kind in (*self.kinds, ~self.bad)]


def _of_kinds(value: Value, chosen: list[bool]) -> Tensor:
    if value.finite:
        return ~value.nowhere if chosen[3] else value.nowhere
    kinds = itertools.compress((*value.kinds, ~value.bad), chosen)
    return reduce(torch.logical_or, kinds, value.nowhere)


def without(mask: Tensor, found: Marks) -> Tensor:
    for each in found.values():
        mask = mask & ~each
    return mask


def classify(value: Value) -> list[tuple[Origin, bool, Tensor]]:
    """The non-finite elements, by origin and by whether they are NaN."""
    if value.finite:
        return []
    groups, unmarked = list(value.marks.items()), value.unmarked
    groups += [(SENTINEL, unmarked & value.neginf & ~value.nan)]
    groups += [(UNREPORTED, unmarked & (value.nan | ~value.neginf))]
    merged: dict[tuple[Origin, bool], Tensor] = {}
    for origin, mask in groups:
        origin = UNREPORTED if origin is RECEIVED else origin
        for is_nan, kind in ((True, value.nan), (False, value.inf)):
            if some(part := mask & kind):
                merged[origin, is_nan] = merged.get((origin, is_nan), part) | part
    return [(origin, is_nan, mask) for (origin, is_nan), mask in merged.items()]


def symptom(values: Tensor) -> str:
    """What non-finite `values` are, in words."""
    kinds = {
        "NaN": values.isnan(),
        "+inf": values.real == torch.inf,
        "-inf": values.real == -torch.inf,
    }
    return " or ".join(name for name, mask in kinds.items() if some(mask)) or "infinite"
