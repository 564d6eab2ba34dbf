"""One call of a unit: it runs unchecked, and after a hit runs again under full checking.

A replay leaves no trace. It starts from the state that the first run had, its results are thrown
away, and all that it has changed is put back. Only then are its faults reported.
"""

import itertools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, saved_tensors_hooks
from torch.nn import Parameter

from .._actions import COLLECTED
from .._cached import cached
from .._core import holds, marks, steps
from .._core.births import Details, located, originate
from .._core.contents import storage_of
from .._core.graph import NOTE, metadata_of
from .._core.microscope import without_warnings
from .._core.origins import KNOWN, NOTED, Fault, Origin, Until, strictness
from .._core.parts import some
from .._core.steps import LENT
from .._core.streams import Streams, autocast_as, autocast_state
from .._core.value import Value
from .._event import NumericalError, Phase
from .._forward.mode import Checker, with_checker
from .._policy.scopes import SCOPE, Root
from .._policy.settings import Policy
from .._site.modules import start_of_replay
from .._site.site import DISPLACED, Displaced, Site, here
from .._torch_private import (
    AccumulateGrad,
    Node,
    function_modes,
    next_sequence_number,
    no_torch_function,
    saved_tensor_hooks,
    sequence_number,
    set_function_modes,
    unobserved,
    view_base,
)
from .saved import SavedTensors
from .watch import Journal, Watch

_T = TypeVar("_T")
Alias = Callable[[Tensor], Tensor]


class Results(NamedTuple):
    """What a run has left, in an order that is the same for every run."""

    outputs: list[Tensor]
    #: The state that it may have written: buffers, attributes and caches.
    state: list[Tensor]


