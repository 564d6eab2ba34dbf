"""Where gradients leave backward: into a leaf's `.grad`, or as the result of `grad`."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor
from torch.nn import Parameter

from .. import _torch_private as private
from .._actions import contained
from .._core import marks, steps
from .._core.graph import Graph
from .._core.origins import ALLOWED, FROM_UNIT, KNOWN, Fault, Origin
from .._core.screens import is_finite, magnitudes, non_finite
from .._core.steps import is_distributed
from .._core.value import Value
from .._ops.limits import limits
from .._site.modules import owner_of_parameter
from .._torch_private import AccumulateGrad, Node
from .passes import Gradients, Pass


class Delivery:
    def __init__(self, backward: Pass) -> None:
        self.backward, self.flow = backward, backward.flow
        #: The origins of what is bad in each leaf's `.grad`, and in each gradient that is returned.
        self.spoiled: dict[Node, list[Origin]] = {}
        self.returned: list[tuple[Tensor, list[Origin]]] = []
        #: The leaves that had a gradient before the pass, and the origins that were known on it.
        self.earlier: dict[Node, list[Origin]] = {}
        #: Every leaf's gradient is screened when the engine has ended, watched or not.
        self.screens_all = False

    def before_leaf(self, inputs: Gradients) -> None:
        """An error raised here leaves `.grad` as it was."""
        backward, (incoming,) = self.backward, inputs
        if incoming is None or not backward.owns_task():
            return
        node = private.running_node()
        with contained("a gradient's accumulation"), private.no_torch_function():
            existing = node.variable.grad
            if existing is None:
                if is_finite(incoming):
                    return
            elif sum(magnitudes([existing, incoming])) < limits(existing.dtype)[1]:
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
        if all(fault.action != "raise" for fault in due):
            self.spoiled[node] = origins
            backward.handles.append(node.register_hook(lambda *_: self._mark_grad(node)))
        return due

    def before_engine(self) -> None:
        backward = self.backward
        # DDP's reducer rewrites the gradients after every hook has run.
        if backward.is_routine or is_distributed() or private.compiled_autograd_is_on():
            self.screens_all = not backward.outer
        if not (self.screens_all or backward.unwatched):
            return
        with private.unobserved():
            for node in self._screened_leaves():
                if (grad := node.variable.grad) is not None:
                    self.earlier[node] = marks.origins_on([grad]) if marks.MARKED else []

    def _screened_leaves(self) -> Iterable[Node]:
        backward = self.backward
        return (
            backward.unwatched.union(leaves_of(backward.graph))
            if self.screens_all
            else backward.unwatched
        )

    def after_engine(self, inputs: Sequence[object], gradients: Gradients | None) -> list[Fault]:
        """`gradients` are those of `inputs`, or `None` if the pass has accumulated them."""
        backward = self.backward
        if not (
            inputs or self.screens_all or backward.unwatched or self.spoiled or backward.passed_on
        ):
            return []
        with private.unobserved():
            self._screen_returned(inputs, gradients)
            if backward.outer:
                leaves = [(ref(node.variable), origins) for node, origins in self.spoiled.items()]
                backward.outer.passed_on += backward.passed_on + leaves
                return []
            unseen = self._screen_leaves(every_leaf=not inputs) if gradients is None else []
        found = [*self.spoiled.values(), *(origins for _, origins in self.returned)]
        # A nested pass's leaf that is still alive was no checkpoint's input, but the user's own.
        found += [origins for leaf, origins in backward.passed_on if leaf() is not None]
        if not found:
            return []
        if unexplained := [origins for origins in found if FROM_UNIT in origins]:
            explanation = self._explain(found, unseen)
            for origins in unexplained:
                origins[:] = [*(each for each in origins if each is not FROM_UNIT), *explanation]
        return self.flow.deliver(list(dict.fromkeys(itertools.chain(*found))))

    def _screen_returned(self, inputs: Sequence[Any], gradients: Gradients | None) -> None:
        if gradients is None:
            gradients = [
                t.grad if isinstance(t, Tensor) and t.retains_grad else None for t in inputs
            ]
        bad = set(map(id, non_finite([each for each in gradients if each is not None])))
        for target, gradient in zip(inputs, gradients, strict=False):
            if id(gradient) not in bad or not (value := Value.of(gradient, "result")):
                continue
            node = target.grad_fn if isinstance(target, Tensor) else target.node
            node = node or next(
                (n for n in leaves_of(self.backward.graph) if n.variable is target), None
            )
            if self.backward.is_routine:
                self.returned.append((value.home, [KNOWN[ALLOWED]]))
            elif node is not None:
                self.returned.append(
                    (value.home, list(self.flow.arriving(node, target.output_nr, value)))
                )

    def _screen_leaves(self, *, every_leaf: bool) -> list[Node]:
        """Adds to `spoiled` the leaves whose `.grad` has gone bad unwatched, and returns them."""
        backward, leaves = self.backward, list(self._screened_leaves())
        grads = {node: grad for node in leaves if (grad := node.variable.grad) is not None}
        if backward.units and every_leaf and 2 * len(grads) < len(leaves):
            for span in backward.units.met:  # hooks take the gradients away, as sharding does
                span.demote(True)
        bad = steps.progress().bad_among(list(grads.values()))
        if marks.MARKED:  # from an earlier step, on a storage that is used again
            marks.blanket((grad for grad in grads.values() if id(grad) not in bad), None)
        unseen = [
            node for node, grad in grads.items() if id(grad) in bad and node not in self.spoiled
        ]
        for node in unseen:
            known = [KNOWN[ALLOWED]] if backward.is_routine else self.earlier.get(node)
            self.spoiled[node] = known or [*self.flow.edges.get((node, 0), ()), FROM_UNIT]
        return unseen

    def _explain(self, found: list[list[Origin]], unseen: list[Node]) -> list[Origin]:
        """For the bad gradients that no hook has seen being made."""
        backward, units = self.backward, self.backward.units
        origins = units.replay(backward.policy) if units else []
        origins = origins or [each for known in found for each in known if each is not FROM_UNIT]
        if origins:
            return list(dict.fromkeys(origins))
        leaf = next(iter(unseen or self.spoiled), None)
        with private.unobserved():
            tensor = self.returned[0][0] if leaf is None else leaf.variable.grad
            value = Value.of(tensor, "result" if leaf is None else _name_of_leaf(leaf))
            unit = units.blame(leaf, backward.graph) if units else None
            if value is None or value.finite:
                return []
            if unit and leaf not in self.earlier and not is_distributed():
                return [unit.unexplained(value, "backward", backward.policy)]
            return [self.flow.unseen(leaf, value)]

    def finish(self) -> None:
        if not (self.spoiled or self.returned or self.flow.born):
            return
        with private.unobserved():
            for node in self.spoiled:
                self._mark_grad(node)
            for gradient, origins in self.returned:
                _mark(gradient, origins)
            self.flow.finish()

    def _mark_grad(self, node: Node) -> None:
        with private.unobserved():
            if (grad := node.variable.grad) is not None:
                _mark(grad, self.spoiled[node])


def leaves_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if type(node) is AccumulateGrad]


def _name_of_leaf(node: Node) -> str:
    owner = owner_of_parameter(node.variable)
    return f"{owner[1]}.grad" if owner else "result"


def _mark(gradient: Tensor, origins: list[Origin]) -> None:
    if not any(origin.held for origin in origins):
        marks.cover(gradient, origins)
    elif value := Value.of(gradient):
        value.mark_bad(origins)
