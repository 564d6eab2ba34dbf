"""Hooks on the nodes that can spoil a gradient, and after a hit on all of them."""

import threading
from functools import cache

from .. import _torch_private as private
from .._actions import contained, is_our_error, warn_unchecked
from .._core.births import Details, brief_faults
from .._core.contents import is_plain
from .._core.graph import NOTE, Note, metadata_of
from .._core.node_run import NodeRun
from .._core.origins import Fault
from .._core.screens import all_finite, has_tiny_values, is_finite, magnitudes
from .._core.value import Value
from .._forward.mode import place_checker
from .._ops import rows
from .._ops.names import key_of_node
from .._torch_private import AccumulateGrad, Node
from .delivery import Delivery
from .passes import Gradients, Pass


@cache
def _quiet_types() -> frozenset[type]:
    named = vars(private.NODE_TYPES).items()
    first_order = ((name, kind) for name, kind in named if name.count("Backward") == 1)
    return frozenset(kind for name, kind in first_order if key_of_node(name) in rows.QUIET_NODES)


def _any_bad(gradients: Gradients) -> bool:
    previous, on_device = None, []  # an addition hands out one gradient twice
    for gradient in gradients:
        if gradient is None or gradient is previous:
            continue
        if not gradient.is_cpu:
            on_device.append(gradient)
        elif not is_finite(gradient):
            return True
        previous = gradient
    return bool(on_device) and not all_finite(on_device)


class NodeHooks:
    def __init__(self, backward: Pass, delivery: Delivery, creates_graph: bool) -> None:
        self.backward, self.delivery, self.creates_graph = backward, delivery, creates_graph
        self.finds_underflow = backward.policy.thorough
        self.hooked: set[Node] = set()
        units = backward.units
        self.watched = units.outside - backward.unwatched if units else backward.graph.nodes
        self.sequence = private.next_sequence_number()

    def attach(self) -> None:
        backward, graph, units = self.backward, self.backward.graph, self.backward.units
        for node in units.entries if units else ():
            backward.handles.append(node.register_prehook(self._before_unit))
        if self.creates_graph:  # which cannot add hooks after a hit
            self.attach_all()
            return
        backward.hook_all = self.attach_all
        # The engine's sum at a join, or the caller's gradient at a root, is seen by no other node.
        exposed, quiet = graph.joins | graph.roots, _quiet_types()
        for node in self.watched:
            if type(node) is AccumulateGrad:
                leaf = node.variable
                if leaf.grad is not None or private.has_tensor_hooks(leaf) or node in exposed:
                    self._attach(node)
            elif type(node) not in quiet or node in exposed:
                self._attach(node)

    def attach_all(self) -> None:
        self.backward.hook_all = None
        for node in self.watched - self.hooked:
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
        try:
            with private.no_torch_function():
                if self.creates_graph:
                    self._note_new_nodes(outputs)
                if _any_bad(outputs) or (self.finds_underflow and self._may_underflow(outputs)):
                    self._examine(private.running_node(), outputs, inputs)
        except Exception as error:
            if not is_our_error(error):
                raise
            warn_unchecked(private.running_node().name(), error)

    def _before_unit(self, inputs: Gradients) -> None:
        backward, node = self.backward, private.running_node()
        if backward.units and backward.owns_task():
            with contained("a unit's backward"), private.no_torch_function():
                backward.units.keep(node, inputs)
                if backward.flow.edges:
                    self._mark_arriving(node, inputs)

    def _examine(self, node: Node, outputs: Gradients, inputs: Gradients) -> None:
        flow, count = self.backward.flow, len(outputs)
        plain = not private.in_transform() and all(g is None or is_plain(g) for g in inputs)

        def judge(values: list[Value | None]) -> list[Fault]:
            run = NodeRun(node, values[count:], values[:count], plain)
            try:
                return flow.node_ran(run)
            except Exception as error:
                details: Details = {"op": node.name(), "phase": "backward"}
                site = run.note.site if run.note else flow.site
                made, given = ([g for g in each if g is not None] for each in (outputs, inputs))
                return brief_faults(error, run.key, details, made, given, site, flow.policy)

        names = ["result"] * count + ["grad"] * len(inputs)
        self.backward.examine([*outputs, *inputs], names, judge)

    def _may_underflow(self, outputs: Gradients) -> bool:
        if type(private.running_node()) in _quiet_types():
            return False
        gradients = [each for each in outputs if each is not None]
        if self.backward.policy.actions["under"] == "ignore":  # `precision` asks only for all zeros
            return 0 in magnitudes(gradients)
        return any(map(has_tiny_values, gradients))

    def _before_python_node(self, inputs: Gradients) -> None:
        backward, node = self.backward, private.running_node()
        backward.owns_task()
        backward.adopt_thread()
        if private.is_compiled_node(node):
            place_checker(None)  # generated code is not ours to check; the engine puts it back
        with contained(node.name()), private.no_torch_function():
            self._mark_arriving(node, inputs)

    def _mark_arriving(self, node: Node, inputs: Gradients) -> None:
        """A Python node's code, or a unit's replay, knows a bad gradient only by its marks."""

        def mark(values: list[Value | None]) -> list[Fault]:
            for slot, value in enumerate(values):
                if value and not value.finite:
                    value.mark(self.backward.flow.arriving(node, slot, value))
            return []

        if _any_bad(inputs):
            self.backward.examine(inputs, ["grad"] * len(inputs), mark)

    def _note_new_nodes(self, outputs: Gradients) -> None:
        """The nodes that a backward makes point at the forward line, for double backward."""
        first, self.sequence = self.sequence, private.next_sequence_number()
        if threading.get_ident() != self.backward.thread:
            first = 0  # sequence numbers are per thread
        made: list[Node] = [g.grad_fn for g in outputs if g is not None and g.grad_fn is not None]
        if made and (note := self.backward.graph.note(private.running_node())):
            inherited = Note(note.op, note.site, first, note.allow, note.causes)
            for node in made:
                metadata_of(node).setdefault(NOTE, inherited)
