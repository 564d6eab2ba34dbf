"""Follows a held fault through a call, which uses it, passes it on or discards it."""

import torch
from torch import Tensor

from .._core import marks
from .._core.call import Call, Verdict
from .._core.holds import awaiting_use
from .._core.origins import Origin, Until
from .._core.value import Value
from .._ops.limits import INTEGERS, is_inexact
from .._ops.table import Kind, Op
from .._policy.settings import Policy
from .._site.site import Site

_FOLLOWED = (Kind.VIEW, Kind.MOVE, Kind.FILL, Kind.CAST, Kind.TEST, Kind.FRESH, Kind.UNINITIALISED)


def used_by(op: Op, operands: list[Tensor], policy: Policy, site: Site) -> list[Origin]:
    """The held faults that a call, about to be made, would use."""
    origins = awaiting_use(operands)
    if not origins or not policy.holds_faults_at(site):
        return origins
    if op.skips_nan and not op.elementwise:
        return [origin for origin in origins if _lost_a_value(origin)]
    if op.kind is Kind.MOVE and not op.joins:  # garbage used as an index
        return awaiting_use(each for each in operands[1:] if each.dtype in INTEGERS)
    return [] if op.elementwise or op.kind in _FOLLOWED else origins


def follow_held(call: Call, result: Value, verdict: Verdict) -> None:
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
                if call.op.takes_bounds:
                    kept = kept & (call.aligned and result.data == value.data.to(kept.device))
            marks.add(verdict.marks_on(result), origin, kept.to(result.raw.device))


def forgive_discarded(before: list[Origin], results: list[Value]) -> None:
    """`before` are the held faults that the operands had. The results have got their marks."""
    surviving = {origin.fault for result in results for origin in marks.held_on(result.home)}
    for origin in before if results else ():
        if origin.fault and origin.fault not in surviving:
            origin.fault.forgiven = True


def _lost_a_value(origin: Origin) -> bool:
    return origin.fault is not None and origin.fault.event.category == "over"
