"""What a forward call leaves on its autograd node, for a backward fault to point at."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._ops.table import Op
from .._policy.allowlist import Rule
from .._policy.settings import Policy
from .._site.site import Site
from .._torch_private import Node, sequence_number
from .fault import Origin, Reproduction
from .value import Value

NOTE = "torchseterr"


class Taint(NamedTuple):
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
    taints: Sequence[Taint] = ()
    kept: Reproduction | None = None
    #: For a compiled graph: finds where a bad gradient was born, given the incoming ones.
    replay: Callable[[list[Any], Value, Policy], Origin] | None = None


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
