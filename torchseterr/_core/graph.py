"""The autograd graph as backward sees it, and the notes that forward calls leave on its nodes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._cached import cached
from .._ops.table import Op
from .._policy.allowlist import Rule
from .._policy.settings import Policy
from .._site.site import Site
from .._torch_private import Node, sequence_number
from .origins import Origin, Reproduction
from .value import Value

NOTE = "torchseterr"
_CHILDREN = "torchseterr children"
#: A graph with fewer nodes than this cannot be deep enough to exhaust a thread's stack.
_SHALLOW = 1000


def metadata_of(node: Node) -> dict[str, Any]:
    """The node's metadata. Every node that Python has seen in a deep graph must pass through here.

    torch frees a chain of nodes in a loop, but those that have a Python object by recursion, which
    overflows the stack on a long one. So the metadata holds on to the node's children. They are
    then freed with that dictionary, and Python frees nested containers without deep recursion.
    """
    metadata: dict[str, Any] = node.metadata
    metadata[_CHILDREN] = node.next_functions
    return metadata


class Cause(NamedTuple):
    """A known bad value in a forward call, which explains bad gradients in its backward."""

    origin: Origin
    is_nan: bool
    #: The result's elements that it touches; `None` for all.
    mask: Tensor | None


@dataclass(slots=True)
class Note:
    op: Op
    site: Site
    #: The call made the nodes from this sequence number up to the one that holds the note.
    first: int
    allow: tuple[Rule, ...]
    causes: Sequence[Cause] = ()
    #: For a bundle: the call again, with the gradients that have reached its results.
    reproduce: Callable[[], Reproduction | None] | None = None
    #: For a compiled graph's node: finds the origins of its bad outputs, from its own gradients.
    replay: Callable[[list[Tensor | None], Value, Policy], list[Origin]] | None = None


def note_for(node: Node, consumers: Callable[[Node], Iterable[Node]]) -> Note | None:
    """The note of the call that made `node`. Only a call's last node holds it."""
    number, frontier, seen = sequence_number(node), [node], {node}
    while frontier:
        current = frontier.pop(0)
        note = current.metadata.get(NOTE)
        if note is None:
            fresh = [each for each in consumers(current) if each not in seen]
            seen.update(fresh)
            frontier += fresh
        elif note.first <= number <= sequence_number(current):
            return note
    return None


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
        if len(nodes) > _SHALLOW:
            for node in nodes:
                metadata_of(node)

    @cached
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
