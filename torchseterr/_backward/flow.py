"""Follows bad gradients along a graph's edges. A fault counts once one is delivered."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._core import holds, marks, steps
from .._core.births import Details, arrived_as, described, located, originate
from .._core.contents import computable
from .._core.graph import Cause, Graph
from .._core.node_run import NodeRun
from .._core.origins import (
    ALLOWED,
    FROM_UNIT,
    IGNORED,
    KNOWN,
    SENTINEL,
    Fault,
    Origin,
    Until,
)
from .._core.parts import some
from .._core.steps import is_distributed
from .._core.value import Value, without
from .._explain.arrivals import explain_received
from .._explain.backward import explain_sum
from .._explain.wording import because
from .._ops import rows
from .._ops.names import key_of_node
from .._ops.table import is_elementwise
from .._policy.settings import Policy
from .._site.modules import owner_of_parameter
from .._site.site import Site
from .._torch_private import AccumulateGrad, Node
from .verdict import find_births, find_underflow


class Flow:
    def __init__(
        self, graph: Graph, owned: Container[Node], policy: Policy, site: Site, outer: "Flow | None"
    ) -> None:
        """`owned` are the nodes that units have made."""
        self.graph, self.owned, self.policy, self.site, self.outer = (
            graph,
            owned,
            policy,
            site,
            outer,
        )
        #: The origins of the bad elements that are on their way to each input of a node.
        self.edges: dict[tuple[Node, int], marks.Marks] = {}
        #: Every fault that was born in this pass.
        self.born: list[Origin] = []
        #: How a non-finite loss was dealt with.
        self.loss: Origin | None = outer.loss if outer else None
        #: Under a `GradScaler`, the faults that wait for its `update`.
        self.waiting: list[Fault] | None = outer.waiting if outer else None

    @property
    def origin_of_bad_gradients(self) -> Origin | None:
        """What to put a bad gradient down to, when it is met with no mark on it."""
        if self.owned:
            return FROM_UNIT
        if self.edges:
            return KNOWN[IGNORED]
        return self.outer.origin_of_bad_gradients if self.outer else None

    def arriving(self, node: Node, slot: int, value: Value | None) -> marks.Marks:
        """The origins of the bad elements in a gradient that has reached `node`."""
        if value is None or value.finite:
            return {}
        found: marks.Marks = {}
        for origin, mask in [*self.edges.get((node, slot), {}).items(), *value.marks.items()]:
            exact = mask.shape == value.raw.shape and mask.device == value.raw.device
            if some(part := mask & value.bad if exact else value.bad):
                marks.add(found, origin, part)
        if some(rest := without(value.bad, found)):
            marks.add(found, self._born_on_the_way(node, slot, value, rest), rest)
        self.edges[node, slot] = found
        return found

    def node_ran(self, run: NodeRun) -> list[Fault]:
        """Passes the origins on from a node's inputs to its outputs, and finds new ones."""
        node = run.node
        run.note = self.graph.note(node)
        causes = self._causes(run)
        key = key_of_node(node.name())
        keeps_places = len(run.inputs) == 1 and (
            key in rows.SAME_PLACE_NODES or is_elementwise(key)
        )
        due: list[Fault] = []
        for (child, slot), output in zip(node.next_functions, run.outputs, strict=False):
            if output is None or child is None:
                continue
            if self.policy.thorough:
                due += holds.release(find_underflow(run, output, self.policy, self._site_of(run)))
            if output.finite:
                continue
            found = {o: m for o, m in output.marks.items() if o is not SENTINEL}
            new = without(output.bad, found)
            for origin, is_nan, mask in causes:
                reached = output.bad
                if (
                    keeps_places
                    and mask is not None
                    and mask.shape == output.raw.shape
                    and not output.whole
                ):
                    reached = reached & mask.to(reached.device)
                marks.add(found, origin, reached)
                explains_nan = origin.explains_nan(self.policy, is_nan=is_nan)
                new = new & ~(reached if explains_nan else reached & ~output.nan)
            for origin, mask in self._births(run, output, new) if some(new) else ():
                marks.add(found, origin, mask)
            self._send(child, slot, found)
            output.mark(found)  # for the hooks and Python nodes that see it next
        return due

    def _causes(self, run: NodeRun) -> list[Cause]:
        """The known bad values in the node's gradients and in its forward call."""
        causes = []
        for slot, value in enumerate(run.inputs):
            found = self.arriving(run.node, slot, value)
            if value and found:
                causes += [
                    Cause(origin, some(mask & value.nan), mask) for origin, mask in found.items()
                ]
                # The masks of all the edges of a spoiled graph would fill the memory.
                self.edges[run.node, slot] = dict.fromkeys(found, torch.tensor(True))
        for origin, is_nan, touched in run.note.causes if run.note else ():
            if (now := origin.now()) and not now.held:  # a held one was forgiven, or is not due
                causes.append(Cause(now, is_nan, touched))
        return causes

    def _send(self, node: Node, slot: int, found: marks.Marks) -> None:
        edge = self.edges.setdefault((node, slot), {})
        for origin, mask in found.items():
            if origin in edge and edge[origin].shape != mask.shape:  # sparse
                mask = torch.any(edge.pop(origin)) | torch.any(mask)
            marks.add(edge, origin, mask)

    def accumulating(self, node: Node, incoming: Value, existing: Value | None) -> list[Origin]:
        """The origins of what will be bad in a leaf's `.grad` once `incoming` is added."""
        origins = list(self.arriving(node, 0, incoming))
        if existing is None:
            return origins
        origins += existing.marks
        if existing.shape == incoming.shape:
            total = Value(
                "result", computable(existing.numbers) + computable(incoming.numbers)
            ).condensed()
            if some(new := total.bad & ~existing.bad & ~incoming.bad):
                origins.append(self._sum_overflowed(node, total, new, [existing, incoming]))
        return origins

    def deliver(self, origins: Sequence[Origin]) -> list[Fault]:
        """The faults to report, now that bad gradients of these origins are leaving the pass."""
        if self.waiting is None:
            steps.progress().add_harm([origin for origin in origins if origin is not FROM_UNIT])
            return holds.release(origins)
        for origin in origins:
            if origin.held and origin.fault:
                self.waiting.append(origin.fault)
                origin.level, origin.fault = ALLOWED, None
        return []

    def unseen(self, leaf: Node | None, value: Value) -> Origin:
        """For a `.grad` that neither a hook nor a replay has seen go bad."""
        name, why = "compiled autograd", because("no hook can watch the nodes that it runs")
        if is_distributed():
            name, why = "all_reduce", explain_received()
        elif self.owned:
            name = "gradient accumulation"
            why = because(
                "this pass's own gradients are finite, so .grad was bad before it, "
                "or their sum overflowed"
            )
        return self._originate(
            arrived_as(value), name, leaf, lambda: located(value, value.bad) | why
        )

    def _sum_overflowed(self, node: Node, total: Value, new: Tensor, terms: list[Value]) -> Origin:
        def details() -> Details:
            return {**located(total, new), **described(terms), **explain_sum(total, new, terms)}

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
        if self.owned and self._may_come_from_a_unit(node):
            return FROM_UNIT
        if self.graph.terms(node, slot) > 1:
            return self._sum_overflowed(node, value, new, [])
        if self.outer and (origin := self.outer.origin_of_bad_gradients):
            return origin
        why = because("the gradient was like this when backward, or a hook, handed it over")
        category = "nan" if some(new & value.nan) else "inf"
        return self._originate(
            category, "torch.autograd.backward", None, lambda: located(value, new) | why
        )

    def _may_come_from_a_unit(self, node: Node) -> bool:
        """Whether a unit feeds the node, directly or through nodes that get no hook."""
        pending, seen = [node], {node}
        while pending:
            for consumer in set(self.graph.consumers(pending.pop())) - seen:
                if consumer in self.owned:
                    return True
                if key_of_node(consumer.name()) in rows.QUIET_NODES:
                    seen.add(consumer)
                    pending.append(consumer)
        return False

    def _originate(
        self, category: str, name: str, node: Node | None, details: Callable[[], Details]
    ) -> Origin:
        site = self.site
        if isinstance(node, AccumulateGrad):
            if owner := owner_of_parameter(node.variable):
                site = Site(site.frames, owner[0])
        elif node:  # a view has no note, and then a call that used it has to do
            notes = map(self.graph.note, [node, *self.graph.consumers(node)])
            site = next((note.site for note in notes if note), site)
        named: Details = {"op": name, "phase": "backward"}
        origin = originate(
            category, name, site, self.policy, Until.DELIVERY, lambda: named | details()
        )
        self.born.append(origin)
        return origin

    def _site_of(self, run: NodeRun) -> Site:
        return run.note.site if run.note else run.written_site(self.site)

    def _births(self, run: NodeRun, output: Value, new: Tensor) -> list[tuple[Origin, Tensor]]:
        if self.loss and run.saw_non_finite and self.loss.explains_nan(self.policy):
            return [(self.loss, new)]
        policy = self.policy
        if run.note and run.note.allow:
            policy = replace(policy, allow=policy.allow + run.note.allow)
        births = find_births(run, output, new, policy, self._site_of(run), self.graph)
        self.born += [origin for origin, _ in births]
        return births
