"""The long path for a call: it writes in place, meets marks, or did not pass the screen."""

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._actions import contained, paused, report, warn_unchecked
from .._core import holds, marks, steps, unwritten
from .._core.births import Details, brief_faults
from .._core.call import Backward
from .._core.contents import PLAIN, contents, storage_of
from .._core.graph import Cause, Note
from .._core.holds import VALUE_CHECKS, awaiting_use
from .._core.origins import SENTINEL, Fault, Origin, Reproduction
from .._core.screens import sums
from .._core.unwritten import UNWRITTEN, Unwritten
from .._nansafe import gradients as safe_gradients
from .._nansafe import tangents as safe_tangents
from .._ops import rows
from .._ops.arguments import (
    Args,
    Kwargs,
    operands_of,
    places,
    results_of,
    shares_of,
    tensors_in,
    written_by,
)
from .._ops.names import namespace
from .._ops.table import Kind, Op
from .._policy.scopes import current
from .._policy.settings import Policy
from .._site.site import here
from .collectives import call_collective
from .following import used_by
from .hidden import hides_a_fault, judge_unwritten_use
from .integers import is_large_integer_arithmetic, nothing_wrapped
from .notes import keep_gradients, keep_operands, leave_note
from .prepare import prepare
from .saving import Overwritten
from .screen import is_suspect
from .sentinels import Cleared, clear_afterwards, clear_in_advance
from .sparse import judge_sparse
from .tangents import Duals
from .underflow import needs_second_look
from .verdict import judge


def touches_marks(args: Args, kwargs: Kwargs | None) -> bool:
    try:
        return marks.any_marked(args) or bool(kwargs and marks.any_marked(kwargs.values()))
    except Exception:  # the long path will meet the same error, and deal with it
        return True


def call_in_full(op: Op, args: Args, kwargs: Kwargs, backward: Backward | None) -> Any:
    policy = current()
    if _steps_aside(op, policy, backward):
        return op.func(*args, **kwargs)
    if op.kind is Kind.COLLECTIVE:
        return call_collective(op, args, kwargs, policy, backward)
    try:
        with private.no_torch_function():
            check = FullCheck(
                op.resolve(args, kwargs) if op.variable else op, args, kwargs, policy, backward
            )
            due = check.before()
    except Exception as error:
        failure = error
    else:
        return check.run(due)
    # Bad arguments, such as an index out of range, trip us first. Then the call's own error counts.
    returned = op.func(*args, **kwargs)
    warn_unchecked(op.name, failure)
    return returned


def conclude(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    returned: object,
    first: int,
    suspect: bool | None,
    backward: Backward | None,
) -> None:
    """Finishes a call that the mode has made itself. `suspect` is `None` before a screen."""
    policy = current()
    if not _steps_aside(op, policy, backward):
        with contained(op.name):
            with private.no_torch_function():
                due = FullCheck(op, args, kwargs, policy, backward).after(returned, first, suspect)
            report(due)


def _steps_aside(op: Op, policy: Policy, backward: Backward | None) -> bool:
    if not policy.checking and op.kind is not Kind.ARITHMETIC:  # nansafe repairs nothing else
        return True
    if not policy.intercepting or paused.active or private.is_building_a_graph():
        return True
    # A dispatch mode or a subclass is carrying out a built-in node, which is checked as a whole.
    inside_node = backward is not None and namespace(op.func) == "aten"
    return inside_node and not isinstance(private.running_node(), private.PythonNode)


