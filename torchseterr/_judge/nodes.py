"""Names a fault that was born in one autograd node."""

from typing import Any

import torch
from torch import Tensor

from .._ops import poles
from .._ops.limits import FLOATS
from .._ops.names import key_of_node
from .._policy.settings import Policy
from .._site.site import Site
from .birth import originate
from .fault import Origin, Until
from .graph import Graph
from .masks import some
from .node_run import NodeRun
from .value import Value
from .why.gradients import explain_node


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
        if some(mask):

            def details(category: str = category, mask: Tensor = mask) -> dict[str, Any]:
                return run.fields(output, mask) | explain_node(run, category, output, mask, graph)

            if category not in run.born:
                run.born[category] = originate(
                    category, run.key, site, policy, Until.DELIVERY, details
                )
            births.append((run.born[category], mask))
    return births


def _categories(run: NodeRun, output: Value, new: Tensor) -> list[tuple[str, Tensor]]:
    nan, inf = new & output.nan, new & output.inf
    saved = [Value.of(tensor, name) for name, tensor in (run.saved or {}).items()]
    odd = [value for value in saved if value and not value.finite and not value.marks]
    inner = run.inner
    if inner is None and some(nan) and any(some(value.nan) for value in odd):
        return [("nan", new)]  # the forward pass was not checked, or let it through
    if inner is None and odd and some(inf):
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
    if not some(small) or not run.microscope.seen.underflowed_in:
        return []
    inner = run.microscope.seen.underflowed_in
    extra = {"symptom": "zero or subnormal", "why": f"{inner} turned nonzero values into zero"}
    details = lambda: run.fields(output, small) | extra  # noqa: E731
    run.born["under"] = originate("under", run.key, site, policy, Until.USE, details)
    return [run.born["under"]]