class UnitCall(ABC):
    def __init__(self, policy: Policy, saved: SavedTensors, streams: Streams) -> None:
        """`saved` is the small state that the call may write to."""
        self.policy, self.saved, self.streams = policy, saved, streams
        self.autocast = autocast_state()
        self.modes = [mode for mode in function_modes() if type(mode) is not Checker]
        self.records, self.infers = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        #: A replay of the forward has been made, so its faults have been reported.
        self.is_judged = False
        #: Why a replay cannot be made, or has failed.
        self.obstacle: str | None = None
        if self.records:
            self.site = here()

    @cached
    def site(self) -> Site:
        """Where the call was made. With no backward to come, that can wait for a hit."""
        return here()

    @abstractmethod
    def run_again(self, alias: Alias, undo: ExitStack, *, for_backward: bool) -> Results:
        """Runs on `alias(tensor)` for each input. `undo` puts things back when the replay ends."""

    @abstractmethod
    def blame(self, value: Value) -> tuple[str, Details]:
        """The category, and the `op`, `why` and `advice`, for a fault that no replay shows."""

    def unexplained(self, value: Value, phase: Phase, policy: Policy) -> Origin:
        category, details = self.blame(value)
        details = {"phase": phase, **located(value, value.bad), **details}
        if self.obstacle:
            details["why"] = f"it ran unchecked, and could not be run again: {self.obstacle}"
        return originate(category, "compile", self.site, policy, Until.DELIVERY, details.copy)

    def judge_forward(self, first: Results, bad: list[Tensor]) -> list[Fault]:
        """`bad` are the tensors that have failed the screen. All of `first` get their marks."""
        self.is_judged = True
        tensors, recurred = [*first.outputs, *first.state], set()

        def compare(again: Results, *_: object) -> None:
            twins = [*again.outputs, *again.state]
            with unobserved():
                for tensor, twin in zip(
                    tensors, twins if len(twins) == len(tensors) else again.outputs, strict=False
                ):
                    if _inherit_marks(tensor, twin):
                        recurred.add(id(tensor))

        faults = self._replay(self.policy, compare, for_backward=False)
        if any(fault.action == "raise" for fault in faults):
            return faults
        with unobserved():
            rest = [
                value for t in bad if id(t) not in recurred and (value := Value.of(t, "result"))
            ]
            # A -inf is a mask, unless a replay has shown that it is not always there.
            rest = [v for v in rest if not self.obstacle or some(v.bad & ~v.neginf)]
            if rest:
                origins = [
                    KNOWN[NOTED] if faults else self.unexplained(rest[0], "forward", self.policy)
                ]
                faults += holds.release(origins)
                for value in rest:
                    value.mark_bad(origins)
        return faults

    def replay_backward(self, gradients: dict[int, Tensor], policy: Policy) -> list[Origin]:
        """The origins of the bad gradients that the call makes of those at its outputs."""
        delivered: list[Origin] = []
        forward: list[Fault] = []
        first = next_sequence_number()

        def run_backward(again: Results, aliases: dict[int, Tensor], watch: Watch) -> None:
            forward.extend(COLLECTED.get() or ())
            SCOPE.set(Root(replace(policy, skip=False)))
            _backward_on_aliases(again.outputs, gradients, aliases, watch, first)
            delivered.extend(steps.progress().harm)

        faults = self._replay(self.policy, run_backward, for_backward=True)
        if self.is_judged and any(
            fault.action == "raise" for fault in faults if fault.event.phase == "forward"
        ):
            return [KNOWN[NOTED]]
        news = [fault for fault in faults if not (self.is_judged and fault in forward)]
        known = [origin.now() or KNOWN[NOTED] for origin in delivered if origin.fault not in news]
        return [*map(_held_again, news), *known]

    def _replay(
        self,
        policy: Policy,
        then: Callable[[Results, dict[int, Tensor], Watch], None],
        *,
        for_backward: bool,
    ) -> list[Fault]:
        """Runs the call again, and then `then`. Returns the faults that were due."""
        faults: list[Fault] = []
        aliases: dict[int, Tensor] = {}
        displaced = Displaced(self.site, whole=False)

        def replay() -> None:
            SCOPE.set(Root(replace(policy, skip=False)))
            LENT.set(steps.progress().for_replay())
            COLLECTED.set(faults)
            DISPLACED.set(displaced)
            with ExitStack() as undo:
                watch = self._go_back(undo, for_backward=for_backward)
                run = partial(
                    self.run_again, partial(_alias, aliases), undo, for_backward=for_backward
                )
                with (
                    torch.inference_mode(self.infers),
                    torch.set_grad_enabled(self.records),
                    autocast_as(self.autocast),
                ):
                    again = with_checker(Checker(None, watch), start_of_replay, run)
                with_checker(Checker(), then, again, aliases, watch)

        if self.obstacle is None:
            try:
                copy_context().run(replay)
            except (
                NumericalError
            ) as error:  # which ends a replay at a fault whose action is `raise`
                traceback.clear_frames(error.__traceback__)
            except Exception as error:
                self.obstacle = (
                    f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
                )
        return faults

    def _go_back(self, undo: ExitStack, *, for_backward: bool) -> Watch:
        """Puts the state as it was at the first run, and arranges the way back to the present."""
        undo.callback(set_function_modes, function_modes())
        set_function_modes(self.modes)
        undo.enter_context(without_warnings())
        undo.callback(self.streams.again().restore)
        self.streams.restore()
        # A forward replay leaves the marks that the first run would have. A later one leaves none.
        marked = undo.enter_context(ExitStack())

        def keep_marks(tensor: Tensor) -> None:
            if for_backward:
                marked.enter_context(marks.kept(tensor))

        with unobserved():
            for tensor in self.saved.tensors:
                keep_marks(tensor)
            undo.callback(_hidden, SavedTensors(self.saved.tensors).restore)
            self.saved.restore()
        journal = Journal()

        def before_write(tensor: Tensor, region: object) -> None:
            keep_marks(tensor)
            journal.note(tensor, region)

        watch = Watch(before_write)
        undo.callback(journal.undo)
        undo.callback(
            lambda: [generator.set_state(state) for generator, state in watch.generators.items()]
        )
        # The program's own hooks, such as a checkpoint's, must not be handed more tensors.
        if self.records and (not for_backward or saved_tensor_hooks(False)):
            undo.enter_context(
                saved_tensors_hooks(Tensor.detach if for_backward else _dropped, _same)
            )
        return watch


def _hidden(function: Callable[[], None]) -> None:
    with unobserved():
        function()


