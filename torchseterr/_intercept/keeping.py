"""Keeps a call's operands and its results' gradients, so that its backward can be repeated."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._judge.fault import Reproduction
from .._judge.notes import Note
from .._judge.verdict import autocast_state
from .._ops.arguments import Args, Kwargs, map_arguments, operands_of
from .._ops.table import Kind, Op
from .._screen.contents import is_plain
from .._torch_private import unobserved


def keep(op: Op, args: Args, kwargs: Kwargs) -> Reproduction | None:
    tensors = operands_of(args, kwargs)
    if op.kind in (Kind.VIEW, Kind.BACKWARD) or not torch.is_grad_enabled():
        return None
    if not any(tensor.requires_grad for tensor in tensors) or not all(map(is_plain, tensors)):
        return None

    def snapshot(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return (leaf.clone() if op.writes else leaf).detach().requires_grad_(leaf.requires_grad)

    with unobserved():
        return Reproduction(op.name, *map_arguments(snapshot, args, kwargs), autocast_state())


def attach(kept: Reproduction, note: Note, results: list[Tensor]) -> None:
    gradients: list[Tensor | None] = [None] * len(results)
    note.kept = replace(kept, gradients=gradients)
    for position, tensor in enumerate(results):
        if tensor.grad_fn:
            tensor.register_hook(partial(gradients.__setitem__, position))
