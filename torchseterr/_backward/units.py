"""The units in a backward pass. Their nodes get no hooks, and a replay explains a bad gradient."""

from bisect import bisect_left
from collections.abc import Sequence

from torch import Tensor

from .._core.graph import Graph
from .._core.origins import Origin
from .._core.screens import non_finite
from .._core.spans import Replayable, Span
from .._policy.settings import Policy
from .._torch_private import AccumulateGrad, Node, sequence_number


class Units:
    def __init__(self, graph: Graph, spans: list[Span], *, creates_graph: bool) -> None:
        #: For each node that a unit has made, that unit's span.
        self.owners: dict[Node, Span] = {}
        #: From the loss backwards, with the gradients that have reached each one's outputs.
        self.gradients: dict[Span, dict[int, Tensor]] = {}
        #: The spans that this pass has met, those whose unit has gone included.
        self.met: list[Span] = []
        ordered = sorted(graph.nodes, key=sequence_number)
        for span in reversed(spans):
            start, end = (
                bisect_left(ordered, n, key=sequence_number) for n in (span.first, span.end)
            )
            nodes = ordered[start:end]
            self.met += [span] if nodes else []
            if nodes and span.unit:
                self.owners.update(dict.fromkeys(nodes, span))
                self.gradients[span] = {}
            elif not all(map(_is_cast_of_a_leaf, nodes)):  # what is used is not what it returned
                span.demote(False)
        for span in self.gradients if creates_graph else ():
            span.demote(True)  # the next backward will come in through the nodes of this one
        self.outside = graph.nodes.difference(self.owners)
        #: The leaves. A unit may send a bad gradient to any, through nodes that have no hook.
        self.leaves = {node for node in self.outside if type(node) is AccumulateGrad}
        fed = {child for node in self.outside - self.leaves for child, _ in node.next_functions}
        self.entries = self._entries(fed | graph.roots, ordered)

    def _entries(self, fed: set[Node], ordered: list[Node]) -> set[Node]:
        """The nodes through which gradients come into the units."""
        for number in {number for span in self.gradients for number in span.feeders}:
            place = bisect_left(ordered, number, key=sequence_number)
            fed.update(
                node for node in ordered[place : place + 1] if sequence_number(node) == number
            )
        entries = set()
        for node in fed & self.owners.keys():
            span, number = self.owners[node], sequence_number(node)
            if any(number == each for each, _ in span.outputs):
                entries.add(node)
            elif not _is_cast_of_a_leaf(node):
                span.demote(False)
        return entries

    def keep(self, node: Node, gradients: Sequence[Tensor | None]) -> None:
        span, number = self.owners[node], sequence_number(node)
        for slot, gradient in enumerate(gradients):
            if gradient is not None and (number, slot) in span.outputs:
                self.gradients[span][span.outputs[number, slot]] = gradient.detach()

    def replay(self, policy: Policy) -> list[Origin]:
        """The origins of the bad gradients that have come out of the units."""
        origins: list[Origin] = []
        for span, gradients in self.gradients.items():
            is_explained = origins and non_finite(list(gradients.values()))
            if gradients and not is_explained and (unit := span.unit):
                origins += unit.replay_backward(gradients, policy)
        return origins

    def blame(self, leaf: Node | None, graph: Graph) -> Replayable | None:
        """The unit that has sent a gradient to the leaf, or else the first."""
        senders = [self.owners[node] for node in graph.consumers(leaf) if node in self.owners]
        return next((span.unit for span in (*senders, *self.gradients) if span.unit), None)


def _is_cast_of_a_leaf(node: Node) -> bool:
    """Autocast keeps its casts of the weights, so later calls share the first one's nodes."""
    edges = node.next_functions
    return len(edges) == 1 and type(edges[0][0]) is AccumulateGrad and "ToCopy" in node.name()
