"""Names a fault that was born in one autograd node."""

from functools import partial

import torch
from torch import Tensor

from .._core.births import Details, infinity_category, originate
from .._core.graph import Graph
from .._core.node_run import NodeRun
from .._core.origins import Origin, Until
from .._core.parts import some
from .._core.screens import magnitude
from .._core.value import Value
from .._explain.backward import explain_node
from .._explain.wording import because, in_words
from .._ops import poles
from .._ops.limits import FLOATS
from .._ops.names import key_of_node
from .._policy.settings import Policy
from .._site.site import Site


def find_births(
    run: NodeRun, output: Value, new: Tensor, policy: Policy, site: Site, graph: Graph
) -> list[tuple[Origin, Tensor]]:
    """The origins for the `new` bad elements of an output, which nothing that went in explains."""
    if run.note and run.note.replay:  # a compiled graph
        if run.replayed is None:
            gradients = [value.numbers if value else None for value in run.inputs]
            run.replayed = run.note.replay(gradients, output, policy)
        return [(origin, new) for origin in run.replayed]
    births: list[tuple[Origin, Tensor]] = []
    for category, mask in _categories(run, output, new):
        # Where a steep derivative meets a gradient of zero it makes a NaN, which is the same fault.
        same = [
            origin for origin, _ in births if origin.is_reported and origin.explains_nan(policy)
        ]
        if category == "invalid" and same and some(mask):
            births.append((same[0], mask))
        elif some(mask):
            if category not in run.born:
                details = partial(_details, run, category, output, mask, graph)
                reproduce = run.note.reproduce if run.note else None
                run.born[category] = originate(
                    category,
                    run.key,
                    site,
                    policy,
                    Until.DELIVERY,
                    details,
                    reproduce,
                    run.operands,
                )
            births.append((run.born[category], mask))
    return births


def _details(run: NodeRun, category: str, output: Value, mask: Tensor, graph: Graph) -> Details:
    return run.fields(output, mask) | explain_node(run, category, output, mask, graph)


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
    return [(infinity_category(exact), inf), ("invalid", nan)]


def find_underflow(run: NodeRun, output: Value, policy: Policy, site: Site) -> list[Origin]:
    """Any element that underflows is `under`. A gradient that does so whole is `precision` too."""
    output = output.whole or output
    if output.dtype not in FLOATS or not output.raw.numel():
        return []
    found = {"under": "zero or subnormal"}
    if not magnitude(output.raw):
        found["precision"] = "zero, as is the whole gradient"
    origins = []
    for category, symptom in found.items():
        if policy.actions[category] == "ignore" or category in run.born:
            continue
        small = output.data.abs() < torch.finfo(output.dtype).tiny
        if some(small) and (inner := run.microscope.underflowed_in):
            details = partial(_underflow_details, run, output, small, symptom, inner)
            run.born[category] = originate(category, run.key, site, policy, Until.USE, details)
            origins.append(run.born[category])
    return origins


def _underflow_details(
    run: NodeRun, output: Value, small: Tensor, symptom: str, inner: str
) -> Details:
    advice = (
        "scale the loss with a GradScaler, or use bfloat16"
        if output.dtype is torch.float16
        else None
    )
    return (
        run.fields(output, small)
        | because(f"{in_words(inner)} turned nonzero values into zero", advice)
        | {"symptom": symptom}
    )
