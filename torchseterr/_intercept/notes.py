"""Leaves a note on the autograd nodes that a call has just made."""

from collections.abc import Sequence

from torch import Tensor, is_grad_enabled

from .._judge.notes import NOTE, Note
from .._ops.table import Op
from .._policy.settings import Policy
from .._site.site import here
from .._torch_private import Node, view_base


def leave_note(op: Op, results: Sequence[Tensor], first: int, policy: Policy) -> Note | None:
    if not is_grad_enabled():  # and asking a view for its node could then be an error
        return None
    note = None
    for tensor in results:
        node: Node = tensor.grad_fn
        if node is None:
            continue
        present = node.metadata.get(NOTE)
        if present is None:
            note = node.metadata[NOTE] = note or Note(op, here(2), first, policy.allow)
        elif present.first == first and present.op is op:  # the mode has just left it
            note = present
        # Writing to a view gives its base a new node, which is where backward runs.
        node = base.grad_fn if (base := view_base(tensor)) is not None else None
        if note and node:
            node.metadata.setdefault(NOTE, note)
    return note
