"""The part of the autograd graph that one call of a unit has made."""

from collections.abc import Callable
from functools import partial
from typing import Protocol
from weakref import ref

from torch import Tensor

from .._event import Phase
from .._policy.settings import Policy
from .._torch_private import Node, next_sequence_number, sequence_number
from .graph import metadata_of
from .origins import Origin
from .value import Value


class Replayable(Protocol):
    """What backward needs of a unit's call."""

    def replay_backward(self, gradients: dict[int, Tensor], policy: Policy) -> list[Origin]: ...
    def unexplained(self, value: Value, phase: Phase, policy: Policy) -> Origin: ...


#: A gradient's way into a node: the node's sequence number, and which of its inputs.
Slot = tuple[int, int]
_TOKEN = "torchseterr unit"
#: How many spans stay after their units have gone. Backward may still meet their nodes.
_MAX_HUSKS = 64


class Span:
    """The nodes that are numbered from `first` up to the time when this is made.

    The graph does not own the unit: that holds the call's inputs, from which the outputs can often
    be reached, and Python cannot collect a cycle that runs through a node. Instead the output
    nodes hold a token, and the unit is let go when that token or the model dies.
    """

    def __init__(
        self,
        unit: Replayable,
        model: object,
        first: int,
        inputs: list[Tensor],
        outputs: list[Tensor],
        demote: Callable[[bool], None],
    ) -> None:
        self.first, self.end = first, next_sequence_number()
        #: Stops the model from being a unit. With `True`, it stops its children too.
        self.demote = demote
        #: The nodes that made the inputs, and the position of the output that each slot stands for.
        self.feeders = {sequence_number(t.grad_fn) for t in inputs if t.grad_fn}
        self.outputs: dict[Slot, int] = {}
        token = _Token()
        for position, output in enumerate(outputs):
            node: Node = output.grad_fn
            if node and first <= sequence_number(node) < self.end:
                self.outputs.setdefault((sequence_number(node), output.output_nr), position)
                metadata_of(node)[_TOKEN] = token
        self._held: dict[str, Replayable] = {"unit": unit}
        self._watches = [ref(each, partial(self._held.pop, "unit")) for each in (token, model)]

    @property
    def unit(self) -> Replayable | None:
        return self._held.get("unit")


class _Token:
    pass


def add_span(spans: list[Span], span: Span) -> None:
    spans.append(span)
    if not len(spans) % (2 * _MAX_HUSKS):
        spans[:-_MAX_HUSKS] = [each for each in spans[:-_MAX_HUSKS] if each.unit]
