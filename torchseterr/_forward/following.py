"""Follows a held fault through a call, which uses it, passes it on or discards it."""

import math

from torch.nn import Parameter

from .._core import marks
from .._core.call import Call, Verdict
from .._core.holds import awaiting_use
from .._core.origins import Origin, Until
from .._core.parts import some
from .._core.value import Value
from .._ops import rows
from .._ops.arguments import Args, Kwargs, operands_of, written_by
from .._ops.limits import INTEGERS
from .._ops.table import Kind, Op
from .._policy.settings import Policy
from .._site.site import Site
from .floats import reach


def used_by(op: Op, args: Args, kwargs: Kwargs, policy: Policy, site: Site) -> list[Origin]:
    """The held faults that a call, about to be made, would use. It passes all others on."""
    operands = operands_of(args, kwargs)
    origins = awaiting_use(operands)
    if not origins or not policy.holds_faults_at(site) or op.key in rows.ASSERTING:
        return origins
    if op.key in rows.COMPARISONS and not any(
        x in (math.inf, -math.inf) for x in args if isinstance(x, float)
    ):
        return [origin for origin in origins if _lost_a_value(origin)]
    if any(isinstance(each, Parameter) for each in written_by(op, args, kwargs)):
        return awaiting_use(operands[1:])
    if op.kind is Kind.ARITHMETIC and op.writes:  # as clipping scales gradients by their norm
        return [origin for origin in awaiting_use(operands[1:]) if _lost_a_value(origin)]
    if op.kind is Kind.PICK:  # it would decide an index
        return [] if op.key in rows.PICKING_VALUES else origins
    if (op.kind is Kind.MOVE and not op.joins) or op.key in rows.INDEXED:  # garbage as an index
        return awaiting_use(each for each in operands[1:] if each.dtype in INTEGERS)
    return origins if op.kind in (Kind.READ, Kind.BACKWARD, Kind.SPARSE) else []


def follow_held(call: Call, result: Value, verdict: Verdict) -> None:
    """Carries held faults into the finite elements of a result. `judge_floats` does the rest.

    An exact infinity or a NaN that turns finite has found its limit, or has been replaced. But an
    overflow has lost a real value, and garbage stays garbage.
    """
    for value in call.operands:
        for origin, mask in value.marks.items():
            if not origin.held or origin.until is Until.HARM:
                continue
            kept = mask if _lost_a_value(origin) else mask & ~value.bad
            if not some(kept):
                continue
            if not call.aligned:
                kept = reach(call, result, {value: kept})
            elif call.op.takes_bounds and not _lost_a_value(origin):
                kept = kept & (result.data == value.data.to(result.raw.device)).to(kept.device)
            marks.add(verdict.marks_on(result), origin, kept.to(result.raw.device))


def forgive_discarded(before: list[Origin], results: list[Value], views: list[Value]) -> None:
    """`before` are the held faults that the operands had. The results have got their marks.

    Any one of several views keeps the whole storage alive, so a view without the fault is enough.
    """
    kept = (
        [{origin.fault for origin in marks.held_on(value.home)} for value in (*results, *views)]
        if before
        else []
    )
    for fault in filter(None, (origin.fault for origin in before if kept)):
        has_it = [fault in faults for faults in kept]
        fault.forgiven |= not (any(has_it) if results else all(has_it))


def _lost_a_value(origin: Origin) -> bool:
    return origin.fault is not None and origin.fault.event.category == "over"
