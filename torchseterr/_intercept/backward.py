"""One backward pass: hooks on the nodes that can spoil a gradient, and on all after a hit."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import _torch_private as private
from .._actions import collector, report
from .._judge.backlog import backlog, value_of
from .._judge.birth import is_distributed
from .._judge.fault import Fault, Origin
from .._judge.gradients import Flow
from .._judge.graph import Graph
from .._judge.nodes import NodeRun
from .._judge.notes import NOTE, Note
from .._judge.value import Value
from .._nansafe.gradients import protect
from .._ops import rows
from .._ops.limits import limits
from .._ops.names import key_of_node
from .._policy import scopes
from .._policy.settings import Policy
from .._screen.contents import is_plain
from .._screen.immediate import all_finite, is_finite, magnitude
from .._site.site import here
from .losses import check_loss
from .mode import Checker, checker_in_place, place_checker

Gradients = Sequence[Tensor | None]

_running: ContextVar["Pass | None"] = ContextVar("torchseterr backward", default=None)


@cache
def _is_quiet(kind: type) -> bool:
    name = kind.__name__
    built_in = not issubclass(kind, private.PythonNode) and name.count("Backward") == 1
    return built_in and key_of_node(name) in rows.QUIET_NODES


class Pass:
    def __init__(
        self,
        roots: Sequence[Any],
        inputs: Sequence[Any],
        policy: Policy,
        accumulates: bool,
        creates_graph: bool,
    ) -> None:
        self.roots, self.inputs, self.policy = roots, inputs, policy
        self.accumulates, self.creates_graph = accumulates, creates_graph
        self.outer = _running.get() if private.graph_task() != -1 else None
        self.collector = self.outer.collector if self.outer else collector()
        self.backlog = None
        if policy.deferred and not policy.thorough:
            self.backlog = self.outer and self.outer.backlog or backlog()
        with private.no_torch_function():
            nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
            self.graph = Graph(node for node in nodes if node is not None)
        self.flow = Flow(self.graph, policy, here(), self.outer and self.outer.flow)
        self.thread, self.task = threading.get_ident(), -1
        self.handles: list[Any] = []
        self.hooked: set[Node] = set()
        #: The origins of what is bad in each leaf's `.grad`.
        self.spoiled: dict[Node, list[Origin]] = {}
        self.passed_on: list[tuple[ref[Tensor], list[Origin]]] = []
        self.sequence = private.next_sequence_number()

    def run(self, engine: Callable[[], Any]) -> Any:
        token = _running.set(self)
        try:
            if self.policy.checking and not self.outer:
                self._check_losses()
            with private.no_torch_function():
                self._hook()
            # The mode stays on, for hooks, hand-written backwards and recomputed forwards.
            with checker_in_place(Checker(self)):
                gradients = engine()
            if self.policy.checking:
                with private.no_torch_function():
                    self._check_delivered(gradients)
            return gradients
        finally:
            _running.reset(token)
            for handle in self.handles:
                handle.remove()
            self.handles.clear()
            if self.spoiled or self.flow.born:
                with private.unobserved():
                    self._mark_grads()
                    self.flow.finish()

    def adopt_thread(self) -> None:
        """Context variables do not reach the engine's own threads, so each is told once."""
        if _running.get() is not self and threading.get_ident() != self.thread:
            scopes.adopt(self.policy)
            _running.set(self)

    def follow(self, origins: list[Origin]) -> None:
        """Python code has made or met a bad value, which any node may now pass on."""
        self.flow.born += origins
        self._hook_all()

    # Hooks

    def _hook(self) -> None:
        if private.compiled_autograd_is_on():  # it would trace the hooks
            return
        if self.policy.nansafe:
            self.handles += filter(None, map(protect, self.graph.nodes))
        if not self.policy.checking:
            return
        if self.backlog or self.creates_graph:
            self._hook_all()
            return
        # The engine's sum at a join, or the caller's gradient at a root, is seen by no other node.
        exposed = self.graph.joins | self.graph.roots
        for node in self.graph.nodes:
            if type(node) is private.AccumulateGrad:
                leaf = node.variable  # type: ignore[attr-defined]
                if node in exposed or leaf.grad is not None or private.has_tensor_hooks(leaf):
                    self._hook_node(node)
            elif node in exposed or not _is_quiet(type(node)):
                self._hook_node(node)

    def _hook_all(self) -> None:
        if len(self.hooked) < len(self.graph.nodes) and not private.compiled_autograd_is_on():
            for node in self.graph.nodes - self.hooked:
                self._hook_node(node)

    def _hook_node(self, node: Node) -> None:
        self.hooked.add(node)
        if type(node) is private.AccumulateGrad:
            self.handles.append(node.register_prehook(self._before_leaf))
            return
        self.handles.append(node.register_hook(self._after_node))
        if isinstance(node, private.PythonNode):
            self.handles.append(node.register_prehook(self._before_python_node))

    def _is_mine(self) -> bool:
        """Leaves are shared with nested passes and with other threads. A root's hook comes first."""
        if self.task == -1:
            self.task = private.graph_task()
        return self.task == private.graph_task()

    def _after_node(self, outputs: Gradients, inputs: Gradients) -> None:
        if self.task == -1:
            self._is_mine()
        with private.no_torch_function():
            if self.creates_graph:
                self._note_new_nodes(outputs)
            if self.policy.ordinary:
                previous = None
                for gradient in outputs:
                    if gradient is not None and gradient is not previous and not is_finite(gradient):
                        break
                    previous = gradient
                else:
                    return
            node, count = private.running_node(), len(outputs)
            plain = not private.in_transform() and all(g is None or is_plain(g) for g in inputs)

            def judge(values: list[Value | None]) -> list[Fault]:
                late = self.backlog is not None
                return self.flow.node_ran(NodeRun(node, values[count:], values[:count], plain, late))

            names = ["result"] * count + ["grad"] * len(inputs)
            self._judge([*outputs, *inputs], names, judge, always=self.policy.thorough)

    def _before_python_node(self, inputs: Gradients) -> None:
        self._is_mine()
        self.adopt_thread()
        node = private.running_node()
        if private.is_compiled_node(node):
            place_checker(None)  # generated code is not ours to check; the engine puts it back

        def mark(values: list[Value | None]) -> list[Fault]:
            for slot, value in enumerate(values):
                if value and not value.finite:
                    value.mark(self.flow.arriving(node, slot, value))
            return []

        with private.no_torch_function():
            self._judge(inputs, ["grad"] * len(inputs), mark)

    def _before_leaf(self, inputs: Gradients) -> None:
        if inputs[0] is None or not self._is_mine():
            return
        node = private.running_node()
        with private.no_torch_function():
            incoming, leaf = inputs[0], node.variable  # type: ignore[attr-defined]
            existing = leaf.grad
            if self.backlog and existing is not None:
                self.handles.append(node.register_hook(self._sum_checker(node, incoming, existing)))
            large = (
                existing is not None
                and not self.backlog
                and not magnitude(existing) + magnitude(incoming) < limits(existing.dtype)[1]
            )
            # A nested pass hands its inputs' gradients on to the outer one.
            final = not self.outer or isinstance(leaf, torch.nn.Parameter)

            def judge(values: list[Value | None]) -> list[Fault]:
                if values[0] is None:
                    return []
                origins = self.flow.accumulating(node, values[0], values[1])
                due = self.flow.deliver(origins) if final else []
                if origins and (self.collector is not None or all(f.action != "raise" for f in due)):
                    self.spoiled[node] = origins
                    values[0].mark({now: values[0].bad for o in origins if (now := o.now())})
                    if not self.backlog:
                        self.handles.append(node.register_hook(lambda *_: self._mark_grad(node)))
                return due

            self._judge([incoming, existing], ["grad", ".grad"], judge, always=large, screened=bool(existing is not None and not self.backlog))

    def _sum_checker(self, node: Node, incoming: Tensor, existing: Tensor) -> Callable[..., None]:
        """Deferred, an overflow in `.grad` can be seen only once it is there."""
        assert self.backlog
        with private.unobserved():
            terms = [self.backlog.screen(incoming), self.backlog.screen(existing)]

        def judge(values: list[Value | None]) -> list[Fault]:
            if not values[0] or not all(term and term.is_finite for term in terms):
                return []
            self.spoiled[node] = [self.flow.sum_overflowed(node, values[0], values[0].bad, [])]
            return self.flow.deliver(self.spoiled[node])

        return lambda *_: self._judge([node.variable.grad], ["result"], judge)  # type: ignore[attr-defined]

    def _judge(
        self,
        tensors: Gradients,
        names: list[str],
        judge: Callable[[list[Value | None]], list[Fault]],
        *,
        always: bool = False,
        screened: bool = False,
    ) -> None:
        """Runs `judge` if a tensor is bad: now, or at the next drain."""
        if self.backlog:
            with private.unobserved():
                slots = [self.backlog.screen(tensor) for tensor in tensors]
            self.backlog.add(slots, lambda: judge(list(map(value_of, slots, names))))
            due = self.backlog.drain() if self.backlog.is_full else []
        elif always or not (screened or all(t is None or is_finite(t) for t in tensors)):
            self._hook_all()
            with private.unobserved():
                due = judge(list(map(Value.of, tensors, names)))
        else:
            return
        report(due, self.collector)

    def _note_new_nodes(self, outputs: Gradients) -> None:
        """The nodes that a backward makes point at the forward line, for double backward."""
        first, self.sequence = self.sequence, private.next_sequence_number()
        made = [g.grad_fn for g in outputs if g is not None and g.grad_fn is not None]
        if made and (note := self.graph.note(private.running_node())):
            first = first if threading.get_ident() == self.thread else 0  # numbers are per thread
            for node in made:
                node.metadata.setdefault(NOTE, Note(note.op, note.site, first, note.allow, note.taints))

    # Before and after the engine

    def _check_losses(self) -> None:
        for root in self.roots:
            due, origin = check_loss(root, self.policy, self.backlog, lambda: self.flow.waiting is None)
            self.flow.loss = self.flow.loss or origin
            report(due, self.collector)

    def _check_delivered(self, gradients: Gradients) -> None:
        if self.accumulates:
            wanted = [each for each in self.inputs if isinstance(each, Tensor) and each.grad_fn]
            delivered = [(each, each.grad) for each in wanted if each.retains_grad]
        else:
            delivered = list(zip(self.inputs, gradients, strict=True))
        for target, gradient in delivered:
            self._judge([gradient], ["result"], lambda values, t=target: self._deliver(t, values[0]))  # type: ignore[misc]
        if self.outer:
            self.outer.passed_on += self.passed_on
            self.outer.passed_on += [(ref(n.variable), o) for n, o in self.spoiled.items()]  # type: ignore[attr-defined]
            return
        if self.backlog:
            report(self.backlog.drain(), self.collector)
        # Those that a nested pass left in a leaf that turns out to be the user's own.
        late = [o for leaf, origins in self.passed_on if leaf() is not None for o in origins]
        if late:
            report(self.flow.deliver(late), self.collector)
        if self.accumulates and (is_distributed() or private.compiled_autograd_is_on()):
            report(self._changed_behind_us(), self.collector)

    def _deliver(self, target: Any, value: Value | None) -> list[Fault]:
        if isinstance(target, Tensor) and target.grad_fn is None:
            leaves = (n for n in self.graph.nodes if getattr(n, "variable", None) is target)
            node = next(leaves, None)
        else:
            node = target.grad_fn if isinstance(target, Tensor) else target.node
        if node is None or value is None:
            return []
        found = self.flow.arriving(node, target.output_nr, value)
        due = [] if self.outer else self.flow.deliver(list(found))
        value.mark({now: mask for origin, mask in found.items() if (now := origin.now())})
        return due

    def _changed_behind_us(self) -> list[Fault]:
        """DDP's reducer rewrites the gradients after every hook has run."""
        with private.unobserved():
            leaves = [n for n in self.graph.nodes if type(n) is private.AccumulateGrad]
            grads = {n: g for n in leaves if (g := n.variable.grad) is not None}  # type: ignore[attr-defined]
            if all_finite(list(grads.values())):
                return []
            origins = [origin for each in self.spoiled.values() for origin in each]
            due: list[Fault] = []
            for node, grad in grads.items():
                if (value := Value.of(grad, "result")) and not value.finite and not value.marks:
                    if not origins:
                        origins = [self.flow.received(node, value)]
                        due = self.flow.deliver(origins)
                    self.spoiled.setdefault(node, origins)
            return due

    def _mark_grad(self, node: Node) -> None:
        with private.unobserved():
            if value := Value.of(node.variable.grad, ""):  # type: ignore[attr-defined]
                value.mark({now: value.bad for o in self.spoiled[node] if (now := o.now())})

    def _mark_grads(self) -> None:
        for node in self.spoiled:
            self._mark_grad(node)
