"""Explains a fault in backward."""

import cmath
from contextlib import nullcontext

from torch import Tensor

from .._core.births import Details
from .._core.graph import Graph
from .._core.node_run import NodeRun
from .._core.parts import first_index
from .._core.value import Value
from .._event import number
from .._ops import rows
from .._ops.names import key_of_node
from .._ops.table import is_elementwise
from .._torch_private import Node
from .wording import (
    because,
    best_effort,
    element,
    explain_inner,
    margin_advice,
    more_range,
    range_of,
)


@best_effort
def explain_node(
    run: NodeRun, category: str, output: Value, mask: Tensor, graph: Graph
) -> Details | None:
    if found := _repeated_spectrum(run):
        return found
    incoming, inner = run.inputs[0], run.inner
    key = key_of_node(run.node.name())
    if is_elementwise(key) and incoming and category != "over":
        if found := _steep_derivative(run, key, incoming, output, mask, graph):
            return found
    return explain_inner(inner, "in its backward") if inner else None


def _steep_derivative(
    run: NodeRun, key: str, incoming: Value, output: Value, mask: Tensor, graph: Graph
) -> Details | None:
    shape = incoming.numbers.shape
    slopes = run.again([incoming.numbers.new_ones(()).expand(shape)], nullcontext())
    steep = [value for slope in slopes or () if (value := Value.of(slope)) and not value.finite]
    if shape == output.shape:
        index = output.first(mask)
    elif steep:  # the operand was broadcast
        index = steep[0].first(steep[0].bad)
    else:
        return None
    gradient = incoming.numbers[index].item()
    saved = {n: element(t, shape, index) for n, t in (run.saved or {}).items()}
    point = ", ".join(f"{n} is {number(v)}" for n, v in saved.items())
    values: Details = {"values": ", ".join(filter(None, [f"grad is {number(gradient)}", point]))}
    there = [element(slope, shape, index) for slope in slopes or ()]
    if not cmath.isfinite(gradient):
        why = "an infinite gradient met a derivative of zero"
        return values | because(why, "torchseterr.nansafe()") if 0 in there else None
    if there and all(map(cmath.isfinite, there)):
        return None
    if run.inner and run.inner.underflowed_in:
        return values | (explain_inner(run.inner, "in its backward") or {})
    state = "undefined" if any(map(cmath.isnan, there)) else "infinite"
    derivative = f"the derivative of {key} is {state if there else 'not finite'}"
    derivative += f" where {point}" if point else " there"
    if gradient != 0:
        advice = margin_advice(
            f"the operand of {key} off that point", saved.get("input", 0), output.dtype
        )
        return values | because(derivative, advice)
    maker = _selection_above(run.node, graph)
    return values | because(
        f"{derivative}, and it met a gradient of zero{maker}: zero times that is NaN",
        f"replace the unwanted operands before {key}, as in where(keep, x, 1), and not only its "
        "results; or use torchseterr.nansafe()",
    )


def _selection_above(node: Node, graph: Graph) -> str:
    """The nearest call that sends this node a zero gradient for what it did not select."""
    while len(consumers := set(graph.consumers(node))) == 1:
        (node,) = consumers
        key = key_of_node(node.name())
        if key in rows.SELECTING_NODES and (note := graph.note(node)):
            name = key if key in ("where", "masked_fill") else note.op.key
            return f" from the {name} at {note.site.line.location}"
        if not is_elementwise(key):
            break
    return ""


def _repeated_spectrum(run: NodeRun) -> Details | None:
    saved = run.saved or {}
    for name, words in (("eigenvalues", "eigenvalues"), ("S", "singular values")):
        if name in saved:
            spectrum = saved[name]
            equal = (spectrum[..., :, None] == spectrum[..., None, :]).triu(1)
            if equal.any():
                value = number(spectrum[first_index(equal)[:-1]].item())
                return because(
                    f"two {words} are both {value}, and the vectors' gradient divides by their gap",
                    f"use only the {words}, or add a little noise to the matrix",
                )
    return None


@best_effort
def explain_sum(total: Value, mask: Tensor, terms: list[Value]) -> Details:
    parts = " + ".join(number(term.numbers[total.first(mask)].item()) for term in terms)
    why = f"finite gradients were added up{f' ({parts})' if parts else ''}"
    return because(f"{why}; {range_of(total.dtype)}", more_range(total.dtype))
