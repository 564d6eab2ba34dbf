"""Each module's largest output over the steps, in bounded memory."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module

from .._core.screens import extremes
from .._core.value import Value
from .._ops.limits import limits, mask_level, name_of
from .._site.modules import paths_in, running_modules
from .._torch_private import tree_leaves, unobserved

MAX_BUCKETS = 128


@dataclass
class ModuleRange:
    module: str
    module_type: str
    dtype: str
    limit: float
    #: The largest magnitude in each bucket of steps; inf after a NaN or an overflow.
    peaks: dict[int, float] = field(default_factory=dict)

    @property
    def peak(self) -> float:
        return max(self.peaks.values())


class Ranges:
    def __init__(self) -> None:
        self.modules: dict[tuple[str, str], ModuleRange] = {}
        #: Doubles whenever the run outgrows `MAX_BUCKETS`.
        self.steps_per_bucket = 1
        self._paths: WeakKeyDictionary[Module, dict[int, str]] = WeakKeyDictionary()

    def add(self, module: Module, output: Any, step: int) -> bool:
        """Returns whether the module is the outermost."""
        chain = running_modules(sys._getframe())
        root = chain[-1]() if chain else None
        root = module if root is None else root
        self._add(module, root, output, step)
        return module is root

    def _add(self, module: Module, root: Module, output: Any, step: int) -> None:
        leaves = [output] if isinstance(output, Tensor) else tree_leaves(output)
        with unobserved():
            floats = (x for x in leaves if isinstance(x, Tensor) and x.is_floating_point())
            value = Value.of(next(floats, None), "")  # further outputs are caches, masks or biases
            if value is None:
                return
            peak = _largest(value)
        while step // self.steps_per_bucket >= MAX_BUCKETS:
            self._coarsen()
        key = self._path(module, root), type(module).__name__
        entry = self.modules.get(key)
        if entry is None or limits(value.dtype)[1] < entry.limit:
            peaks = entry.peaks if entry else {}
            entry = self.modules[key] = ModuleRange(
                *key, name_of(value.dtype), limits(value.dtype)[1], peaks
            )
        bucket = step // self.steps_per_bucket
        entry.peaks[bucket] = max(peak, entry.peaks.get(bucket, 0.0))

    def _path(self, module: Module, root: Module) -> str:
        if root not in self._paths:
            self._paths[root] = paths_in(root)
        return self._paths[root].get(id(module), "")

    def _coarsen(self) -> None:
        self.steps_per_bucket *= 2
        for entry in self.modules.values():
            old, entry.peaks = entry.peaks, {}
            for bucket, peak in old.items():
                entry.peaks[bucket // 2] = max(peak, entry.peaks.get(bucket // 2, 0.0))


def _largest(value: Value) -> float:
    lowest, highest = extremes(value.data)
    if not highest < math.inf:
        return math.inf
    level = mask_level(value.dtype, value.dtype)
    if lowest <= level:  # a mask is as low as can be on purpose
        lowest, highest = extremes(value.data[value.data > level])
    return float(max(-lowest, highest))
