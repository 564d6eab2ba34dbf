"""The verdict on one call: runs the rules, marks the results, and says what to report now."""

import os
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .._categories import OPT_IN
from .._core import holds, marks
from .._core.births import Details, described, located, originate
from .._core.call import Call, Finding, Verdict
from .._core.graph import Cause
from .._core.holds import awaiting_use
from .._core.origins import KNOWN, SENTINEL, Fault, Origin, Reproduction, Until
from .._core.parts import is_large, some
from .._core.streams import autocast_state
from .._core.value import Value, symptom
from .._event import Phase
from .._explain.forward import explain_call
from .._ops import rows
from .._ops.arguments import map_arguments, map_leaves
from .._ops.limits import INTEGERS, is_inexact
from .._ops.table import Kind, Position
from .._site.site import running_optimizer
from .copies import judge_cast
from .floats import judge_floats
from .following import follow_held, forgive_discarded
from .hidden import judge_hidden
from .integers import judge_integers
from .precision import judge_precision
from .splitting import split
from .underflow import judge_underflow

_ORDER = ("divide", "over", "under", "inf", "invalid", "nan", "precision")
_MAX_REMEMBERED = 1024

#: The strictness of forward faults, by line, op and category: checkpointing repeats them.
_seen_in_forward: dict[tuple[object, ...], int] = {}


class Outcome(NamedTuple):
    due: list[Fault]
    held: list[Origin]
    causes: list[Cause]


def judge(call: Call, born: dict[str, Origin]) -> Outcome:
    """`born` collects the new faults by category: a call's several results share one event."""
    held_before = awaiting_use(value.home for value in call.operands) if holds.HELD else []
    outcome = Outcome([], [], [])
    #: The result that each new fault's event counts the elements of.
    counted: dict[str, Position] = {}
    for part in split(call):
        verdict = _run_rules(part)
        for finding in sorted(verdict.findings, key=lambda each: _ORDER.index(each.category)):
            category = finding.category
            if category not in born:
                born[category], counted[category] = (
                    _originate(part, finding),
                    finding.result.position,
                )
            elif part.whole and counted.get(category) == finding.result.position:
                _count_in(born[category], finding)
            if category not in OPT_IN:
                marks.add(verdict.marks_on(finding.result), born[category], finding.mask)
        _conclude(part, verdict, born, outcome)
    forgive_discarded(held_before, call.results, call.views)
    if len(outcome.due) > 1:  # slabs may have found the new faults in any order
        new = [origin.fault for origin in born.values()]
        outcome.due.sort(key=lambda f: _ORDER.index(f.event.category) if f in new else -1)
    return Outcome(outcome.due, [o for o in dict.fromkeys(outcome.held) if o.held], outcome.causes)


def _conclude(call: Call, verdict: Verdict, born: dict[str, Origin], outcome: Outcome) -> None:
    """Releases the faults that are due, and marks the results."""
    present = [o for m in verdict.inherited.values() for o, mask in m.items() if some(mask)]
    held = [
        holds.hold(origin) for origin in dict.fromkeys([*born.values(), *present]) if origin.held
    ]
    outcome.held.extend(held)
    outcome.due.extend(holds.release(origin for origin in held if _is_due(call, origin)))
    outcome.causes.extend(
        c for c in _causes(call, verdict) if not call.whole or c not in outcome.causes
    )
    raising = any(fault.action == "raise" for fault in outcome.due)
    for result in call.results:
        result.mark({} if raising else _lasting(result, verdict.marks_on(result)))


def _count_in(origin: Origin, finding: Finding) -> None:
    """Adds a further slab's elements to the event of a fault that this call has begun."""
    if origin.fault is None:
        return
    event, result = origin.fault.event, finding.result
    words = f"{event.symptom} or {finding.symptom or symptom(result.data[finding.mask])}".split(
        " or "
    )
    words = sorted(set(words), key=lambda word: (word != "NaN", word))
    count = (event.count or 0) + result.count(finding.mask)
    origin.fault.event = replace(
        event, count=count, symptom=event.symptom if finding.symptom else " or ".join(words)
    )


