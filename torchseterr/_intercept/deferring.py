"""A call under `deferred=True`: it is screened on the device, and judged at the next drain."""

from typing import Any

import torch
from torch import Tensor

from .._actions import report
from .._judge import holds
from .._judge.backlog import backlog, value_of
from .._judge.call import Call
from .._judge.casts import is_uninitialised
from .._judge.fault import Fault
from .._judge.marks import refresh
from .._judge.notes import Note
from .._judge.prepare import with_source_tensor, with_values
from .._judge.verdict import judge
from .._ops import poles, rows
from .._ops.arguments import (
    Args,
    Kwargs,
    map_arguments,
    operands_of,
    parts_of,
    results_of,
    tensors_in,
    written_by,
)
from .._ops.limits import INTEGERS, narrows
from .._ops.table import Kind, Op, Place
from .._policy.settings import Policy
from .._screen.contents import contents, is_ordinary, is_plain
from .._screen.deferred import Flag, Slot
from .._screen.saving import Saved, save_operands
from .._site.site import here
from .._torch_private import storage_key, unobserved, view_base
from . import flags
from .passes import Pass

_UNWATCHED = (Kind.VIEW, Kind.TEST, Kind.UNINITIALISED)
_DRAINING = (Kind.READ, Kind.BACKWARD)


class Waiting:
    """Made before the call, which may overwrite its operands, and finished after it."""

    def __init__(
        self,
        op: Op,
        args: Args,
        kwargs: Kwargs,
        written: list[Tensor],
        policy: Policy,
        backward: Pass | None,
    ) -> None:
        self.op, self.args, self.kwargs, self.written = op, args, kwargs, written
        self.policy, self.backward = policy, backward
        self.backlog = backlog()
        self.recorded = torch.is_grad_enabled()
        self.parts: list[_Part] | None = None
        if op.kind in _DRAINING:  # and this use must come first
            with unobserved():
                _Part(self, args, kwargs, written).enqueue(None)
            self.parts = []
        elif (written or not op.repeatable or kwargs.get("max_norm")) and op.kind not in _UNWATCHED:
            with unobserved():
                self.parts = self._screen_operands()

    def finish(self, returned: Any, results: list[Tensor], note: Note | None) -> list[Fault]:
        op = self.op
        if op.kind is Kind.VIEW and results and view_base(results[0]) is not None:
            return []
        with unobserved():
            if self.written:
                refresh(self.written)
            if self.parts is None:
                watched = op.kind not in _UNWATCHED or self._has_copied(results)
                self.parts = self._screen_operands() if watched else []
            shares = parts_of(op, self.args, self.kwargs, returned) if self.parts else ()
            for part, (args, kwargs, share) in zip(self.parts, shares, strict=False):
                part.finish(args, kwargs, share, note)
        return self.backlog.drain() if self.backlog.is_full else []

    def _screen_operands(self) -> "list[_Part]":
        shares = parts_of(self.op, self.args, self.kwargs, None)
        return [_Part(self, a, k, written_by(self.op, a, k)) for a, k, _ in shares]

    def _has_copied(self, results: list[Tensor]) -> bool:
        """As `reshape` and its like may."""
        if self.op.kind is not Kind.VIEW or not results:
            return False
        return _key(results[0]) not in map(_key, operands_of(self.args, self.kwargs))


