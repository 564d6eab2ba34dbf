"""The long way for a call: it writes in place, meets marks, or did not pass the screen."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._actions import handling, report
from .._judge import holds, marks
from .._judge.backlog import can_defer
from .._judge.casts import UNINITIALISED
from .._judge.fault import Fault
from .._judge.notes import Note
from .._judge.prepare import prepare
from .._judge.sparse import judge_sparse
from .._judge.value import Value
from .._judge.verdict import judge
from .._nansafe import gradients as safe_gradients
from .._nansafe import tangents as safe_tangents
from .._ops.arguments import (
    Args,
    Kwargs,
    operands_of,
    parts_of,
    results_of,
    tensors_in,
    written_by,
)
from .._ops.names import namespace
from .._ops.table import Kind, Op
from .._policy.scopes import current
from .._policy.settings import Policy
from .._screen.calls import is_suspect
from .._screen.contents import is_ordinary
from .._screen.opt_in import needs_second_look
from .._screen.saving import Saved, save_operands
from .._site.site import here
from . import collectives, deferring, keeping, tangents
from .notes import leave_note
from .passes import Pass
from .returns import watch_return


@dataclass(slots=True)
class Before:
    """What had to be looked at before the call ran."""

    written: list[Tensor] = field(default_factory=list)
    saved: dict[int, Saved] = field(default_factory=dict)
    marked: bool = False
    collectives: int | None = None


def touches_marks(args: Args, kwargs: Kwargs | None) -> bool:
    with private.no_torch_function():
        return marks.any_marked(operands_of((*args, *kwargs.values()) if kwargs else args, {}))


def call_in_full(op: Op, args: Args, kwargs: Kwargs, backward: Pass | None) -> Any:
    if backward:
        backward.adopt_thread()
    policy = current()
    if _steps_aside(op, policy, backward):
        return op.func(*args, **kwargs)
    if op.variable:
        op = op.resolve(args, kwargs)
    if op.kind is Kind.COLLECTIVE:
        return collectives.call(op, args, kwargs, policy, backward)
    written = written_by(op, args, kwargs)
    before, waiting = Before(written), None
    with private.no_torch_function():
        if policy.defers and op.kind is not Kind.SPARSE and can_defer():
            waiting = deferring.Waiting(op, args, kwargs, written, policy, backward)
        elif policy.checking:
            _look_before(op, args, kwargs, policy, before)
        dual = private.forward_ad._current_level >= 0 and tangents.Duals(op, args, kwargs, written)
        kept = policy.keep_calls and keeping.keep(op, args, kwargs)
    if waiting and op.kind is Kind.READ:
        deferring.drain_for_read(args)
    elif before.marked:
        report(_used_faults(op, args, kwargs))

    first = private.next_sequence_number()
    if policy.nansafe:
        with safe_gradients.repeatable_unpacking():
            returned = op.func(*args, **kwargs)
        with private.no_torch_function():
            if dual and op.elementwise:
                returned = safe_tangents.repair(op, dual.args, kwargs, returned, bool(written))
            safe_gradients.protect_new_nodes(op, results_of(returned, written), first)
    else:
        returned = op.func(*args, **kwargs)
    if not policy.checking:
        return returned

    with private.no_torch_function():
        results = results_of(returned, written)
        note = leave_note(op, results, first, policy) if _is_noted(op, results) else None
        if note and kept:
            keeping.attach(kept, note, results)
        if op.kind is Kind.UNINITIALISED and results and is_ordinary(results[0]):
            UNINITIALISED.add(results[0].untyped_storage())
        if waiting:
            due = waiting.finish(returned, results, note)
        else:
            due = _check(op, args, kwargs, returned, results, before, note, policy, backward)
        if dual and not waiting and not any(fault.action == "raise" for fault in due):
            due += dual.judge(results, policy)
    if due:
        report(due)
    return returned


def conclude(
    op: Op, args: Args, kwargs: Kwargs, returned: Any, first: int, backward: Pass | None
) -> Any:
    """Finishes a call that the mode has made itself, but could not clear."""
    if backward:
        backward.adopt_thread()
    policy = current()
    if not _steps_aside(op, policy, backward):
        with private.no_torch_function():
            results = tensors_in(returned)
            note = leave_note(op, results, first, policy) if _is_noted(op, results) else None
            due = _check(op, args, kwargs, returned, results, _NOTHING, note, policy, backward)
        if due:
            report(due)
    return returned


_NOTHING = Before()
_requires_grad = attrgetter("requires_grad")


def _steps_aside(op: Op, policy: Policy, backward: Pass | None) -> bool:
    if not policy.checking and op.kind is not Kind.ARITHMETIC:  # nansafe repairs nothing else
        return True
    if not policy.intercepting or handling.active or private.is_building_a_graph():
        return True
    # A dispatch mode or a subclass is carrying out a built-in node, which is checked as a whole.
    inside_node = backward is not None and namespace(op.func) == "aten"
    return inside_node and not isinstance(private.running_node(), private.PythonNode)


def _is_noted(op: Op, results: list[Tensor]) -> bool:
    return not op.quiet and any(map(_requires_grad, results))


def _look_before(op: Op, args: Args, kwargs: Kwargs, policy: Policy, before: Before) -> None:
    if marks.MARKED and touches_marks(args, kwargs):
        before.marked = True
        with private.unobserved():
            marks.refresh(before.written)
    if op.kind is Kind.ARITHMETIC:
        if before.written:
            whole = before.marked or policy.thorough or policy.keep_calls
            before.saved = save_operands(op, args, kwargs, before.written, whole=whole)
        if args and type(args[0]) is not Tensor and isinstance(args[0], Tensor):
            before.collectives = private.collectives_so_far(args[0])


def _used_faults(op: Op, args: Args, kwargs: Kwargs) -> list[Fault]:
    if not holds.HELD:
        return []
    with private.unobserved():
        operands = [value for t in operands_of(args, kwargs) if (value := Value.of(t, ""))]
        return holds.release(holds.used_by(op, operands, here()))


def _check(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    returned: Any,
    results: list[Tensor],
    before: Before,
    note: Note | None,
    policy: Policy,
    backward: Pass | None,
) -> list[Fault]:
    thorough = policy.thorough and needs_second_look(
        op, args, kwargs, results, before.saved, policy.actions
    )
    if not (before.marked or thorough or is_suspect(op, args, kwargs, results, before.saved)):
        return []
    due: list[Fault] = []
    recorded, site = torch.is_grad_enabled(), here()
    with private.unobserved():
        marks.refresh(before.written)
        if op.kind in (Kind.TEST, Kind.READ, Kind.BACKWARD):
            return []
        if op.kind is Kind.SPARSE and results and kwargs.get("check_invariants") is None:
            due += judge_sparse(op, results[0], policy, site)
        born: dict[str, Any] = {}
        for part_args, part_kwargs, part in parts_of(op, args, kwargs, returned):
            written = written_by(op, part_args, part_kwargs)
            outputs = results_of(part, written)
            call = prepare(
                op, part_args, part_kwargs, outputs, written, before.saved, policy, site, recorded
            )
            if before.collectives is not None:
                call.communicated = private.collectives_so_far(args[0]) != before.collectives
            if backward:
                call.in_backward, call.follows_gradient = True, backward.flow.is_tainted
            outcome = judge(call, born)
            due += outcome.due
            if note and outcome.taints:
                note.taints = [*note.taints, *outcome.taints]
            if backward and (outcome.held or outcome.taints):
                backward.follow(outcome.held)
            elif outcome.held:
                watch_return(outcome.held)
    return due
