"""The autograd graph that one backward pass runs."""

from collections.abc import Iterable
from functools import cached_property

from .._torch_private import Node
from .notes import Note, note_for


class Graph:
    def __init__(self, roots: Iterable[Node]) -> None:
        self.roots = set(roots)
        self.nodes = set(self.roots)
        #: Nodes that get more than one gradient, which the engine may have to add up.
        self.joins: set[Node] = set()
        nodes, joins, pending = self.nodes, self.joins, list(self.roots)
        while pending:
            for child, _ in pending.pop().next_functions:
                if child in nodes:
                    joins.add(child)
                elif child is not None:
                    nodes.add(child)
                    pending.append(child)

    @cached_property
    def _edges_into(self) -> dict[Node, list[tuple[Node, int]]]:
        edges: dict[Node, list[tuple[Node, int]]] = {}
        for node in self.nodes:
            for child, slot in node.next_functions:
                if child is not None:
                    edges.setdefault(child, []).append((node, slot))
        return edges

    def consumers(self, node: Node) -> list[Node]:
        """The nodes that send gradients to `node`."""
        return [consumer for consumer, _ in self._edges_into.get(node, ())]

    def terms(self, node: Node, slot: int) -> int:
        """How many gradients are added up for one input of `node`."""
        inside = sum(each == slot for _, each in self._edges_into.get(node, ()))
        return inside + (node in self.roots)

    def note(self, node: Node) -> Note | None:
        return note_for(node, self.consumers)