class FullCheck:
    """One call's check, in the order that it happens: `before`, `run` and `after`."""

    #: The origins on its operands' storages.
    origins: Sequence[Origin] = ()
    #: Set if a look before the call has shown that it cannot go wrong.
    cleared: Cleared | None = None
    #: The origin of a blanket on an operand, which will explain whatever is bad in the results.
    blanket: Origin | None = None
    #: The unwritten memory that it reads.
    unwritten: Sequence[Unwritten] = ()
    #: Its operands give away a fault that its results would not.
    hides_a_fault = False
    collectives: int | None = None
    duals: Duals | None = None
    kept: Reproduction | None = None

    def __init__(
        self, op: Op, args: Args, kwargs: Kwargs, policy: Policy, backward: Backward | None
    ) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.policy, self.backward = policy, backward
        self.overwritten = Overwritten(op, args, kwargs)

    def before(self) -> list[Fault]:
        """Keeps what the call will destroy. Returns the held faults that it is about to use."""
        op, args, kwargs, policy = self.op, self.args, self.kwargs, self.policy
        written = self.overwritten.tensors
        if private.dual_level() >= 0:
            self.duals = Duals(op, args, kwargs, written)
        if not policy.checking:
            return []
        if policy.keeps_calls:
            self.kept = keep_operands(op, args, kwargs)
        if (
            op.kind is Kind.ARITHMETIC
            and args
            and type(args[0]) not in PLAIN
            and isinstance(args[0], Tensor)
        ):
            self.collectives = private.collectives_so_far(args[0])
        due = self._meet_unwritten() if UNWRITTEN else []
        due += self._meet_marks() if marks.MARKED and touches_marks(args, kwargs) else []
        if op.can_hide and not (self.unwritten or self.blanket):
            self.hides_a_fault = hides_a_fault(op, args, kwargs, written)
        if written:
            for guard in steps.progress().guards if policy.guarded else ():
                guard.written.update(map(storage_of, written))
            if self._has_only_sentinels and not (policy.thorough or self.hides_a_fault):
                self.cleared = clear_in_advance(
                    op, args, kwargs, self.overwritten, bool(self.origins)
                )
            if op.kind is Kind.ARITHMETIC and not (self.cleared or self.blanket):
                self.overwritten.save(
                    whole=bool(self.origins) or policy.thorough or policy.keeps_calls
                )
        return due

    def _meet_unwritten(self) -> list[Fault]:
        op, args, kwargs, written = self.op, self.args, self.kwargs, self.overwritten.tensors
        operands = [
            t
            for place, arg in places(args, kwargs)
            if not op.lends_only(place, kwargs)
            for t in tensors_in(arg)
        ]
        due: list[Fault] = []
        with private.unobserved():
            if not op.repeatable or op.kind in (Kind.INERT, Kind.READ):
                unwritten.forget(operands)
            elif op.kind in (Kind.ARITHMETIC, Kind.CAST, Kind.MOVE, Kind.PICK):
                unwritten.forget(
                    written[:1] if op.kind is not Kind.ARITHMETIC or op.draws_in_place else ()
                )
                self.unwritten = unwritten.among(operands)
                read = (
                    unwritten.among(t for t in operands if not (written and t is args[0]))
                    if written and args
                    else self.unwritten
                )
                if read and op.kind is Kind.ARITHMETIC and not op.foreach:
                    due = judge_unwritten_use(op, list(read), operands, self.policy)
            unwritten.forget(written)
        return due

    def _meet_marks(self) -> list[Fault]:
        op, operands = self.op, operands_of(self.args, self.kwargs)
        with private.unobserved():
            found = [v for v in map(contents, operands + self.overwritten.tensors) if v is not None]
            self.origins = marks.origins_on(found) or [SENTINEL]
            if any(origin.held for origin in self.origins):
                return holds.release(used_by(op, self.args, self.kwargs, self.policy, here()))
            blankets = filter(None, map(marks.blanket_on, found))
            if all(
                marks.blanket_on(v) or marks.spans_storage(v)
                for v in map(contents, self.overwritten.tensors)
                if v is not None
            ):
                self.blanket = next(
                    (each for each in blankets if each.explains_nan(self.policy)), None
                )
        return []

    @property
    def _has_only_sentinels(self) -> bool:
        return all(origin is SENTINEL for origin in self.origins)

    def run(self, due: list[Fault]) -> Any:
        op, args, kwargs, policy = self.op, self.args, self.kwargs, self.policy
        if due:
            report(due)
        if self.origins and policy.guarded and (op.is_loss or op.is_sampler):
            for guard in steps.progress().guards[:1]:
                guard.before_loss_or_sampler(operands_of(args, kwargs))
        first = private.next_sequence_number()
        try:
            with safe_gradients.repeatable_unpacking() if policy.nansafe else _NOTHING:
                returned = op.func(*args, **kwargs)
        except VALUE_CHECKS:  # a held fault that makes a call fail has been used
            if self.origins:
                with private.unobserved():
                    due = holds.release(awaiting_use(operands_of(args, kwargs)))
                report(due)
            raise
        try:
            with private.no_torch_function():
                if policy.nansafe:
                    returned = self._repaired(returned, first)
                due = self.after(returned, first) if policy.checking else []
        except Exception as error:
            warn_unchecked(op.name, error)
        else:
            if due:
                report(due)
        return returned

    def _repaired(self, returned: object, first: int) -> object:
        op, written = self.op, self.overwritten.tensors
        if self.duals and op.elementwise:
            returned = safe_tangents.repair(
                op, self.duals.args, self.kwargs, returned, bool(written)
            )
        safe_gradients.protect_new_nodes(op, results_of(returned, written), first)
        return returned

    def after(self, returned: Any, first: int, suspect: bool | None = None) -> list[Fault]:
        op, note = self.op, None
        results = op.meaningful(results_of(returned, self.overwritten.tensors))
        if not op.quiet and any(map(_requires_grad, results)):
            note = leave_note(op, results, first, self.policy)
        if note and self.kept:
            note.reproduce = keep_gradients(self.kept, results)
        if (
            op.key in rows.EMPTY or self.unwritten
        ):  # what is made from unwritten memory is no better
            with private.unobserved():
                site = self.unwritten[0].site if self.unwritten else here()
                unwritten.track(() if self.overwritten.tensors else results, site, self.unwritten)
            return []
        if (
            self.policy.observer
            and op.kind in (Kind.ARITHMETIC, Kind.MOVE, Kind.CAST)
            and not self.backward
        ):
            self.policy.observer(op, operands_of(self.args, self.kwargs), results)
        if self.origins:
            with private.unobserved():
                marks.refresh(self.overwritten.tensors)
        due: list[Fault] = []
        if self.hides_a_fault or op.kind not in (Kind.INERT, Kind.TEST, Kind.READ, Kind.BACKWARD):
            try:
                due = self._check(returned, results, note, suspect)
            except Exception as error:
                details: Details = {
                    "op": op.name,
                    "phase": "backward" if self.backward else "forward",
                }
                operands = [
                    t
                    for t in operands_of(self.args, self.kwargs)
                    if not any(t is r for r in results)
                ]
                with private.unobserved():
                    due = brief_faults(
                        error, op.key, details, results, operands, here(), self.policy
                    )
        if self.duals and not any(fault.action == "raise" for fault in due):
            due += self.duals.judge(results, self.policy)
        return due

    def _check(
        self, returned: object, results: list[Tensor], note: Note | None, suspect: bool | None
    ) -> list[Fault]:
        """Tries the cheap ways to clear the call, and then the verdict."""
        op, args, kwargs, policy, overwritten = (
            self.op,
            self.args,
            self.kwargs,
            self.policy,
            self.overwritten,
        )
        if self.cleared:
            self.cleared.mark(results, overwritten)
            return []
        if self.blanket:
            with private.unobserved():
                _spread(self.blanket, results, overwritten.tensors, note)
            return []
        results = overwritten.judged_among(results)
        thorough = self.hides_a_fault or (
            policy.thorough
            and needs_second_look(op, args, kwargs, results, overwritten.saved, policy.actions)
        )
        if not (
            suspect
            or self.origins
            or thorough
            or is_suspect(op, args, kwargs, results, overwritten)
        ):
            return []
        if self._has_only_sentinels and not thorough:
            if cleared := clear_afterwards(
                op, args, kwargs, results, overwritten, bool(self.origins)
            ):
                cleared.mark(results, overwritten)
                return []
        recorded = torch.is_grad_enabled()
        with private.unobserved():
            return self._judge(returned, results, note, recorded)

    def _judge(
        self, returned: object, results: list[Tensor], note: Note | None, recorded: bool
    ) -> list[Fault]:
        op, policy, backward, site = self.op, self.policy, self.backward, here()
        due: list[Fault] = []
        if op.kind is Kind.SPARSE and results and self.kwargs.get("check_invariants") is None:
            due += judge_sparse(op, results[0], policy, site)
        born: dict[str, Origin] = {}
        judged = set(map(id, results))
        for args, kwargs, share in shares_of(op, self.args, self.kwargs, returned):
            outputs = [
                t for t in results_of(share, written_by(op, args, kwargs)) if id(t) in judged
            ]
            call = prepare(op, args, kwargs, outputs, self.overwritten, policy, site, recorded)
            if (
                not (self.origins or self.hides_a_fault)
                and is_large_integer_arithmetic(call)
                and nothing_wrapped(call)
            ):
                continue
            call.hides_a_fault = self.hides_a_fault
            if self.collectives is not None:
                call.communicated = private.collectives_so_far(self.args[0]) != self.collectives
            if backward:
                call.in_backward, call.origin_of_bad_gradients = (
                    True,
                    backward.origin_of_bad_gradients,
                )
            outcome = judge(call, born)
            due += outcome.due
            if note and outcome.causes:
                note.causes = [*note.causes, *outcome.causes]
            if backward and (outcome.held or outcome.causes):
                backward.follow(outcome.held)
        return due


_NOTHING = nullcontext()
_requires_grad = attrgetter("requires_grad")


def _spread(
    blanket: Origin, results: list[Tensor], written: list[Tensor], note: Note | None
) -> None:
    """Puts an operand's blanket on the results that are bad, and takes it off what is mended."""
    storages = [marks.whole_storage(v) for v in map(contents, written) if v is not None]
    fresh = [result for result in results if not any(result is each for each in written)]
    # A view, or a cast that had nothing to do, is under its operand's blanket already.
    fresh = [each for each in fresh if blanket not in marks.origins_on([each])]
    tensors = [*fresh, *{storage_of(each): each for each in storages}.values()]
    finite = list(map(math.isfinite, sums(tensors)))
    marks.blanket(itertools.compress(tensors[len(fresh) :], finite[len(fresh) :]), None)
    marks.blanket((tensor for tensor, ok in zip(tensors, finite, strict=True) if not ok), blanket)
    if note:
        note.causes = [*note.causes, Cause(blanket, True, None)]
