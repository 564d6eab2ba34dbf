"""Follows bad gradients along a graph's edges. A fault counts once one is delivered."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._ops.names import key_of_node
from .._ops.table import is_elementwise
from .._policy.settings import Policy
from .._site.modules import owner_of_parameter
from .._site.site import Site
from .._torch_private import AccumulateGrad, Node
from . import holds, marks
from .birth import is_distributed, located, originate
from .fault import ALLOWED, IGNORED, KNOWN, SENTINEL, Fault, Origin, Until, strictness
from .graph import Graph
from .masks import some
from .node_run import NodeRun
from .nodes import find_births, find_underflow
from .value import Value
from .why.gradients import explain_sum
from .why.sources import explain_received

#: The metadata key under which a scaled loss's node keeps its scaler's waiting faults.
SCALED = "torchseterr scaler"
_SAME_SHAPE = ("threshold", "where", "masked_fill", "to_copy", "clone", "alias")


class Flow:
    def __init__(self, graph: Graph, policy: Policy, site: Site, outer: "Flow | None") -> None:
        self.graph, self.policy, self.site, self.outer = graph, policy, site, outer
        self.edges: dict[tuple[Node, int], marks.Marks] = {}
        #: Every fault that was born in this pass.
        self.born: list[Origin] = []
        #: How a non-finite loss was dealt with.
        self.loss: Origin | None = outer.loss if outer else None

    @property
    def is_tainted(self) -> bool:
        return bool(self.edges) or (self.outer is not None and self.outer.is_tainted)

    @cached_property
    def waiting(self) -> list[Fault] | None:
        """Under a `GradScaler`, the faults that wait for its `update`."""
        if self.outer:
            return self.outer.waiting
        return next((n.metadata[SCALED] for n in self.graph.nodes if SCALED in n.metadata), None)

    def arriving(self, node: Node, slot: int, value: Value | None) -> marks.Marks:
        """The origins of the bad elements in a gradient that has reached `node`."""
        if value is None or value.finite:
            return {}
        found: marks.Marks = {}
        for origin, mask in [*self.edges.get((node, slot), {}).items(), *value.marks.items()]:
            exact = mask.shape == value.raw.shape and not value.stand_in
            if some(part := mask & value.bad if exact else value.bad):
                marks.add(found, origin, part)
        if some(rest := _without(value.bad, found)):
            marks.add(found, self._born_on_the_way(node, slot, value, rest), rest)
        self.edges[node, slot] = found
        return found

    def node_ran(self, run: NodeRun) -> list[Fault]:
        """Passes the origins on from a node's inputs to its outputs, and finds new ones."""
        node = run.node
        incoming = [self.arriving(node, slot, value) for slot, value in enumerate(run.inputs)]
        key = key_of_node(node.name())
        elementwise = len(run.inputs) == 1 and (key in _SAME_SHAPE or is_elementwise(key))
        run.note = self.graph.note(node)
        causes = [
            (origin, some(mask & value.nan), mask)
            for value, found in zip(run.inputs, incoming, strict=True)
            for origin, mask in found.items()
            if value
        ]
        for origin, is_nan, touched in run.note.taints if run.note else ():
            if (now := origin.now()) and not now.held:  # a held one was forgiven, or is not due
                causes.append((now, is_nan, touched))  # type: ignore[arg-type]

        due: list[Fault] = []
        for (child, slot), output in zip(node.next_functions, run.outputs, strict=False):
            if output is None or child is None:
                continue
            if self.policy.actions["under"] != "ignore":
                due += holds.release(find_underflow(run, output, self.policy, self._site_of(run)))
            if output.finite:
                continue
            found = {o: m for o, m in output.marks.items() if o is not SENTINEL}
            new = _without(output.bad, found)
            for origin, is_nan, mask in causes:
                exact = elementwise and mask is not None and mask.shape == output.raw.shape
                reached = (
                    output.bad & mask.to(output.raw.device)
                    if exact and not output.stand_in
                    else output.bad
                )
                marks.add(found, origin, reached)
                covered = is_nan or origin.level >= strictness(self.policy.actions["invalid"])
                new = new & ~(reached if covered else reached & ~output.nan)
            if some(new):
                for origin, mask in self._births(run, output, new):
                    marks.add(found, origin, mask)
            edge = self.edges.setdefault((child, slot), {})
            for origin, mask in found.items():
                if origin in edge and edge[origin].shape != mask.shape:  # sparse, or a stand-in
                    mask = torch.any(edge.pop(origin)) | torch.any(mask)
                marks.add(edge, origin, mask)
            output.mark(found)  # for the hooks and Python nodes that see it next
        return due

    def accumulating(self, node: Node, incoming: Value, existing: Value | None) -> list[Origin]:
        """The origins of what will be bad in a leaf's `.grad` once `incoming` is added."""
        origins = list(self.arriving(node, 0, incoming))
        if existing is None:
            return origins
        origins += existing.marks
        if existing.raw.shape == incoming.raw.shape and not incoming.stand_in:
            total = replace(existing, name="result", raw=existing.data + incoming.data)
            if some(new := total.bad & ~existing.bad & ~incoming.bad):
                origins.append(self.sum_overflowed(node, total, new, [existing, incoming]))
        return origins

    def deliver(self, origins: Sequence[Origin]) -> list[Fault]:
        if self.waiting is None:
            return holds.release(origins)
        for origin in origins:
            if origin.held and origin.fault:
                self.waiting.append(origin.fault)
                origin.level, origin.fault = ALLOWED, None
        return []

    def unseen(self, node: Node, value: Value) -> Origin:
        """A `.grad` that no hook saw go bad: another rank's doing, or compiled autograd's."""
        category = "nan" if some(value.nan) else "inf"
        if not is_distributed():
            return self._originate(
                category, "compiled autograd", node, lambda: located(value, value.bad)
            )
        details = lambda: {**located(value, value.bad), **explain_received()}  # noqa: E731
        return self._originate(category, "all_reduce", node, details)

    def sum_overflowed(self, node: Node, total: Value, new: Tensor, terms: list[Value]) -> Origin:
        def details() -> dict[str, Any]:
            operands = tuple(term.summary() for term in terms)
            return {**located(total, new), "operands": operands, **explain_sum(total, new, terms)}

        return self._originate("over", "gradient accumulation", node, details)

    def finish(self) -> None:
        """What was never delivered as a gradient may still be used as something else."""
        for origin in self.born:
            if self.outer:
                self.outer.born.append(origin)
            elif origin.held and origin.fault:
                origin.until, origin.fault.forgiven = Until.USE, True
                if marks.is_in_use(origin) and self.waiting is not None:
                    self.deliver([origin])

    def _born_on_the_way(self, node: Node, slot: int, value: Value, new: Tensor) -> Origin:
        if self.graph.terms(node, slot) > 1:
            return self.sum_overflowed(node, value, new, [])
        if self.outer and self.outer.is_tainted:
            return KNOWN[IGNORED]
        category = "nan" if some(new & value.nan) else "inf"
        why = "the gradient was like this when backward, or a hook, handed it over"
        details = lambda: {**located(value, new), "why": why}  # noqa: E731
        return self._originate(category, "torch.autograd.backward", None, details)

    def _originate(
        self, category: str, name: str, node: Node | None, details: Callable[[], dict[str, Any]]
    ) -> Origin:
        site = self.site
        if isinstance(node, AccumulateGrad):
            if owner := owner_of_parameter(node.variable):
                site = Site(site.frames, owner[0])
        elif node:  # a view has no note, and then a call that used it has to do
            notes = map(self.graph.note, [node, *self.graph.consumers(node)])
            site = next((note.site for note in notes if note), site)
        fields = lambda: {"op": name, "phase": "backward", **details()}  # noqa: E731
        origin = originate(category, name, site, self.policy, Until.DELIVERY, fields)
        self.born.append(origin)
        return origin

    def _site_of(self, run: NodeRun) -> Site:
        return run.note.site if run.note else run.written_site(self.site)

    def _births(self, run: NodeRun, output: Value, new: Tensor) -> list[tuple[Origin, Tensor]]:
        if (
            self.loss
            and run.saw_non_finite
            and self.loss.level >= strictness(self.policy.actions["invalid"])
        ):
            return [(self.loss, new)]
        policy = self.policy
        if run.note and run.note.allow:
            policy = replace(policy, allow=policy.allow + run.note.allow)
        births = find_births(run, output, new, policy, self._site_of(run), self.graph)
        self.born += [origin for origin, _ in births]
        return births


def _without(mask: Tensor, found: marks.Marks) -> Tensor:
    for each in found.values():
        mask = mask & ~each
    return mask
