"""Keeps what a verdict needs of the operands that an in-place call is about to destroy."""

from typing import Any

import torch
from torch import Tensor

from .._cached import cached
from .._core import marks
from .._core.contents import contents, is_ordinary, storage_of
from .._core.parts import is_large, some
from .._core.screens import magnitudes
from .._core.value import Value
from .._ops import poles, rows
from .._ops.arguments import Args, Kwargs, operands_of, region_of, written_by
from .._ops.limits import FLOATS, limits
from .._ops.table import Kind, Op, Position
from .._torch_private import unobserved

SMALL = 8192  # up to here, a copy costs about as much as a reduction

#: An operand's old values; or, if they were finite and modest, just a bound on their magnitude.
Saved = Tensor | float


class Overwritten:
    """The tensors that a call writes to, which for most calls are none."""

    def __init__(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.tensors = written_by(op, args, kwargs)
        #: By the id of the operand.
        self.saved: dict[int, Saved] = {}

    @cached
    def region(self) -> Any:
        """The index of the few elements that the call touches in a large table, or `None`."""
        table = self.args[0] if self.args else None
        if not isinstance(table, Tensor) or not is_ordinary(table) or table.numel() <= SMALL:
            return None
        if (region := region_of(self.op, self.args, self.kwargs)) is None:
            return None
        nothing = table.new_zeros((), dtype=torch.bool).expand(table.shape)
        return None if is_large(table) and is_large(nothing[region]) else region

    def touched(self, tensor: Tensor) -> Tensor:
        """The elements of an operand or a result that the call has to do with."""
        is_table = self.args and tensor is self.args[0] and self.region is not None
        return tensor.detach()[self.region] if is_table else tensor

    def value_of(
        self, tensor: Tensor, name: str = "", position: Position = 0, *, old: bool = False
    ) -> Value | None:
        """What the call touches of a tensor: as it is now, or with `old` as it was before."""
        value = Value.exactly(tensor, name, position)
        if value and self.args and tensor is self.args[0] and self.region is not None:
            value = value.within(self.region)
        if value and old and isinstance(saved := self.saved.get(id(tensor)), Tensor):
            value.raw = saved
            if value.region is not None:  # a report must not show the table after the write
                value.whole = Value(name, saved)
        elif value and old and isinstance(saved, float):
            value.raw, value.stand_in = value.raw.new_full((), saved).expand_as(value.raw), True
        return value

    def save(self, *, whole: bool) -> None:
        """`whole`: the verdict may need every old value, and not only their range."""
        op = self.op
        if op.draws_in_place:
            return
        if (
            op.key in rows.HARMLESS_IN_PLACE
            and self.tensors[0].dtype in FLOATS
            and "out" not in self.kwargs
        ):
            return
        storages = set(map(storage_of, self._judged_targets))
        doomed = [t for t in operands_of(self.args, self.kwargs) if storage_of(t) in storages]
        ranged = (
            [] if whole or self.region is not None else list(filter(self._range_will_do, doomed))
        )
        for tensor, size in zip(ranged, magnitudes(ranged), strict=True):
            if size < min(0.99 * limits(tensor.dtype)[1], 1e9):  # which is below any mask value
                self.saved[id(tensor)] = float(size)
        for tensor in doomed:
            if id(tensor) not in self.saved:
                with unobserved():
                    if (values := contents(self.touched(tensor))) is not None:
                        self.saved[id(tensor)] = values.clone()

    def _range_will_do(self, tensor: Tensor) -> bool:
        if tensor.dtype not in FLOATS or tensor.numel() <= SMALL or not is_ordinary(tensor):
            return False
        # For a large tensor a copy is too high a price for a fuller report, unless it alone can
        # tell `divide` from `over`.
        spares_memory = (
            is_large(tensor) and self.op.elementwise and not poles.needs_operand(self.op.key)
        )
        return self.op.key in rows.JUDGED_BY_RANGE or spares_memory

    @cached
    def _judged_targets(self) -> list[Tensor]:
        """A foreign op that is given far less than it writes to, such as a cache, fills part of it.

        Nobody knows which part, and the rest may never have been written. So it is not looked at.
        """
        if self.op.repeatable:
            return self.tensors
        others = [
            t for t in operands_of(self.args, self.kwargs) if not any(t is w for w in self.tensors)
        ]
        given = sum(each.numel() for each in others)
        return [each for each in self.tensors if not others or each.numel() <= 2 * given]

    def judged_among(self, results: list[Tensor]) -> list[Tensor]:
        """Leaves out what a foreign op has written to, unless that has new bad elements."""
        if self.op.repeatable or not self.tensors or self.op.kind is not Kind.ARITHMETIC:
            return results
        left_out = set(map(id, self.tensors)) - set(
            map(id, filter(self._has_worsened, self._judged_targets))
        )
        return [result for result in results if id(result) not in left_out]

    def _has_worsened(self, tensor: Tensor) -> bool:
        with unobserved():
            old, new = self.value_of(tensor, old=True), self.value_of(tensor)
            if not old or not new or new.finite or old.finite or id(tensor) not in self.saved:
                return True
            pairs = zip(old.slabs(), new.slabs(), strict=True)
            if not any(some(after.bad & ~before.bad) for before, after in pairs):
                return False
            if not marks.origins_in(old.home):  # what it held may have been unwritten memory
                self.saved[id(tensor)] = 1.0
            return True
