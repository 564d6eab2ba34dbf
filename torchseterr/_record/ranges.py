"""The largest value that each module's own calls make, over the steps, in bounded memory."""

import itertools
import linecache
import math
import re
import statistics
import sys
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._core.screens import extremes
from .._core.value import Value
from .._ops.limits import FLOATS, limits, mask_level, name_of
from .._ops.table import Kind, Op
from .._site.modules import Chain, paths_in, running_modules
from .._site.site import here

MAX_BUCKETS = 128
HALF_MAX = limits(torch.float16)[1]
#: The usual mask value besides the dtype's lowest. In float16 it turns into a harmless -inf.
_MASK = -1e9
_NAMES_FLOAT32 = re.compile(r"float32|\.float\(\)")


@dataclass
class ModuleRange:
    module: str
    module_type: str
    dtype: str
    limit: float
    #: The largest magnitude in each bucket of steps; inf after a NaN or an overflow.
    peaks: dict[int, float] = field(default_factory=dict)
    #: A call in it has gone past float16's limit from operands that were within it.
    leaves_float16: bool = False

    @property
    def peak(self) -> float:
        return max(self.peaks.values())

    @property
    def latest(self) -> float:
        return self.peaks[max(self.peaks)]

    @property
    def healthy_peaks(self) -> list[float]:
        """Those before the first NaN or infinity, after which every module has one."""
        return list(
            itertools.takewhile(math.isfinite, map(self.peaks.__getitem__, sorted(self.peaks)))
        )

    @property
    def growth(self) -> float:
        """The highest of the healthy peaks, over the usual one in their first quarter."""
        if len(peaks := self.healthy_peaks) < 4:
            return 1.0
        return max(peaks[len(peaks) // 4 :]) / max(
            statistics.median(peaks[: 1 + len(peaks) // 4]), 1
        )


class Ranges:
    def __init__(self) -> None:
        #: By path. If two models have a module of one path, the second's type is added to it.
        self.modules: dict[str, ModuleRange] = {}
        #: Bucket 0 starts at this step. The width doubles whenever the run outgrows `MAX_BUCKETS`.
        self.first_step: int | None = None
        self.steps_per_bucket = 1
        self._paths: WeakKeyDictionary[Module, dict[int, str]] = WeakKeyDictionary()
        #: The module call that has last converted something to float32 in so many words.
        self._widened: Chain = ()

    def add(self, op: Op, operands: list[Tensor], results: list[Tensor], step: int) -> None:
        """Call under `unobserved`, after each call that computes or copies."""
        chain = running_modules(sys._getframe(), methods=False)
        floats = [each for each in results if each.dtype in FLOATS]
        if not chain or not floats or chain is self._widened:
            return
        if op.kind is Kind.CAST and _NAMES_FLOAT32.search(linecache.getline(*here().line[:2])):
            self._widened = chain  # what follows would stay in float32 in a float16 model too
        if op.kind is not Kind.ARITHMETIC and not any(
            isinstance(each, Parameter) for each in operands
        ):
            return
        if not op.writes and any(each is floats[0] for each in operands):  # as dropout in eval
            return
        entry, peak = self._entry(chain, floats[0].dtype), max(map(_largest, floats))
        if peak > HALF_MAX and not entry.leaves_float16:
            given = [
                each
                for each in operands
                if each.dtype in FLOATS and not isinstance(each, Parameter)
            ]
            entry.leaves_float16 = all(
                _largest(each) <= HALF_MAX for each in given if each is not floats[0]
            )
        self.first_step = self.first_step or step
        while (bucket := max(0, step - self.first_step) // self.steps_per_bucket) >= MAX_BUCKETS:
            self._coarsen()
        entry.peaks[bucket] = max(peak, entry.peaks.get(bucket, 0.0))

    def _entry(self, chain: Chain, dtype: torch.dtype) -> ModuleRange:
        modules = [module for link in chain if (module := link()) is not None]
        if (paths := self._paths.get(modules[-1])) is None:
            paths = self._paths[modules[-1]] = paths_in(modules[-1])
        module = next((each for each in modules if id(each) in paths), modules[-1])
        path, kind = paths[id(module)], type(module).__name__
        key = (
            path
            if self.modules.get(path) is None or self.modules[path].module_type == kind
            else f"{path} ({kind})"
        )
        if (entry := self.modules.get(key)) is None:
            entry = self.modules[key] = ModuleRange(path, kind, name_of(dtype), limits(dtype)[1])
        elif limits(dtype)[1] < entry.limit:
            entry.dtype, entry.limit = name_of(dtype), limits(dtype)[1]
        return entry

    def _coarsen(self) -> None:
        self.steps_per_bucket *= 2
        for entry in self.modules.values():
            old, entry.peaks = entry.peaks, {}
            for bucket, peak in old.items():
                entry.peaks[bucket // 2] = max(peak, entry.peaks.get(bucket // 2, 0.0))


def _largest(tensor: Tensor) -> float:
    lowest, highest = extremes(tensor)
    if not highest < math.inf:
        return math.inf
    if lowest <= max(_MASK, limits(tensor.dtype)[0]) * 0.99 and (
        value := Value.exactly(tensor)
    ):  # a mask is that low on purpose
        lowest = min(extremes(_without_masks(part.data))[0] for part in value.slabs())
    return float(max(-lowest, highest, 0))


def _without_masks(data: Tensor) -> Tensor:
    return data.masked_fill(
        (data <= mask_level(data.dtype, data.dtype)) | ((data / _MASK - 1).abs() < 0.01), 0
    )