def _run_rules(call: Call) -> Verdict:
    verdict, kind, actions = Verdict(), call.op.kind, call.policy.actions
    for result in call.results:
        if kind in (Kind.ARITHMETIC, Kind.PICK):
            follow_held(call, result, verdict)
        if kind is Kind.ARITHMETIC:
            if is_inexact(result.dtype):
                judge_floats(call, result, verdict)
            elif result.dtype in INTEGERS and _is_integer_arithmetic(call):
                judge_integers(call, result, verdict)
        elif kind in (Kind.CAST, Kind.VIEW, Kind.MOVE, Kind.FILL, Kind.PICK, Kind.SPARSE):
            judge_cast(call, result, verdict)
        if call.hides_a_fault:
            judge_hidden(call, result, verdict)
        if kind in (Kind.ARITHMETIC, Kind.CAST) and actions["precision"] != "ignore":
            judge_precision(call, result, verdict)
        if kind in (Kind.ARITHMETIC, Kind.CAST) and actions["under"] != "ignore":
            judge_underflow(call, result, verdict)
    return verdict


def _is_integer_arithmetic(call: Call) -> bool:
    return call.op.can_wrap([value.dtype for value in call.operands], call.kwargs)


def _originate(call: Call, finding: Finding) -> Origin:
    category, result, mask = finding.category, finding.result, finding.mask
    line = (call.site.line, call.op.key, category)
    if line in _seen_in_forward and _is_recomputation(call):
        return KNOWN[_seen_in_forward[line]]
    if call.origin_of_bad_gradients and category in ("nan", "inf"):
        return call.origin_of_bad_gradients

    if call.in_backward and finding.symptom is None:
        until = Until.DELIVERY
    elif category == "divide" and call.op.is_logarithm and not some(mask & ~result.neginf):
        until = Until.HARM
    else:
        until = Until.USE
    origin = originate(
        category,
        call.op.key,
        call.site,
        call.policy,
        until,
        partial(_details, call, finding),
        partial(_reproduction, call),
        lambda: (call.whole or call).operands,
    )
    if not call.in_backward:
        if len(_seen_in_forward) >= _MAX_REMEMBERED:
            _seen_in_forward.clear()
        _seen_in_forward[line] = origin.level
    if origin.held and not call.policy.holds_faults_at(call.site) and until is Until.HARM:
        origin.until = Until.USE
    return origin


def _is_recomputation(call: Call) -> bool:
    files = (os.path.basename(frame.filename) for frame in call.site.frames)
    return call.in_backward and call.recorded and any("checkpoint" in name for name in files)


def _is_due(call: Call, origin: Origin) -> bool:
    """Whether a fault in the call's results is reported now, or is followed further."""
    if origin.until is not Until.USE or origin.fault is None:
        return False
    if (
        origin.fault.event.category in OPT_IN
        or call.op.kind is Kind.TEST
        or call.op.key in rows.RANKING
    ):
        return True
    if call.is_tangent and call.policy.nansafe:  # a later factor of zero may yet cure it
        return False
    return not call.policy.holds_faults_at(call.site) or (
        call.updates_parameter and bool(running_optimizer())
    )


def _lasting(result: Value, found: marks.Marks) -> marks.Marks:
    lasting: marks.Marks = {}
    for origin, mask in found.items():
        if now := origin.now():
            marks.add(lasting, now, mask if now.held else mask & result.bad)
    return lasting


def _causes(call: Call, verdict: Verdict) -> list[Cause]:
    marked = [(value, value.marks) for value in call.operands] + list(verdict.inherited.items())
    return [
        Cause(origin, some(mask & value.nan), mask if call.aligned and not call.whole else None)
        for value, found in marked
        for origin, mask in found.items()
        if origin is not SENTINEL and some(mask & value.bad)
    ]


def _details(call: Call, finding: Finding) -> Details:
    details = located(finding.result, finding.mask)
    phase: Phase = (
        "backward" if call.in_backward else "optimizer" if running_optimizer() else "forward"
    )
    return {
        **details,
        "op": call.op.name,
        "phase": phase,
        "symptom": finding.symptom or details["symptom"],
        **described(_shown_operands(call)),
        **explain_call(call, finding),
    }


def _shown_operands(call: Call) -> list[Value]:
    """An assignment's target is left out: it holds the result by now, and played no part."""
    assigns = call.op.kind is not Kind.ARITHMETIC and bool(call.op.writes)
    return [value for value in call.operands if not (assigns and value.position == 0)]


def _reproduction(part: Call) -> Reproduction:
    call = part.whole or part

    def kept(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        if leaf.region is None:  # a copy of a large operand could take the memory that is left
            return leaf.raw if is_large(leaf.raw) else leaf.raw.clone()
        table = leaf.home.to("cpu", copy=True)
        table[map_leaves(lambda x: x.cpu() if isinstance(x, Tensor) else x, leaf.region)] = (
            leaf.raw.cpu()
        )
        return table

    return Reproduction(
        call.op.name, *map_arguments(kept, call.args, call.kwargs), autocast_state()
    )
