"""A call under `deferred=True`: it is screened on the device, and judged at the next drain."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._actions import report
from .._judge import holds
from .._judge.backlog import backlog, value_of
from .._judge.call import Call
from .._judge.casts import is_uninitialised
from .._judge.fault import Fault
from .._judge.integers import is_wrapped, unwrapped
from .._judge.marks import refresh
from .._judge.notes import Note
from .._judge.prepare import prepare, with_source_tensor, with_values
from .._judge.verdict import judge
from .._ops import poles, rows
from .._ops.arguments import (
    Args,
    Kwargs,
    given,
    map_leaves,
    operands_of,
    parts_of,
    results_of,
    tensors_in,
    written_by,
)
from .._ops.limits import INTEGERS, narrows
from .._ops.table import Kind, Op, Place
from .._policy.settings import Policy
from .._screen.calls import is_suspect
from .._screen.contents import contents, is_ordinary, is_plain
from .._screen.deferred import Slot
from .._screen.saving import save_operands
from .._site.site import here
from .._torch_private import storage_key, unobserved, view_base
from .passes import Pass

_UNWATCHED = (Kind.VIEW, Kind.TEST, Kind.UNINITIALISED)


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
        self.parts: list[tuple[Args, Kwargs, dict[str, Slot]]] = []
        if op.kind in _UNWATCHED:
            return
        with unobserved():
            integers = op.kind is Kind.ARITHMETIC and any(t.dtype in INTEGERS for t in written)
            self.saved = save_operands(op, args, kwargs, written, whole=True) if integers else {}
            self._screen_operands()
        if op.kind in (Kind.READ, Kind.BACKWARD):  # both drain, and this use must come first
            self._enqueue(self.parts.pop(), [], None)

    def finish(self, returned: Any, results: list[Tensor], note: Note | None) -> list[Fault]:
        if self.op.kind is Kind.VIEW and results and view_base(results[0]) is not None:
            return []
        with unobserved():
            if self.written:
                refresh(self.written)
            if self.op.kind is Kind.VIEW and results:  # `reshape` and its like may have copied
                if _key(results[0]) not in map(_key, operands_of(self.args, self.kwargs)):
                    self._screen_operands()
            for part, (args, kwargs, outputs) in zip(
                self.parts, parts_of(self.op, self.args, self.kwargs, returned), strict=False
            ):
                written = written_by(self.op, args, kwargs)
                storages = {_key(tensor) for tensor in operands_of(args, kwargs)}
                tensors = [
                    tensor
                    for tensor in results_of(outputs, written)
                    if any(tensor is each for each in written) or _key(tensor) not in storages
                ]
                if wrapped := self._wraparound(args, kwargs, tensors, written):
                    part[2]["over"] = wrapped
                self._enqueue(part, [self.backlog.screen(t, written=True) for t in tensors], note)
        return self.backlog.drain() if self.backlog.is_full else []

    def _screen_operands(self) -> None:
        for args, kwargs, _ in parts_of(self.op, self.args, self.kwargs, None):
            flags = self._pole(args, kwargs) if poles.has_poles(self.op.key) else {}
            args, kwargs = with_source_tensor(self.op, args, kwargs)
            keywords = {k: map_leaves(self._operand, v) for k, v in kwargs.items() if k != "out"}
            self.parts.append(([map_leaves(self._operand, arg) for arg in args], keywords, flags))

    def _operand(self, leaf: Any) -> Any:
        """A tensor's slot, or `None` if its values cannot matter."""
        if not isinstance(leaf, Tensor):
            return leaf
        key, is_cast = self.op.key, self.op.kind is Kind.CAST
        if (key in rows.DRAWS or key in ("copy", "fill")) and any(leaf is t for t in self.written):
            return None
        if is_cast and is_uninitialised(contents(leaf)):
            return None
        return self.backlog.screen(
            leaf, ranged=(is_cast or self.op.joins) and leaf.dtype in INTEGERS
        )

    def _pole(self, args: Args, kwargs: Kwargs) -> dict[str, Slot]:
        inputs = given(args, kwargs)
        inputs = [contents(x) if isinstance(x, Tensor) else x for x in inputs]
        if any(x is None for x in inputs[: 1 if self.op.key != "div" else 2]):
            return {}
        inputs = inputs[::-1] if self.op.is_reflected else inputs
        return {"divide": self.backlog.buffer.flag(poles.at_pole(self.op.key, inputs))}

    def _wraparound(
        self, args: Args, kwargs: Kwargs, results: list[Tensor], written: list[Tensor]
    ) -> Slot | None:
        op = self.op
        if op.kind is not Kind.ARITHMETIC or not results or results[0].dtype not in INTEGERS:
            return None
        operands = operands_of(args, kwargs)
        if not op.can_wrap([tensor.dtype for tensor in operands], kwargs):
            return None
        if not operands and not is_suspect(op, args, kwargs, results, {}):  # numbers alone tell
            return None
        call = prepare(op, args, kwargs, results, written, self.saved, self.policy, here())
        exact = unwrapped(call, call.results[0]) if call.results else None
        return (
            None if exact is None else self.backlog.buffer.flag(is_wrapped(call.results[0], exact))
        )

    def _enqueue(
        self,
        part: tuple[Args, Kwargs, dict[str, Slot]],
        results: list[Slot | None],
        note: Note | None,
    ) -> None:
        args, kwargs, flags = part
        operands = [leaf for leaf in given(args, kwargs) if type(leaf) is Slot]
        casts = self.op.kind is Kind.CAST and any(
            source and target and narrows(source.dtype, target.dtype) and _unfit_is_finite(target)
            for source in operands
            for target in results
        )
        verdict = _verdict(self.op, part, results, note, self.policy, self.backward, self.recorded)
        self.backlog.add([*operands, *results, flags.get("over")], verdict, always=casts)


def _unfit_is_finite(target: Slot) -> bool:
    return target.dtype in INTEGERS or target.dtype.itemsize == 1


def _verdict(
    op: Op,
    part: tuple[Args, Kwargs, dict[str, Slot]],
    results: list[Slot | None],
    note: Note | None,
    policy: Policy,
    backward: Pass | None,
    recorded: bool,
) -> Callable[[], list[Fault]]:
    """Holds no tensor, so waiting keeps none alive."""
    args, kwargs, flags = part
    site = note.site if note else here()
    modules = site.chain and site.chain[-1]()  # the outermost, which keeps the others alive

    def verdict(_kept_alive: object = modules) -> list[Fault]:
        def call() -> Call:
            outputs = (value_of(slot, "result", place) for place, slot in enumerate(results))
            return Call(
                op,
                *with_values(op, args, kwargs, _stand_in),
                [value for value in outputs if value],
                policy,
                site,
                in_backward=backward is not None,
                follows_gradient=backward is not None and backward.flow.is_tainted,
                recorded=recorded,
                flags={name: bool(slot.bounds[1]) for name, slot in flags.items()},
            )

        due = holds.release(holds.used_by(op, call().operands, site))
        if any(fault.action == "raise" for fault in due) or not results:
            return due
        outcome = judge(call(), {})
        if note:
            note.taints = outcome.taints
        if backward:
            backward.flow.born += outcome.held
        return due + outcome.due

    return verdict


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