class _Part:
    """What gets one verdict. Once it waits it holds no tensor, and so keeps none alive."""

    def __init__(self, call: Waiting, args: Args, kwargs: Kwargs, written: list[Tensor]) -> None:
        op = self.op = call.op
        self.policy, self.backward, self.recorded = call.policy, call.backward, call.recorded
        self.backlog, self.written = call.backlog, written
        self.operands: list[Slot] = []
        self.results: list[Slot] = []
        self.flags: dict[str, Flag] = {}
        self.by_range = flags.wraps_by_range(op, args, kwargs)
        self.saved: dict[int, Saved] = {}
        if written and op.kind is Kind.ARITHMETIC and not self.by_range:
            if any(tensor.dtype in INTEGERS for tensor in written):
                self.saved = save_operands(op, args, kwargs, written, whole=True)
        if poles.has_poles(op.key) and (pole := flags.pole(self.backlog.buffer, op, args, kwargs)):
            self.flags["divide"] = pole
        if op.kind is Kind.CAST:
            args, kwargs = with_source_tensor(op, args, kwargs)
        given = {key: value for key, value in kwargs.items() if key != "out"}
        self.args, self.kwargs = map_arguments(self._slot_for, args, given)

    def _slot_for(self, value: Any) -> Any:
        """A tensor's slot, or `None` if its values cannot matter."""
        if not isinstance(value, Tensor):
            return value
        op, is_cast = self.op, self.op.kind is Kind.CAST
        if self.written and (op.key in rows.DRAWS or op.key in ("copy", "fill")):
            if any(value is tensor for tensor in self.written):
                return None
        if is_cast and is_uninitialised(contents(value)):
            return None
        ranged = self.by_range or ((is_cast or op.joins) and value.dtype in INTEGERS)
        if slot := self.backlog.screen(value, ranged):
            self.operands.append(slot)
        return slot

    def finish(self, args: Args, kwargs: Kwargs, returned: Any, note: Note | None) -> None:
        op, written, buffer = self.op, self.written, self.backlog.buffer
        tensors = []
        for tensor in results_of(returned, written):
            is_written = bool(written) and any(tensor is each for each in written)
            if slot := buffer.screen(tensor, True, False, () if is_written else self.operands):
                self.results.append(slot)
                tensors.append(tensor)
        wrapped = None
        if self.by_range and self.operands:
            wrapped = flags.range_wraps(op, self.operands[0], args[1])
        elif tensors and tensors[0].dtype in INTEGERS and op.kind is Kind.ARITHMETIC:
            wrapped = flags.wraparound(
                buffer, op, args, kwargs, tensors, written, self.saved, self.policy
            )
        if wrapped:
            self.flags["over"] = wrapped
        self.enqueue(note)

    def enqueue(self, note: Note | None) -> None:
        self.note, self.site = note, note.site if note else here()
        self.model = self.site.chain and self.site.chain[-1]()  # which keeps its modules alive
        alarm = (lambda: True) if self._casts_unseen() else self.flags.get("over")
        self.backlog.add(self.operands + self.results, self.verdict, alarm)
        del self.written, self.saved, self.backlog

    def _casts_unseen(self) -> bool:
        """Whether a value that did not fit could have become a finite one."""
        return self.op.kind is Kind.CAST and any(
            narrows(source.dtype, target.dtype)
            and (target.dtype in INTEGERS or target.dtype.itemsize == 1)
            for source in self.operands
            for target in self.results
        )

    def verdict(self) -> list[Fault]:
        due = holds.release(holds.used_by(self.op, self._call().operands, self.site))
        if any(fault.action == "raise" for fault in due) or not self.results:
            return due
        outcome = judge(self._call(), {})
        if self.note:
            self.note.taints = outcome.taints
        if self.backward:
            self.backward.flow.born += outcome.held
        return due + outcome.due

    def _call(self) -> Call:
        outputs = (value_of(slot, "result", place) for place, slot in enumerate(self.results))
        return Call(
            self.op,
            *with_values(self.op, self.args, self.kwargs, _stand_in),
            [value for value in outputs if value],
            self.policy,
            self.site,
            in_backward=self.backward is not None,
            follows_gradient=self.backward is not None and self.backward.flow.is_tainted,
            recorded=self.recorded,
            flags={name: flag() for name, flag in self.flags.items()},
        )


def _stand_in(leaf: Any, name: str, place: Place) -> Any:
    return value_of(leaf, name, place) if isinstance(leaf, Slot) else leaf


def drain_for_read(args: Args) -> None:
    """The host is about to wait for this device anyway."""
    waiting = backlog()
    with unobserved():
        devices = {tensor.device for tensor in tensors_in(args)}
    accelerators = {device for device in waiting.buffer.devices if device.type != "cpu"}
    if devices & (accelerators or waiting.buffer.devices):
        report(waiting.drain())


def _key(tensor: Tensor) -> int:
    """Equal for tensors that share a storage."""
    values = tensor if is_ordinary(tensor) else contents(tensor) if is_plain(tensor) else None
    return id(tensor) if values is None else storage_key(values)
