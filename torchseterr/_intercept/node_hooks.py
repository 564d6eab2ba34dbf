"""Hooks on the nodes that can spoil a gradient, and after a hit on all of them."""

import threading
from functools import cache

from .. import _torch_private as private
from .._judge.fault import Fault
from .._judge.node_run import NodeRun
from .._judge.notes import NOTE, Note
from .._judge.value import Value
from .._ops import rows
from .._ops.names import key_of_node
from .._screen.contents import is_plain
from .._screen.immediate import has_tiny_values, is_finite
from .._torch_private import AccumulateGrad, Node
from .delivery import Delivery
from .mode import place_checker
from .passes import Gradients, Pass


@cache
def _quiet_types() -> frozenset[type]:
    named = vars(private.NODE_TYPES).items()
    first_order = ((name, kind) for name, kind in named if name.count("Backward") == 1)
    return frozenset(kind for name, kind in first_order if key_of_node(name) in rows.QUIET_NODES)


def _any_bad(gradients: Gradients) -> bool:
    previous = None  # an addition hands out one gradient twice
    for gradient in gradients:
        if gradient is not None and gradient is not previous and not is_finite(gradient):
            return True
        previous = gradient
    return False


class NodeHooks:
    def __init__(self, backward: Pass, delivery: Delivery, creates_graph: bool) -> None:
        self.backward, self.delivery, self.creates_graph = backward, delivery, creates_graph
        self.finds_underflow = backward.policy.actions["under"] != "ignore"
        self.hooked: set[Node] = set()
        self.sequence = private.next_sequence_number()

    def attach(self) -> None:
        graph = self.backward.graph
        if self.backward.backlog or self.creates_graph:  # neither can add hooks after a hit
            self.attach_all()
            return
        self.backward.hook_all = self.attach_all
        # The engine's sum at a join, or the caller's gradient at a root, is seen by no other node.
        exposed, quiet = graph.joins | graph.roots, _quiet_types()
        for node in graph.nodes:
            if type(node) is AccumulateGrad:
                leaf = node.variable
                if leaf.grad is not None or private.has_tensor_hooks(leaf) or node in exposed:
                    self._attach(node)
            elif type(node) not in quiet or node in exposed:
                self._attach(node)

    def attach_all(self) -> None:
        self.backward.hook_all = None
        for node in self.backward.graph.nodes - self.hooked:
            self._attach(node)

    def _attach(self, node: Node) -> None:
        handles = self.backward.handles
        self.hooked.add(node)
        if type(node) is AccumulateGrad:
            handles.append(node.register_prehook(self.delivery.before_leaf))
            return
        handles.append(node.register_hook(self._after_node))
        if isinstance(node, private.PythonNode):
            handles.append(node.register_prehook(self._before_python_node))

    def _after_node(self, outputs: Gradients, inputs: Gradients) -> None:
        backward = self.backward
        if backward.task == -1:
            backward.owns_task()
        with private.no_torch_function():
            if self.creates_graph:
                self._note_new_nodes(outputs)
            if (
                backward.backlog
                or _any_bad(outputs)
                or (self.finds_underflow and self._may_underflow(outputs))
            ):
                self._examine(private.running_node(), outputs, inputs)

    def _examine(self, node: Node, outputs: Gradients, inputs: Gradients) -> None:
        flow, count, late = self.backward.flow, len(outputs), self.backward.backlog is not None
        plain = not (late or private.in_transform()) and all(
            g is None or is_plain(g) for g in inputs
        )

        def judge(values: list[Value | None]) -> list[Fault]:
            return flow.node_ran(NodeRun(node, values[count:], values[:count], plain))

        names = ["result"] * count + ["grad"] * len(inputs)
        self.backward.examine([*outputs, *inputs], names, judge)

    def _may_underflow(self, outputs: Gradients) -> bool:
        if type(private.running_node()) in _quiet_types():
            return False
        return any(gradient is not None and has_tiny_values(gradient) for gradient in outputs)

    def _before_python_node(self, inputs: Gradients) -> None:
        """Its code knows a bad gradient only by the marks on it."""
        backward, flow, node = self.backward, self.backward.flow, private.running_node()
        backward.owns_task()
        backward.adopt_thread()
        if private.is_compiled_node(node):
            place_checker(None)  # generated code is not ours to check; the engine puts it back

        def mark(values: list[Value | None]) -> list[Fault]:
            for slot, value in enumerate(values):
                if value and not value.finite:
                    value.mark(flow.arriving(node, slot, value))
            return []

        with private.no_torch_function():
            if backward.backlog or _any_bad(inputs):
                backward.examine(inputs, ["grad"] * len(inputs), mark)

    def _note_new_nodes(self, outputs: Gradients) -> None:
        """The nodes that a backward makes point at the forward line, for double backward."""
        first, self.sequence = self.sequence, private.next_sequence_number()
        if threading.get_ident() != self.backward.thread:
            first = 0  # sequence numbers are per thread
        made: list[Node] = [g.grad_fn for g in outputs if g is not None and g.grad_fn is not None]
        if made and (note := self.backward.graph.note(private.running_node())):
            inherited = Note(note.op, note.site, first, note.allow, note.taints)
            for node in made:
                node.metadata.setdefault(NOTE, inherited)
