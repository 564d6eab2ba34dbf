"""Where gradients leave backward: into a leaf's `.grad`, or as the result of `grad`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor
from torch.nn import Parameter

from .. import _torch_private as private
from .._actions import report
from .._judge.birth import is_distributed
from .._judge.fault import Fault, Origin
from .._judge.value import Value
from .._ops.limits import limits
from .._screen.immediate import all_finite, is_finite, magnitude
from .._torch_private import AccumulateGrad, Node
from .passes import Gradients, Pass


class Delivery:
    def __init__(self, backward: Pass) -> None:
        self.backward, self.flow = backward, backward.flow
        #: The origins of what is bad in each leaf's `.grad`.
        self.spoiled: dict[Node, list[Origin]] = {}

    def before_leaf(self, inputs: Gradients) -> None:
        """An error raised here leaves `.grad` as it was."""
        backward, (incoming,) = self.backward, inputs
        if incoming is None or not backward.owns_task():
            return
        node = private.running_node()
        with private.no_torch_function():
            existing = node.variable.grad
            if backward.backlog:
                if existing is not None:
                    backward.handles.append(node.register_hook(self._sum_check(node, incoming)))
            elif existing is None:
                if is_finite(incoming):
                    return
            elif magnitude(existing) + magnitude(incoming) < limits(existing.dtype)[1]:
                return
            backward.examine(
                [incoming, existing], ["grad", ".grad"], partial(self._accumulating, node)
            )

    def _accumulating(self, node: Node, values: list[Value | None]) -> list[Fault]:
        backward, (incoming, existing) = self.backward, values
        if incoming is None or not (origins := self.flow.accumulating(node, incoming, existing)):
            return []
        # A nested pass hands its inputs' gradients on to the outer one.
        final = not backward.outer or isinstance(node.variable, Parameter)
        due = self.flow.deliver(origins) if final else []
        if backward.collected is not None or all(fault.action != "raise" for fault in due):
            self.spoiled[node] = origins
            incoming.mark_bad(origins)
            if not backward.backlog:
                backward.handles.append(node.register_hook(lambda *_: self._mark_grad(node)))
        return due

    def _sum_check(self, node: Node, incoming: Tensor) -> Callable[..., None]:
        """Deferred, an overflow in `.grad` can be seen only once it is there."""
        assert self.backward.backlog
        with private.unobserved():
            terms = list(map(self.backward.backlog.screen, (incoming, node.variable.grad)))

        def judge(values: list[Value | None]) -> list[Fault]:
            if not values[0] or not all(term and term.is_finite for term in terms):
                return []
            self.spoiled[node] = [self.flow.sum_overflowed(node, values[0], values[0].bad, [])]
            return self.flow.deliver(self.spoiled[node])

        return lambda *_: self.backward.examine([node.variable.grad], ["result"], judge)

    def after_engine(self, inputs: Sequence[Any], gradients: Gradients | None) -> None:
        """`gradients` are those of `inputs`, or `None` if the pass has accumulated them."""
        backward = self.backward
        for position, target in enumerate(inputs):
            if gradients is not None:
                gradient = gradients[position]
            else:
                gradient = (
                    target.grad if isinstance(target, Tensor) and target.retains_grad else None
                )
            if gradient is not None and (backward.backlog or not is_finite(gradient)):
                backward.examine([gradient], ["result"], partial(self._returning, target))
        if backward.outer:
            leaves = [(ref(node.variable), origins) for node, origins in self.spoiled.items()]
            backward.outer.passed_on += backward.passed_on + leaves
            return
        if backward.backlog:
            report(backward.backlog.drain())
        # A nested pass's leaf that is still alive was no checkpoint's input, but the user's own.
        if late := [o for leaf, each in backward.passed_on if leaf() is not None for o in each]:
            report(self.flow.deliver(late))
        if gradients is None and (is_distributed() or private.compiled_autograd_is_on()):
            with private.unobserved():
                due = self._changed_unseen()
            report(due)

    def mark_grads(self) -> None:
        for node in self.spoiled:
            self._mark_grad(node)

    def _returning(self, target: Any, values: list[Value | None]) -> list[Fault]:
        node = target.grad_fn if isinstance(target, Tensor) else target.node
        node = node or next((each for each in self._leaves() if each.variable is target), None)
        if node is None or values[0] is None:
            return []
        origins = list(self.flow.arriving(node, target.output_nr, values[0]))
        due = [] if self.backward.outer else self.flow.deliver(origins)
        values[0].mark_bad(origins)
        return due

    def _changed_unseen(self) -> list[Fault]:
        """DDP's reducer rewrites the gradients after every hook has run."""
        grads = {node: grad for node in self._leaves() if (grad := node.variable.grad) is not None}
        if all_finite(list(grads.values()), one_read=self.backward.policy.defers):
            return []
        origins = [origin for each in self.spoiled.values() for origin in each]
        due: list[Fault] = []
        for node, grad in grads.items():
            if (value := Value.of(grad, "result")) and not value.finite and not value.marks:
                if not origins:
                    origins = [self.flow.unseen(node, value)]
                    due = self.flow.deliver(origins)
                self.spoiled.setdefault(node, origins)
        return due

    def _leaves(self) -> list[Node]:
        return [node for node in self.backward.graph.nodes if type(node) is AccumulateGrad]

    def _mark_grad(self, node: Node) -> None:
        with private.unobserved():
            if value := Value.of(node.variable.grad, ""):
                value.mark_bad(self.spoiled[node])
