"""Leaves a note on the autograd nodes that a call has just made, for a backward fault to use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, is_grad_enabled

from .._actions import COLLECTED
from .._core.contents import is_plain
from .._core.graph import NOTE, Note, metadata_of
from .._core.origins import Reproduction
from .._core.streams import autocast_state
from .._ops import poles
from .._ops.arguments import Args, Kwargs, given, map_arguments, operands_of
from .._ops.table import Kind, Op
from .._policy.settings import Policy
from .._site.site import here
from .._torch_private import Node, unobserved, view_base
from .saving import SMALL


def leave_note(op: Op, results: Sequence[Tensor], first: int, policy: Policy) -> Note | None:
    if not is_grad_enabled():  # and asking a view for its node could then be an error
        return None
    note = None
    for tensor in results:
        node: Node = tensor.grad_fn
        if node is None:
            continue
        present = (metadata := metadata_of(node)).get(NOTE)
        if present is None:
            note = metadata[NOTE] = note or Note(op, here(2), first, policy.allow)
        elif present.first == first and present.op is op:  # the mode has just left it
            note = present
        # Writing to a view gives its base a new node, which is where backward runs.
        node = base.grad_fn if (base := view_base(tensor)) is not None else None
        if note and node:
            metadata_of(node).setdefault(NOTE, note)
    return note


def keep_operands(op: Op, args: Args, kwargs: Kwargs) -> Reproduction | None:
    """For a bundle: the call as it is about to be made, in case its backward fails."""
    tensors = operands_of(args, kwargs)
    if op.kind in (Kind.VIEW, Kind.BACKWARD) or not torch.is_grad_enabled():
        return None
    if not any(tensor.requires_grad for tensor in tensors) or not all(map(is_plain, tensors)):
        return None
    # To keep every operand would double the memory of a healthy step. Autograd itself keeps those
    # that a derivative needs, but for some steep functions it keeps the result instead.
    is_replay = COLLECTED.get() is not None
    keeps_all = is_replay or poles.derivative_has_poles(op.key)

    def snapshot(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if not (keeps_all or leaf.numel() <= SMALL):
            return _Borrowed(leaf, is_lost=bool(op.writes))
        return (leaf.detach().clone() if op.writes else leaf.detach()).requires_grad_(
            leaf.requires_grad
        )

    with unobserved():
        return Reproduction(op.name, *map_arguments(snapshot, args, kwargs), autocast_state())


class _Borrowed:
    """A tensor that is not kept alive, but can be had again for as long as its storage lives."""

    def __init__(self, tensor: Tensor, *, is_lost: bool) -> None:
        self.storage = None if is_lost else ref(tensor.untyped_storage())
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.dtype, self.requires_grad = tensor.dtype, tensor.requires_grad

    def tensor(self) -> Tensor | None:
        if (storage := self.storage() if self.storage else None) is None:
            return None
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, *self.layout).requires_grad_(self.requires_grad)


class _Latest:
    """The gradients of the call whose nodes are running. The engine runs one call's nodes after
    another's, so the other calls' gradients need not be kept."""

    call: Reproduction | None = None
    gradients: Any = ()


def forget_gradients() -> None:
    _Latest.call, _Latest.gradients = None, []


def keep_gradients(kept: Reproduction, results: list[Tensor]) -> Callable[[], Reproduction | None]:
    """Returns how to get the whole call, while its backward is running."""
    count = len(results)

    def remember(position: int, slot: int, arriving: Sequence[Tensor | None]) -> None:
        gradients = _Latest.gradients if _Latest.call is kept else [None] * count
        gradients[position] = arriving[slot]
        _Latest.call, _Latest.gradients = kept, gradients

    def reproduce() -> Reproduction | None:
        call, gradients = _Latest.call, _Latest.gradients
        borrowed = {
            x: x.tensor() for x in given(kept.args, kept.kwargs) if isinstance(x, _Borrowed)
        }
        if call is not kept or any(tensor is None for tensor in borrowed.values()):
            return None
        args, kwargs = map_arguments(
            lambda x: borrowed[x] if isinstance(x, _Borrowed) else x, kept.args, kept.kwargs
        )
        return replace(kept, args=args, kwargs=kwargs, gradients=gradients)

    for position, tensor in enumerate(results):
        if tensor.grad_fn:
            tensor.grad_fn.register_prehook(partial(remember, position, tensor.output_nr))
    return reproduce
