"""The state of one backward pass, which its hooks and the calls made inside it share."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _torch_private as private
from .._actions import COLLECTED, report
from .._core import steps
from .._core.graph import Graph
from .._core.origins import ALLOWED, KNOWN, Fault, Origin
from .._core.steps import LENT
from .._core.value import Value
from .._forward.mode import Checker, present_checker
from .._ops.arguments import Args, Kwargs
from .._ops.table import Kind, Op
from .._policy import scopes
from .._policy.settings import Policy
from .._site.site import DISPLACED, here
from .._torch_private import Node
from .flow import Flow
from .units import Units

Gradients = Sequence[Tensor | None]


def _no_pass() -> None:
    return None


#: Weak, because the engine's threads would keep their last graph alive.
RUNNING: ContextVar[Callable[[], "Pass | None"]] = ContextVar("torchseterr pass", default=_no_pass)


class Pass:
    def __init__(self, roots: Sequence[Any], policy: Policy, *, creates_graph: bool) -> None:
        self.policy, now = policy, steps.progress()
        self.outer: Pass | None = running_pass()
        self.graph = graph_of(roots)
        self.units: Units | None = None
        if now.spans and not self.outer and policy.checking:
            self.units = Units(self.graph, now.spans, creates_graph=creates_graph)
        owned = self.units.owners if self.units else {}
        self.flow: Flow = Flow(
            self.graph, owned, policy, here(), self.outer.flow if self.outer else None
        )
        #: A `GradScaler` would cure a bad gradient with a smaller scale, so no node is watched.
        self.is_routine = False
        #: Leaves that no hook watches. Their gradients are screened when the engine has ended.
        self.unwatched: set[Node] = self.units.leaves if self.units and owned else set()
        self.thread, self.task = threading.get_ident(), -1
        # torch keeps a copy of the context alive on its threads. With the caller's own scope in
        # it, that scope would never seem to end. So the pass has a twin, which it turns off.
        self.scope = scopes.Root(policy)
        self._context: list[tuple[ContextVar[Any], object]] = [
            (scopes.SCOPE, self.scope),
            (RUNNING, ref(self)),
            (LENT, now),
            (COLLECTED, COLLECTED.get()),
            (DISPLACED, DISPLACED.get()),
        ]
        self._outside: list[tuple[ContextVar[Any], object]] = []
        self.handles: list[RemovableHandle] = []
        #: Puts hooks on the nodes that were left without, while the pass runs.
        self.hook_all: Callable[[], None] | None = None
        #: Leaves in which a nested pass has left a bad gradient, and its origins.
        self.passed_on: list[tuple[ref[Tensor], list[Origin]]] = []

    def enter(self) -> Checker:
        """Puts this thread under the pass's context, and returns the engine's mode."""
        self._outside = [(variable, variable.get()) for variable, _ in self._context]
        _set_all(self._context)
        return Checker(self, self._detour)

    def leave(self) -> None:
        if self._outside:
            _set_all(self._outside)
        self.scope.policy, self._outside = scopes.OFF, []

    def _detour(self, op: Op, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        self.adopt_thread()
        passes = op.kind is Kind.BACKWARD or self.stands_aside()  # the engine's patch sees that one
        return op.func(*args, **kwargs) if passes else proceed()

    def stands_aside(self) -> bool:
        """Whether the running node's own calls go unchecked, as a checkpoint's in a unit do."""
        node = private.running_node()
        if self.is_routine or (self.units and node in self.units.entries):
            # What is neither a recomputation nor a Python node is one of the program's hooks.
            return torch.is_grad_enabled() or isinstance(node, private.PythonNode)
        return node in self.flow.owned

    def adopt_thread(self) -> None:
        """Context variables do not reach the engine's own threads, so each is told once."""
        if threading.get_ident() != self.thread and RUNNING.get()() is not self:
            _set_all(self._context)

    def owns_task(self) -> bool:
        """Leaves are shared with nested passes and other threads. A root's hook comes first."""
        if self.task == -1:
            self.task = private.graph_task()
        return self.task == private.graph_task()

    @property
    def origin_of_bad_gradients(self) -> Origin | None:
        return KNOWN[ALLOWED] if self.is_routine else self.flow.origin_of_bad_gradients

    def follow(self, origins: list[Origin]) -> None:
        """A bad value is about, which any node may now pass on."""
        self.flow.born += origins
        if self.hook_all:
            self.hook_all()

    def deliver(self, origins: Sequence[Origin]) -> list[Fault]:
        return self.flow.deliver(origins)

    def examine(
        self,
        tensors: Gradients,
        names: list[str],
        judge: Callable[[list[Value | None]], list[Fault]],
    ) -> None:
        """After a hit in a hook."""
        self.adopt_thread()
        self.follow([])
        with private.unobserved():
            due = judge(list(map(Value.of, tensors, names)))
        report(due)


def graph_of(roots: Sequence[Any]) -> Graph:
    """A root is a tensor or a `GradientEdge`."""
    nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    return Graph(node for node in nodes if node is not None)


def running_pass() -> Pass | None:
    return RUNNING.get()() if private.graph_task() != -1 else None


def join_running_pass() -> None:
    """Gives one of the engine's threads the policy of the caller of backward, and no older one."""
    if private.graph_task() == -1:
        return
    checker = present_checker()
    if checker and checker.backward:
        checker.backward.adopt_thread()
    elif scopes.current() is scopes.OFF and RUNNING.get() is not _no_pass:
        _set_all([(scopes.SCOPE, scopes.DEFAULT), (RUNNING, _no_pass)])
        _set_all([(variable, None) for variable in (LENT, COLLECTED, DISPLACED)])


def _set_all(values: Iterable[tuple[ContextVar[Any], object]]) -> None:
    for variable, value in values:
        variable.set(value)
