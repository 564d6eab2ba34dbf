"""Names a fault that was born in one autograd node."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._explain.gradients import explain_node
from .._ops import poles
from .._ops.arguments import tensors_in
from .._ops.limits import FLOATS
from .._ops.names import key_of_node
from .._policy.settings import Policy
from .._screen.immediate import is_finite
from .._site.site import Frame, Site
from .._torch_private import PythonNode, function_of, is_transformed, saved_tensors
from .birth import located, originate
from .call import traceless
from .fault import Origin, Until
from .graph import Graph
from .microscope import Inner, Microscope
from .notes import Note
from .value import Value


@dataclass
class NodeRun:
    """A node that has just run. Its saved tensors are still there, unless it is `late`."""

    node: Node
    inputs: list[Value | None]
    outputs: list[Value | None]
    #: The gradients are plain tensors, so the node can be called on their contents.
    plain: bool = False
    late: bool = False
    note: Note | None = None
    #: Several outputs share one event.
    born: dict[str, Origin] = field(default_factory=dict)

    @cached_property
    def saved(self) -> dict[str, Tensor] | None:
        if self.late or not self.plain or isinstance(self.node, PythonNode):
            return None
        saved = saved_tensors(self.node)
        return None if saved and any(map(is_transformed, saved.values())) else saved

    @property
    def saw_non_finite(self) -> bool:
        return self.saved is None or not all(map(is_finite, self.saved.values()))

    def again(self, gradients: list[Tensor | None], around: Any) -> list[Tensor] | None:
        if self.saved is None or self.node.name().startswith("torch::autograd::CppNode"):
            return None
        device = next(value.raw.device for value in self.inputs if value)
        try:
            with traceless(device), around:
                return tensors_in(self.node(*gradients))  # type: ignore[operator]
        except Exception:  # no evidence, no more
            return None

    @cached_property
    def microscope(self) -> Microscope:
        microscope = Microscope()
        self.again([value and value.raw for value in self.inputs], microscope)
        return microscope

    @property
    def inner(self) -> Inner | None:
        return self.microscope.birth()

    def written_site(self, backward: Site) -> Site:
        """For a node that no checked call made: its `backward` method, or else the pass's call."""
        code = getattr(getattr(function_of(self.node), "backward", None), "__code__", None)
        if code is None:
            return backward
        frame = Frame(code.co_filename, code.co_firstlineno, code.co_name)
        return Site([frame, *backward.frames], backward.chain)

    @property
    def key(self) -> str:
        return self.note.op.key if self.note else key_of_node(self.node.name())

    def fields(self, output: Value, mask: Tensor) -> dict[str, Any]:
        saved = (Value.of(tensor, name) for name, tensor in (self.saved or {}).items())
        operands = [value for value in (*self.inputs, *saved) if value][:6]
        return {
            "op": self.note.op.name if self.note else self.node.name(),
            "phase": "backward",
            "node": self.node.name() if self.note else None,
            "operands": tuple(value.summary() for value in operands),
            "reproduction": self.note and self.note.kept,
            **located(output, mask),
        }


def find_births(
    run: NodeRun, output: Value, new: Tensor, policy: Policy, site: Site, graph: Graph
) -> list[tuple[Origin, Tensor]]:
    if run.note and run.note.replay:
        if "replay" not in run.born:
            gradients = [value and value.raw for value in run.inputs]
            run.born["replay"] = run.note.replay(gradients, output, policy)
        return [(run.born["replay"], new)]
    births = []
    for category, mask in _categories(run, output, new):
        if mask.any():

            def details(category: str = category, mask: Tensor = mask) -> dict[str, Any]:
                return run.fields(output, mask) | explain_node(run, category, output, mask, graph)

            if category not in run.born:
                run.born[category] = originate(category, run.key, site, policy, Until.DELIVERY, details)
            births.append((run.born[category], mask))
    return births


def _categories(run: NodeRun, output: Value, new: Tensor) -> list[tuple[str, Tensor]]:
    nan, inf = new & output.nan, new & output.inf
    saved = [Value.of(tensor, name) for name, tensor in (run.saved or {}).items()]
    odd = [value for value in saved if value and not value.finite and not value.marks]
    inner = run.inner
    if inner is None and nan.any() and any(value.nan.any() for value in odd):
        return [("nan", new)]  # the forward pass was not checked, or let it through
    if inner is None and odd and inf.any():
        return [("inf", inf), ("invalid", nan)]
    if inner and inner.overflowed:
        return [("over", new), ("invalid", nan)]
    if inner is None:
        keys = (run.key, key_of_node(run.node.name()))
        exact = any(map(poles.derivative_has_poles, keys))
    else:
        exact = inner.category == "divide" or poles.derivative_has_poles(run.key)
    return [("divide" if exact else "over", inf), ("invalid", nan)]


def find_underflow(run: NodeRun, output: Value, policy: Policy, site: Site) -> list[Origin]:
    if output.dtype not in FLOATS or output.stand_in or "under" in run.born:
        return []
    small = output.data.abs() < torch.finfo(output.dtype).tiny
    if not small.any() or not run.microscope.seen.underflowed_in:
        return []
    inner = run.microscope.seen.underflowed_in
    extra = {"symptom": "zero or subnormal", "why": f"{inner} turned nonzero values into zero"}
    details = lambda: run.fields(output, small) | extra  # noqa: E731
    run.born["under"] = originate("under", run.key, site, policy, Until.USE, details)
    return [run.born["under"]]
