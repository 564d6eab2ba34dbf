"""The state of one backward pass, which its hooks and the calls made inside it share."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import ref

from torch import Tensor

from .. import _torch_private as private
from .._actions import COLLECTED, report
from .._judge.backlog import BORROWED, backlog, value_of
from .._judge.fault import Fault, Origin
from .._judge.gradients import Flow
from .._judge.graph import Graph
from .._judge.value import Value
from .._policy import scopes
from .._policy.settings import Policy
from .._site.site import here

Gradients = Sequence[Tensor | None]
Judge = Callable[[list[Value | None]], list[Fault]]

#: Weak, because the engine's threads would keep their last graph alive.
RUNNING: ContextVar[Callable[[], "Pass | None"]] = ContextVar(
    "torchseterr pass", default=lambda: None
)


class Pass:
    def __init__(self, roots: Sequence[Any], policy: Policy) -> None:
        self.policy = policy
        self.outer: Pass | None = RUNNING.get()() if private.graph_task() != -1 else None
        self.collected, self.backlog = COLLECTED.get(), backlog() if policy.defers else None
        nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
        self.graph = Graph(node for node in nodes if node is not None)
        self.flow: Flow = Flow(self.graph, policy, here(), self.outer.flow if self.outer else None)
        self.thread, self.task = threading.get_ident(), -1
        self._adopted: list[scopes.Scope] = []
        self.handles: list[Any] = []
        #: Puts hooks on the nodes that were left without, while the pass runs.
        self.hook_all: Callable[[], None] | None = None
        #: Leaves in which a nested pass has left a bad gradient, and its origins.
        self.passed_on: list[tuple[ref[Tensor], list[Origin]]] = []

    def release_threads(self) -> None:
        """The engine's threads outlive the pass, and must not go on under its policy."""
        for scope in self._adopted:
            scope.policy = Policy()

    def adopt_thread(self) -> None:
        """Context variables do not reach the engine's own threads, so each is told once."""
        if threading.get_ident() != self.thread and RUNNING.get()() is not self:
            self._adopted.append(scopes.adopt(self.policy))
            COLLECTED.set(self.collected)
            BORROWED.set(self.backlog)
            RUNNING.set(ref(self))

    def owns_task(self) -> bool:
        """Leaves are shared with nested passes and other threads. A root's hook comes first."""
        if self.task == -1:
            self.task = private.graph_task()
        return self.task == private.graph_task()

    def follow(self, origins: list[Origin]) -> None:
        """A bad value is about, which any node may now pass on."""
        self.flow.born += origins
        if self.hook_all:
            self.hook_all()

    def examine(self, tensors: Gradients, names: list[str], judge: Judge) -> None:
        """Runs `judge` on the tensors: now, or if one turns out bad at the next drain."""
        self.adopt_thread()
        if self.backlog:
            with private.unobserved():
                slots = [self.backlog.screen(tensor) for tensor in tensors]
            self.backlog.add(slots, lambda: judge(list(map(value_of, slots, names))))
            due = self.backlog.drain() if self.backlog.is_full else []
        else:
            self.follow([])
            with private.unobserved():
                due = judge(list(map(Value.of, tensors, names)))
        report(due)