def _dropped(tensor: Tensor) -> None:
    """The first run's graph is still alive, and a second set of activations might not fit."""


def _same(tensor: _T) -> _T:
    return tensor


def _alias(aliases: dict[int, Tensor], tensor: Tensor) -> Tensor:
    """The same numbers and marks, in a tensor that has no history, no hooks and no `.grad`."""
    with no_torch_function():
        if not tensor.requires_grad:
            return tensor
        if id(tensor) not in aliases:
            alias = tensor.data
            alias = Parameter(alias) if type(tensor) is Parameter else alias.requires_grad_()
            vars(alias).update(vars(tensor))
            aliases[id(tensor)] = alias
        is_leaf = tensor.is_leaf
    return (
        aliases[id(tensor)] if is_leaf else aliases[id(tensor)].clone()
    )  # which may be written to


def _backward_on_aliases(
    outputs: list[Tensor],
    gradients: dict[int, Tensor],
    aliases: dict[int, Tensor],
    watch: Watch,
    first: int,
) -> None:
    with no_torch_function():
        outputs = with_view_bases(outputs)
        given = {p: g for p, g in gradients.items() if outputs[p].grad_fn}
        roots = [outputs[position] for position in given]
        # Where one output leads to another, the gradient that was kept is already the sum.
        for root, gradient in zip(roots, given.values(), strict=True) if len(roots) > 1 else ():
            root.register_hook(partial(_instead, gradient))
        for alias in aliases.values():  # a second set of gradients might not fit either
            alias.register_post_accumulate_grad_hook(_drop_gradient)
        exits = _exits(roots, first)
        own = set(map(id, aliases.values()))
        leaves = [node.variable for node, _ in exits if type(node) is AccumulateGrad]
        is_closed = len(leaves) == len(exits) and all(
            id(t) in own or watch.has_made(t) for t in leaves
        )
    if is_closed:
        torch.autograd.backward(roots, list(given.values()))  # which a reentrant checkpoint needs
    else:  # this keeps out of the program's own graph, and leaves its `.grad`s alone
        edges = list(itertools.starmap(GradientEdge, exits))
        torch.autograd.grad(roots, edges, list(given.values()), allow_unused=True)


def _exits(roots: list[Tensor], first: int) -> set[tuple[Node, int]]:
    """The edges on which gradients leave the nodes that are numbered from `first`."""
    pending: list[tuple[Node, int]] = [(root.grad_fn, root.output_nr) for root in roots]
    seen, exits = set(), set()
    while pending:
        node, slot = pending.pop()
        if node is None or node in seen:
            continue
        if type(node) is AccumulateGrad or sequence_number(node) < first:
            exits.add((node, slot))
        else:
            seen.add(node)
            pending += node.next_functions
    return exits


def _instead(gradient: Tensor, _: Tensor) -> Tensor:
    return gradient


def _drop_gradient(alias: Tensor) -> None:
    alias.grad = None


def with_view_bases(outputs: list[Tensor]) -> list[Tensor]:
    """If the program writes to an output that is a view, backward goes straight to its base."""
    return outputs + [base if (base := view_base(each)) is not None else each for each in outputs]


def _inherit_marks(tensor: Tensor, twin: Tensor) -> bool:
    """Gives a tensor of the first run the marks of its twin. Whether the twin is bad too."""
    value, again = Value.of(tensor), Value.of(twin)
    if value is None or again is None or value.finite or again.finite:
        return False
    if (
        tensor.numel() == 1 and tensor.grad_fn and twin.grad_fn
    ):  # a loss, which backward will ask about
        if note := metadata_of(twin.grad_fn).get(NOTE):
            metadata_of(tensor.grad_fn).setdefault(NOTE, note)
    if storage_of(value.home) != storage_of(again.home):
        same = again.raw.shape == value.raw.shape and torch.equal(again.bad, value.bad)
        value.mark({origin: mask if same else value.bad for origin, mask in again.marks.items()})
    return True


def _held_again(fault: Fault) -> Origin:
    """A replay only gathers a fault. It is reported when this origin is released."""
    fault.reported = False
    return holds.hold(Origin(strictness(fault.action), fault, Until.DELIVERY))
