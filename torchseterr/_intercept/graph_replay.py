"""After a hit, runs a compiled graph again, eagerly and node by node, to find the birth."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from .. import _torch_private as private
from .._actions import collecting, report
from .._judge import holds
from .._judge.birth import located, originate
from .._judge.fault import ALLOWED, KNOWN, Fault, Origin, Until, serials, strictness
from .._judge.value import Value
from .._judge.verdict import autocast_state
from .._ops.arguments import tensors_in
from .._ops.limits import FLOATS
from .._policy import scopes
from .._policy.settings import Policy
from .._screen.contents import is_ordinary
from .._screen.immediate import all_finite, is_finite
from .._site.graphs import Place
from .._site.site import PINNED, Site
from .mode import Checker, checker_in_place

_SMALL = 65_536  # elements; a copy of anything larger at every call would show in the time


@dataclass
class EagerGraph:
    graph: fx.Graph
    places: dict[fx.Node, Place]
    attributes: dict[str, Any]
    communicates: bool
    #: Where the outputs were -inf when a replay last found those to be masks.
    masks: list[Tensor] | None = None

    def run(self, outside: Site, *args: Any) -> Any:
        return _Interpreter(self, outside).run(*args)


class _Interpreter(fx.Interpreter):
    def __init__(self, eager: EagerGraph, outside: Site) -> None:
        super().__init__(torch.nn.Module(), graph=eager.graph)
        self.eager, self.outside, self.extra_traceback = eager, outside, False

    def fetch_attr(self, target: str) -> Any:
        value = self.eager.attributes[target]
        return partial(value.run, self.outside) if isinstance(value, EagerGraph) else value

    def run_node(self, node: fx.Node) -> Any:
        token = PINNED.set(self.eager.places[node].site(self.outside))
        try:
            return super().run_node(node)
        finally:
            PINNED.reset(token)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "__name__", "") == "tag_activation_checkpoint":
            return args[0](*args[1:])
        return target(*args, **kwargs)


class GraphCall:
    """One run of a compiled graph, with what it takes to repeat it."""

    def __init__(
        self, graph: EagerGraph, args: tuple[Any, ...], site: Site, policy: Policy
    ) -> None:
        self.graph, self.args, self.site, self.policy = graph, args, site, policy
        self.autocast, self.recording = autocast_state(), torch.is_grad_enabled()
        self.random = torch.get_rng_state()
        with private.unobserved():
            #: The graph may write to these, as batch norm does to its statistics.
            self.before = {i: arg.clone() for i, arg in enumerate(args) if _is_small_state(arg)}
        self.forward_judged = False
        #: For each output, its place among the compiled node's gradients, or else its gradient.
        self.slots: dict[int, int] = {}
        self.gradients: dict[int, Tensor] = {}
        self.found: tuple[int, Origin] | None = None

    def gradient_keeper(self, position: int) -> Callable[[Tensor], None]:
        return partial(self.gradients.__setitem__, position)

    def spoiled(self, outputs: list[Tensor]) -> bool:
        with private.unobserved():
            state = [self.args[position] for position in self.before]
            if all_finite(outputs + state):
                return False
            return not all(map(is_finite, outputs)) or bool(self._spoiled_inputs())

    def _spoiled_inputs(self) -> list[int]:
        return [
            i for i, old in self.before.items() if (old.isfinite() & ~self.args[i].isfinite()).any()
        ]

    def uses_held_fault(self) -> bool:
        with private.unobserved():
            return bool(holds.awaiting_use(Value.of(each, "") for each in tensors_in(self.args)))

    @property
    def repeatable(self) -> bool:
        """A replay must not add a collective."""
        distributed = any(hasattr(each, "device_mesh") for each in tensors_in(self.args))
        return not (self.graph.communicates or distributed)

    def judge_forward(self, outputs: list[Tensor]) -> None:
        self.forward_judged = True
        with private.unobserved():
            written = self._spoiled_inputs()
            outputs = outputs + [self.args[position] for position in written]
            values = [Value.of(output, "result") for output in outputs]
            masks = [value.neginf for value in values if value]
            only_masks = all(not (value.bad & ~value.neginf).any() for value in values if value)
            if only_masks and _same(masks, self.graph.masks):
                return
        serial = next(serials)
        again: list[Tensor | None] = [None] * len(outputs)
        if self.repeatable:
            with self._as_it_was(self.policy) as inputs:
                returned = self.graph.run(self.site, *inputs)
            again = [*tensors_in(returned), *(inputs[position] for position in written)]
        due: list[Fault] = []
        with private.unobserved():
            for value, twin in zip(values, (Value.of(each, "") for each in again), strict=True):
                if value is None or value.finite:
                    continue
                if twin and not twin.finite:
                    same = twin.raw.shape == value.raw.shape and torch.equal(twin.bad, value.bad)
                    value.mark({o: mask if same else value.bad for o, mask in twin.marks.items()})
                elif twin or not only_masks:
                    origin = (due and KNOWN[strictness(due[0].action)]) or self._own_fault(
                        value, "forward", self.policy
                    )
                    due += holds.release([origin])
                    value.mark({now: value.bad} if (now := origin.now()) else {})
        if only_masks and next(serials) == serial + 1:  # and no fault was born in between
            self.graph.masks = masks
        report(due)

    def judge_backward(self, incoming: list[Any], output: Value, policy: Policy) -> Origin:
        if self.found is None or self.found[0] != private.graph_task():
            gradients = self.gradients | {p: incoming[slot] for p, slot in self.slots.items()}
            outcome: list[Any] = []
            if self.repeatable:
                # A thread of its own is free of the modes and guards of the pass that is running.
                thread = threading.Thread(
                    target=self._replay_backward, args=(gradients, policy, outcome)
                )
                thread.start()
                thread.join()
            self.found = private.graph_task(), self._origin(outcome, output, policy)
        return self.found[1]

    def _origin(self, outcome: list[Any], output: Value, policy: Policy) -> Origin:
        faults, recurs = outcome or ([], False)
        if not faults:
            return KNOWN[ALLOWED] if recurs else self._own_fault(output, "backward", policy)
        origin = Origin(
            strictness(faults[0].action), replace(faults[0], reported=False), Until.DELIVERY
        )
        holds.HELD.add(origin)
        return origin

    def _replay_backward(
        self, gradients: dict[int, Any], policy: Policy, outcome: list[Any]
    ) -> None:
        scopes.adopt(replace(policy, deferred=False))
        with collecting() as faults, torch.autograd.set_multithreading_enabled(False):
            with self._as_it_was(policy) as inputs:
                outputs = tensors_in(self.graph.run(self.site, *inputs))
            if self.forward_judged and faults:
                outcome += [[], True]
                return
            given = {
                p: g for p, g in gradients.items() if g is not None and outputs[p].requires_grad
            }
            wanted = [each for each in tensors_in(inputs) if each.requires_grad]
            with checker_in_place(Checker()):
                found = torch.autograd.grad(
                    [outputs[p] for p in given], wanted, list(given.values()), allow_unused=True
                )
            outcome += [faults, not all(each is None or is_finite(each) for each in found)]

    @contextmanager
    def _as_it_was(self, policy: Policy) -> Iterator[list[Any]]:
        """Gives copies of the inputs, since the graph may write to them."""
        with ExitStack() as stack:
            stack.callback(scopes.SCOPE.reset, scopes.SCOPE.set(scopes.SCOPE.get()))
            scopes.adopt(replace(policy, deferred=False))
            devices = {each.device for each in tensors_in(self.args) if each.is_cuda}
            stack.enter_context(torch.random.fork_rng(devices))
            torch.set_rng_state(self.random)
            stack.enter_context(torch.set_grad_enabled(self.recording))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            inputs = [_copy(arg, self.before.get(i, arg)) for i, arg in enumerate(self.args)]
            stack.enter_context(checker_in_place(Checker()))
            yield inputs

    def _own_fault(self, value: Value, phase: str, policy: Policy) -> Origin:
        why = "the compiled graph made this, and the same graph run eagerly does not"
        advice = "torch.compile(backend='aot_eager') tells whether code generation is the cause"
        if not self.repeatable:
            why, advice = (
                "the graph holds collectives, so it was not run again",
                "run it uncompiled",
            )
        fields = {"op": "torch.compile", "phase": phase, "why": why, "advice": advice}
        fields |= located(value, value.bad)
        category = "invalid" if value.nan.any() else "over"
        return originate(category, "compile", self.site, policy, Until.DELIVERY, fields.copy)


def _is_small_state(argument: Any) -> bool:
    if type(argument) is not Tensor or argument.requires_grad or argument.dtype not in FLOATS:
        return False
    return is_ordinary(argument) and argument.numel() <= _SMALL


def _copy(argument: Any, values: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    with private.no_torch_function():
        copied = values.detach().clone().requires_grad_(argument.requires_grad)
        copied = copied if argument.is_leaf else copied.clone()  # a leaf cannot be written to
        with private.unobserved():
            if (old := Value.of(argument, "")) and old.marks and (new := Value.of(copied, "")):
                new.mark(old.marks)
        return copied


def _same(masks: list[Tensor], others: list[Tensor] | None) -> bool:
    return others is not None and len(masks) == len(others) and all(map(torch.equal, masks, others))
