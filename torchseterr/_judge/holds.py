"""Faults born in a library wait until something uses them, or until nothing can."""

import gc
from collections.abc import Iterable
from weakref import WeakSet

import torch
from torch import Tensor

from .._ops import rows
from .._ops.limits import INTEGERS, is_inexact
from .._ops.table import Kind, Op
from .._site.site import Site
from . import marks
from .call import Call, Verdict
from .fault import Fault, Origin, Until, running_code
from .masks import some
from .value import Value

#: Marks keep these alive, so a fault whose tensors have all died drops out.
HELD: WeakSet[Origin] = WeakSet()

_FOLLOWED = (Kind.VIEW, Kind.MOVE, Kind.FILL, Kind.CAST, Kind.TEST, Kind.FRESH, Kind.UNINITIALISED)


def awaiting_use(values: Iterable[Value | None]) -> list[Origin]:
    found = (origin for value in values if value for origin in value.marks)
    return [origin for origin in dict.fromkeys(found) if origin.held and origin.until is Until.USE]


def used_by(op: Op, operands: list[Value], site: Site) -> list[Origin]:
    """The held faults that a call, about to be made, would use."""
    origins = awaiting_use(operands)
    if not origins or not site.in_library:
        return origins
    if op.key in rows.NAN_AWARE and not op.elementwise:
        return [origin for origin in origins if _lost_a_value(origin)]
    if op.kind is Kind.MOVE and op.key not in ("cat", "stack"):  # garbage used as an index
        return awaiting_use(value for value in operands[1:] if value.dtype in INTEGERS)
    return [] if op.elementwise or op.kind in _FOLLOWED else origins


def follow(call: Call, result: Value, verdict: Verdict) -> None:
    """Carries held faults into the finite elements of an elementwise result."""
    if not call.op.elementwise:
        return
    for value in call.operands:
        for origin, mask in value.marks.items():
            if not origin.held or origin.until is Until.HARM:
                continue
            kept = mask if call.aligned else ~result.nowhere
            if not _lost_a_value(origin):
                # An exact infinity that turns finite has found its limit. Garbage stays garbage.
                garbage = ~value.bad if call.aligned else torch.tensor(not is_inexact(value.dtype))
                kept = kept & garbage.to(kept.device)
                if call.op.key in rows.BOUNDED:
                    kept = kept & (call.aligned and result.data == value.data.to(kept.device))
            marks.add(verdict.marks_on(result), origin, kept.to(result.raw.device))


def forgive_discarded(call: Call, verdict: Verdict) -> None:
    passed_on = [*verdict.inherited.values(), *(view.marks for view in call.views)]
    surviving = {origin.fault for each in passed_on for origin, mask in each.items() if some(mask)}
    for origin in awaiting_use(call.operands) if passed_on else ():
        if origin.fault and origin.fault not in surviving:
            origin.fault.forgiven = True


def release(origins: Iterable[Origin]) -> list[Fault]:
    """The faults to report now, oldest first. Each fault is released once."""
    faults = {origin.fault for origin in origins if origin.fault and origin.held}
    for fault in faults:
        fault.reported = True
    return sorted(faults, key=lambda fault: fault.serial)


def left_over(since: int) -> list[Fault]:
    """At the end of a scope: its faults that are still in a live tensor."""

    def candidates() -> list[Origin]:
        return [
            origin
            for origin in list(HELD)
            if (fault := origin.fault) and origin.held and origin.until is Until.USE
            if not fault.forgiven and fault.serial > since and fault.task == running_code()
            if marks.is_in_use(origin)
        ]

    if not candidates():
        return []
    gc.collect()  # a tensor that only a cycle keeps has died unused
    return release(candidates())


def held_in(tensors: Iterable[Tensor]) -> list[Fault]:
    return release(awaiting_use(Value.of(tensor, "") for tensor in tensors))


def _lost_a_value(origin: Origin) -> bool:
    return origin.fault is not None and origin.fault.event.category == "over"
