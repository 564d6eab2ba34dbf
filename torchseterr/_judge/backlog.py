"""Deferred checking: verdicts wait in order, and are then reached on stand-ins for the tensors."""

import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from .._screen.contents import contents, is_capturing
from .._screen.deferred import Buffer, Flag, Slot
from .._tasks import running_task
from .._torch_private import unobserved
from . import marks
from .fault import Fault, Origin
from .value import Value

#: Bounds the memory, at well under a kilobyte on the device for each.
CAPACITY = 8192


Verdict = Callable[[], list[Fault]]


class Backlog:
    def __init__(self) -> None:
        self.buffer = Buffer()
        self.verdicts: list[tuple[Sequence[Slot | None], Verdict, Flag | None]] = []
        #: A marked tensor has been screened.
        self.met_marks = False

    @property
    def is_full(self) -> bool:
        return len(self.buffer.slots) + len(self.verdicts) >= CAPACITY

    def screen(self, tensor: Tensor | None, ranged: bool = False) -> Slot | None:
        """For a tensor that is being read, and so brings its marks."""
        if tensor is None:
            return None
        slot = self.buffer.screen(tensor, False, ranged)
        if slot and marks.MARKED and (values := contents(tensor)) is not None:
            slot.origins = slot.origins or marks.origins_in(values)
            self.met_marks |= bool(slot.origins)
        return slot

    def add(
        self, slots: Sequence[Slot | None], verdict: Verdict, alarm: Flag | None = None
    ) -> None:
        """`verdict` runs at the next drain, if a slot turns out to be bad or `alarm` is raised."""
        self.verdicts.append((slots, verdict, alarm))

    def drain(self) -> list[Fault]:
        if any(map(is_capturing, self.buffer.devices)):
            return []
        buffer, verdicts, met_marks = self.buffer, self.verdicts, self.met_marks
        self.buffer, self.verdicts, self.met_marks = Buffer(), [], False
        due: list[Fault] = []
        with unobserved():
            calm = buffer.read() and not met_marks
            for slots, verdict, alarm in verdicts:
                if (alarm and alarm()) or (not calm and any(map(_is_of_interest, slots))):
                    due += verdict()
                    if any(fault.action == "raise" for fault in due):
                        return due  # the program would have stopped here
                    calm = False
            if not calm:
                _mark_the_real_tensors(buffer)
        return due


def _is_of_interest(slot: Slot | None) -> bool:
    if slot is None or slot.dtype is torch.bool:
        return False
    if not (slot.value or slot.origins or slot.parent):
        return not slot.is_finite
    return not slot.is_finite or any(origin.held for origin in _origins(slot))


def value_of(slot: Slot | None, name: str, place: int | str = 0) -> Value | None:
    """A stand-in. Those of one slot share a storage, and so their marks."""
    if slot is None:
        return None
    if slot.value is None:
        numbers, old = slot.stand_in(), slot.same
        slot.value = Value(
            name, numbers, numbers, tuple(slot.shape), str(slot.device), stand_in=True
        )
        found = dict.fromkeys([*slot.origins, *_left_before(slot)], slot.value.bad)
        slot.value.mark(found | (marks.read(old.value.home) if old and old.value else {}))
    return replace(slot.value, name=name, place=place)


def _origins(slot: Slot) -> list[Origin]:
    return [*_own_origins(slot), *_left_before(slot)]


def _own_origins(slot: Slot) -> Sequence[Origin]:
    return marks.origins_in(slot.value.home) if slot.value else slot.origins


def _left_before(slot: Slot) -> list[Origin]:
    """In a loop, as a buffer can be written thousands of times. Each slot is worked out once."""
    pending, current = [], slot
    while current.left is None and current.parent:
        pending.append(current)
        current = current.parent
    for each in reversed(pending):
        assert each.parent
        each.left = list(dict.fromkeys([*_own_origins(each.parent), *(each.parent.left or ())]))
    return slot.left or []


def _mark_the_real_tensors(buffer: Buffer) -> None:
    """So that what was found in this stretch is still known in the next."""
    for storage, slots in buffer.latest():
        origins = [origin for slot in slots for origin in _origins(slot)]
        if origins and storage.nbytes():
            whole = torch.empty(0, dtype=slots[0].dtype, device=storage.device).set_(storage)
            if value := Value.of(whole, ""):
                marks.write(whole, dict.fromkeys(origins, value.bad))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.by_task: dict[Any, Backlog] = {}
        #: Found in the backlogs of tasks that have ended.
        self.orphans: list[Fault] = []


_thread = _Thread()
#: On one of autograd's threads, the backlog of the caller.
BORROWED: ContextVar[Backlog | None] = ContextVar("torchseterr backlog", default=None)


def backlog() -> Backlog:
    """That of the running thread or task."""
    task = running_task()
    found = BORROWED.get() or _thread.by_task.get(task)
    if found is None:
        _adopt_orphans()
        found = _thread.by_task[task] = Backlog()
    return found


def drain() -> list[Fault]:
    found = BORROWED.get() or (_thread.by_task and _thread.by_task.get(running_task()))
    return found.drain() if found and found.verdicts else []


def drain_with_orphans() -> list[Fault]:
    _adopt_orphans()
    orphans, _thread.orphans = _thread.orphans, []
    return orphans + drain()


def _adopt_orphans() -> None:
    for task in [task for task in _thread.by_task if task is not None and task.done()]:
        _thread.orphans += _thread.by_task.pop(task).drain()


def _after_fork() -> None:
    global _forked
    _forked = True
    _thread.by_task.clear()


_forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def can_defer() -> bool:
    """Forked children and DataLoader workers end with no chance to drain."""
    return not _forked and get_worker_info() is None
