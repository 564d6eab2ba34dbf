"""A compiled graph's call as a unit. Its replay runs the graph eagerly, node by node."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from .. import _torch_private as private
from .._core import holds
from .._core.births import Details
from .._core.contents import contents, is_ordinary
from .._core.holds import awaiting_use
from .._core.origins import Fault, Origin, serials
from .._core.parts import some
from .._core.screens import all_finite, extremes, non_finite
from .._core.streams import Streams, devices_in_use
from .._core.value import Value
from .._explain.wording import because
from .._ops.arguments import tensors_in
from .._policy.settings import Policy
from .._site.graphs import NodePlace
from .._site.site import DISPLACED, Displaced, Site
from .saved import SMALL_STATE, SavedTensors
from .unit import Alias, Results, UnitCall


@dataclass
class EagerGraph:
    graph: fx.Graph
    places: dict[fx.Node, NodePlace]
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

    def fetch_attr(self, target: str) -> object:
        value = self.eager.attributes[target]
        return partial(value.run, self.outside) if isinstance(value, EagerGraph) else value

    def run_node(self, node: fx.Node) -> object:
        token = DISPLACED.set(Displaced(self.eager.places[node].site(self.outside), whole=True))
        try:
            return super().run_node(node)
        finally:
            DISPLACED.reset(token)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "__name__", "") == "tag_activation_checkpoint":
            return args[0](*args[1:])
        return target(*args, **kwargs)


class GraphCall(UnitCall):
    """One run of a compiled graph."""

    def __init__(self, graph: EagerGraph, args: tuple[Any, ...], policy: Policy) -> None:
        self.graph, self.args = graph, args
        tensors = tensors_in(args)
        # The graph may write to these, as batch norm does to its statistics.
        saved = SavedTensors(filter(_is_small_state, tensors))
        super().__init__(policy, saved, Streams(devices_in_use(), torch_only=True))
        if graph.communicates or any(hasattr(each, "device_mesh") for each in tensors):
            self.obstacle = "the graph holds collectives"
        #: For each output, its place among the compiled node's gradients, or else its gradient.
        self.slots: dict[int, int] = {}
        self.gradients: dict[int, Tensor] = {}

    def run_again(self, alias: Alias, undo: ExitStack, *, for_backward: bool) -> Results:
        inputs = [alias(arg) if isinstance(arg, Tensor) else arg for arg in self.args]
        return Results(tensors_in(self.graph.run(self.site, *inputs)), self.saved.tensors)

    def blame(self, value: Value) -> tuple[str, Details]:
        details = because(
            "the compiled graph made this, and the same graph run eagerly does not",
            "run it uncompiled"
            if self.obstacle
            else "torch.compile(backend='aot_eager') tells whether code generation is the cause",
        )
        if value.dtype.itemsize == 2 and not self.obstacle:
            details["advice"] = (
                f"{details['advice']}; Inductor skips roundings that eager mode makes, "
                "unless its config has emulate_precision_casts"
            )
        return "invalid" if some(value.nan) else "over", {"op": "torch.compile", **details}

    def check(self, outputs: list[Tensor]) -> list[Fault]:
        """Screens what the graph has returned and written, and replays it after a hit."""
        with private.unobserved():
            uses_held = bool(holds.HELD and awaiting_use(tensors_in(self.args)))
            floats = [each for each in self.saved.tensors if each.is_floating_point()]
            if all_finite(outputs + floats) and not uses_held:
                return []
            bad = non_finite(outputs) + self.saved.newly_bad()
            masks = self._masks(bad)
            if not (bad or uses_held) or (
                masks and not uses_held and _same(masks, self.graph.masks)
            ):
                return []
        serial = next(serials)
        faults = self.judge_forward(Results(outputs, self.saved.tensors), bad)
        if masks and next(serials) == serial + 1:  # and no fault was born in between
            self.graph.masks = masks
        return faults

    @staticmethod
    def _masks(bad: list[Tensor]) -> list[Tensor] | None:
        """Where the outputs are -inf, if nothing else is wrong."""
        if not all(extremes(each)[1] < math.inf for each in bad):
            return None
        return [values == -math.inf for values in map(contents, bad) if values is not None]

    def explain_gradient(
        self, incoming: list[Tensor | None], output: Value, policy: Policy
    ) -> list[Origin]:
        """Called from the compiled node's hook, so that no `.grad` has been spoiled yet."""
        found = {position: incoming[slot] for position, slot in self.slots.items()} | self.gradients
        gradients = {position: each for position, each in found.items() if each is not None}

        def replay() -> list[Origin]:
            with torch.autograd.set_multithreading_enabled(
                False
            ):  # this device's thread is waiting
                return self.replay_backward(gradients, policy)

        # A thread of its own is free of the modes and guards of the pass that is running.
        with ThreadPoolExecutor(1) as pool:
            origins = pool.submit(copy_context().run, replay).result()
        return origins or [self.unexplained(output, "backward", policy)]


def _is_small_state(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and not tensor.requires_grad
        and is_ordinary(tensor)
        and tensor.numel() <= SMALL_STATE
    )


def _same(masks: list[Tensor], others: list[Tensor] | None) -> bool:
    return others is not None and len(masks) == len(others) and all(map(torch.equal, masks, others))
