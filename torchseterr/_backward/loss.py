"""Looks at a loss before its backward starts."""

from torch import Tensor

from .._actions import report
from .._core import steps
from .._core.births import Details, located, originate
from .._core.graph import NOTE, Note
from .._core.holds import release
from .._core.origins import SENTINEL, UNREPORTED, Origin, Until
from .._core.screens import is_finite
from .._core.value import Value, classify
from .._explain.arrivals import explain_loss
from .._policy.settings import Policy
from .._site.site import here
from .._torch_private import Node, no_torch_function, unobserved


def check_loss(root: object, policy: Policy) -> Origin | None:
    """Reports what is wrong with a loss that is not finite, and returns its origin."""
    with no_torch_function():
        # Anything larger is an output, whose -inf may be a mask that the caller's gradient skips.
        if not isinstance(root, Tensor) or root.is_nested or root.numel() != 1 or is_finite(root):
            return None
        node: Node = root.grad_fn
    with unobserved():
        loss = Value.of(root, "result")
        origins = _origins(loss, node and node.metadata.get(NOTE), policy) if loss else []
    steps.progress().add_harm(origins)
    report(release(origins))
    return origins[0].now() if origins else None


def _origins(loss: Value, note: Note | None, policy: Policy) -> list[Origin]:
    origins = []
    for origin, is_nan, mask in classify(loss):
        if origin is SENTINEL or origin is UNREPORTED:
            key, name = (note.op.key, note.op.name) if note else ("backward", "the loss")
            details: Details = {"op": name, "phase": "forward", **located(loss, mask)}
            details |= explain_loss(from_sentinel=origin is SENTINEL)
            category, site = "nan" if is_nan else "inf", note.site if note else here()
            origin = originate(category, key, site, policy, Until.USE, details.copy)
        origins.append(origin)
    return origins
