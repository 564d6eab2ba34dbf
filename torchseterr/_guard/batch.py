"""A step may change its batch in place, or take entries out of it."""

import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from .._screen.saving import copy_of

Undo = Callable[[], object]


def is_record(value: object) -> bool:
    """A batch that keeps its tensors in attributes: a dataclass, or anything with a `to`."""
    if isinstance(value, type | Tensor | torch.nn.Module) or not hasattr(value, "__dict__"):
        return False
    return dataclasses.is_dataclass(value) or callable(getattr(type(value), "to", None))


def put_back(tensor: Tensor, old: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != old.shape:
            tensor.data = old.clone()
        elif tensor.layout is not torch.strided or not _same_bits(tensor, old):
            tensor.copy_(old)


def _same_bits(tensor: Tensor, old: Tensor) -> bool:
    return bool(((tensor == old) | ((tensor != tensor) & (old != old))).all())


def keep_batch(batch: Any, undo: list[Undo], seen: set[int]) -> None:
    if id(batch) in seen:
        return
    seen.add(id(batch))
    if isinstance(batch, Tensor):
        undo.append(partial(put_back, batch, copy_of(batch)))
    else:
        for each in _keep_container(batch, undo):
            keep_batch(each, undo, seen)


def _keep_container(batch: Any, undo: list[Undo]) -> Iterable[Any]:
    """Returns what is inside it."""
    inside: Iterable[Any] = ()
    if isinstance(batch, numpy.ndarray) and batch.flags.writeable:
        array = batch.copy()
        undo.append(lambda: numpy.copyto(batch, array))
    elif isinstance(batch, MutableMapping):
        items = dict(batch)
        undo.append(lambda: (batch.clear(), batch.update(items)))  # type: ignore[func-returns-value]
        inside = items.values()
    elif isinstance(batch, list):
        inside = list(batch)
        undo.append(lambda: batch.__setitem__(slice(None), inside))
    elif isinstance(batch, tuple):
        inside = batch
    elif is_record(batch):
        inside = [vars(batch)]
    return inside
