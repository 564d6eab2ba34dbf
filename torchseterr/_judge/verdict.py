"""The verdict on one call: runs the rules, marks the results, and says what to report now."""

import os
from typing import Any, NamedTuple

import torch

from .._ops.arguments import map_arguments
from .._ops.limits import INTEGERS, is_inexact
from .._ops.table import Kind
from . import holds, marks
from .birth import located, originate, phase_at
from .call import Call, Finding, Verdict
from .casts import judge_cast
from .fault import IGNORED, KNOWN, SENTINEL, Fault, Origin, Reproduction, Until
from .floats import judge_floats
from .integers import judge_integers
from .masks import some
from .notes import Taint
from .precision import judge_precision
from .underflow import judge_underflow
from .value import Value
from .why.calls import explain_call

_ORDER = ("divide", "over", "under", "inf", "invalid", "nan", "precision")
_MAX_REMEMBERED = 1024

#: The strictness of forward faults, by line, op and category: checkpointing repeats them.
_seen_in_forward: dict[tuple[object, ...], int] = {}


class Outcome(NamedTuple):
    due: list[Fault]
    held: list[Origin]
    taints: list[Taint]


def judge(call: Call, born: dict[str, Origin]) -> Outcome:
    """`born` collects the new faults by category: a call's several results share one event."""
    verdict = _run_rules(call)
    holds.forgive_discarded(call, verdict)
    for finding in sorted(verdict.findings, key=lambda each: _ORDER.index(each.category)):
        if finding.category not in born:
            born[finding.category] = _originate(call, finding)
        if finding.category not in ("under", "precision"):
            marks.add(verdict.marks_on(finding.result), born[finding.category], finding.mask)

    present = [o for m in verdict.inherited.values() for o, mask in m.items() if some(mask)]
    held = [origin for origin in dict.fromkeys([*born.values(), *present]) if origin.held]
    holds.HELD.update(held)
    due = holds.release(origin for origin in held if _is_due(call, origin))
    raising = any(fault.action == "raise" for fault in due)
    taints = _taints(call, verdict)
    for result in call.results:
        result.mark({} if raising else _lasting(result, verdict.marks_on(result)))
    return Outcome(due, [origin for origin in held if origin.held], taints)


def _run_rules(call: Call) -> Verdict:
    verdict, kind, actions = Verdict(), call.op.kind, call.policy.actions
    for result in call.results:
        if kind is Kind.ARITHMETIC:
            holds.follow(call, result, verdict)
            if is_inexact(result.dtype):
                judge_floats(call, result, verdict)
            elif result.dtype in INTEGERS and _is_integer_arithmetic(call):
                judge_integers(call, result, verdict)
            if actions["precision"] != "ignore":
                judge_precision(call, result, verdict)
        elif kind in (Kind.CAST, Kind.VIEW, Kind.MOVE, Kind.FILL, Kind.PICK, Kind.SPARSE):
            judge_cast(call, result, verdict)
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
    if call.follows_gradient and category in ("nan", "inf"):
        return KNOWN[IGNORED]

    if call.in_backward and finding.symptom is None:
        until = Until.DELIVERY
    elif category == "divide" and "log" in call.op.key and not some(mask & ~result.neginf):
        until = Until.HARM
    else:
        until = Until.USE
    origin = originate(
        category, call.op.key, call.site, call.policy, until, lambda: _details(call, finding)
    )
    if not call.in_backward:
        if len(_seen_in_forward) >= _MAX_REMEMBERED:
            _seen_in_forward.clear()
        _seen_in_forward[line] = origin.level
    if origin.held and not call.site.in_library and until is Until.HARM:
        origin.until = Until.USE
    return origin


def _is_recomputation(call: Call) -> bool:
    files = (os.path.basename(frame.filename) for frame in call.site.frames)
    return call.in_backward and call.recorded and any("checkpoint" in name for name in files)


def _is_due(call: Call, origin: Origin) -> bool:
    if origin.until is not Until.USE or origin.fault is None:
        return False
    if origin.fault.event.category in ("under", "precision"):
        return True
    if call.is_tangent and call.policy.nansafe:  # a later factor of zero may yet cure it
        return False
    if not call.site.in_library or (call.updates_parameter and phase_at(call.site) == "optimizer"):
        return True
    # An earlier fault that this call has turned harmful, and used in the same breath.
    inherited = any(v.marks and any(o.sequel is origin for o in v.marks) for v in call.operands)
    return inherited and not call.op.elementwise and call.op.kind is Kind.ARITHMETIC


def _lasting(result: Value, found: marks.Marks) -> marks.Marks:
    lasting: marks.Marks = {}
    for origin, mask in found.items():
        if now := origin.now():
            marks.add(lasting, now, mask if now.held else mask & result.bad)
    return lasting


def _taints(call: Call, verdict: Verdict) -> list[Taint]:
    marked = [(value, value.marks) for value in call.operands] + list(verdict.inherited.items())
    return [
        Taint(origin, some(mask & value.nan), mask if call.aligned else None)
        for value, found in marked
        for origin, mask in found.items()
        if origin is not SENTINEL and some(mask & value.bad)
    ]


def _details(call: Call, finding: Finding) -> dict[str, Any]:
    fields = located(finding.result, finding.mask)
    return {
        **fields,
        "op": call.op.name,
        "phase": "backward" if call.in_backward else phase_at(call.site),
        "symptom": finding.symptom or fields["symptom"],
        "operands": tuple(value.summary() for value in call.operands[:6]),
        "reproduction": _reproduction(call) if call.policy.keep_calls else None,
        **explain_call(call, finding, fields["index"]),
    }


def _reproduction(call: Call) -> Reproduction:
    def copy(leaf: Any) -> Any:
        return leaf.raw.clone() if isinstance(leaf, Value) else leaf

    args, kwargs = map_arguments(copy, call.args, call.kwargs)
    return Reproduction(call.op.name, args, kwargs, autocast_state())


def autocast_state() -> dict[str, torch.dtype]:
    devices = ("cpu", "cuda", "xpu", "mps")
    return {d: torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)}
