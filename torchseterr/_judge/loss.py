"""A loss must be finite when backward starts, whatever made it infinite."""

from .._policy.settings import Policy
from .._site.site import Site
from .birth import located, originate
from .fault import SENTINEL, UNREPORTED, Fault, Origin, Until
from .holds import release
from .notes import Note
from .sources import classify
from .value import Value
from .why.sources import explain_loss


def judge_loss(
    loss: Value, note: Note | None, policy: Policy, site: Site
) -> tuple[list[Fault], Origin | None]:
    """The faults to report, and the origin of a loss that is not finite."""
    origins = []
    for origin, is_nan, mask in classify(loss):
        if origin is SENTINEL or origin is UNREPORTED:
            key, name = (note.op.key, note.op.name) if note else ("backward", "the loss")
            fields = {"op": name, "phase": "forward", **located(loss, mask)}
            fields |= explain_loss(from_sentinel=origin is SENTINEL)
            category, where = "nan" if is_nan else "inf", note.site if note else site
            origin = originate(category, key, where, policy, Until.USE, fields.copy)
        origins.append(origin)
    due = release(origins)
    return due, origins[0].now() if origins else None
