"""Reductions of one tensor, read at once."""

import cmath
import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from .._ops.limits import FLOATS
from .._torch_private import dispatch_mode_count, foreach_norm, in_transform, unobserved
from .contents import computable, contents, is_being_captured

_sum = torch.sum


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a reduction can be called on the tensor as it is, and nobody would notice."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        return False
    if dispatch_mode_count() or in_transform() or tensor.is_nested:
        return False
    try:
        return tensor.data_ptr() != 0 and (tensor.is_cpu or not is_being_captured(tensor))
    except RuntimeError:  # no storage: sparse, mkldnn or wrapped
        return False


def is_finite(tensor: Tensor) -> bool:
    if tensor.dtype in FLOATS and is_ordinary(tensor):
        return _is_finite(tensor.detach() if tensor.requires_grad else tensor)
    if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        return True
    with unobserved():
        values = contents(tensor)
        return values is None or _is_finite(computable(values))


def _is_finite(values: Tensor) -> bool:
    # A sum is the fastest reduction, but it can overflow on finite values.
    return cmath.isfinite(_sum(values).item()) or all(map(math.isfinite, _extremes(values)))


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The lowest and highest value, NaN if there is one, and zeros if there are no values."""
    if tensor.dtype.is_signed and tensor.element_size() > 1 and is_ordinary(tensor):
        return _extremes(computable(tensor.detach()) if tensor.is_complex() else tensor.detach())
    with unobserved():
        values = contents(tensor)
        return (0, 0) if values is None else _extremes(computable(values))


def _extremes(values: Tensor) -> tuple[float, float]:
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.numel() <= 1:
        only = values.item() if values.numel() else 0
        return only, only
    lowest, highest = torch.aminmax(values)
    return lowest.item(), highest.item()


def magnitude(tensor: Tensor) -> float:
    """An upper bound on the absolute values; NaN or inf if a value is."""
    if tensor.dtype is torch.float32 and is_ordinary(tensor):
        norm = torch.linalg.vector_norm(tensor.detach()).item()  # twice as fast as aminmax
        if norm < math.inf:
            return float(norm)
    lowest, highest = extremes(tensor)
    return max(-lowest, highest)


def digests(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Scalars that are all finite if the tensors are, with no read by the host.

    Very large finite values also give an infinite digest. Call under `unobserved`.
    """
    on_host, elsewhere = [], []
    for tensor in tensors:
        if tensor.dtype in FLOATS and tensor.is_cpu and is_ordinary(tensor):
            values: Tensor | None = tensor
        elif tensor.dtype.is_floating_point or tensor.dtype.is_complex:
            values = contents(tensor)
            values = None if values is None else computable(values)
        else:
            continue
        if values is None or not values.numel():
            continue
        if not values.is_cpu:
            elsewhere.append(values)
        elif values.dtype is torch.float16:
            on_host += torch.aminmax(values)
        else:
            on_host.append(_sum(values).abs() if values.is_complex() else _sum(values))
    # An accelerator's cost is in the launches, and this is one for all the tensors.
    return on_host + list(foreach_norm(elsewhere, math.inf) if elsewhere else ())


def read(scalars: list[Tensor]) -> list[float]:
    """The scalars' values, with one read for each device (integers, if any, take another)."""
    by_device: dict[tuple[torch.device, bool], list[int]] = {}
    for position, scalar in enumerate(scalars):
        by_device.setdefault((scalar.device, scalar.is_floating_point()), []).append(position)
    values = [0.0] * len(scalars)
    for positions in by_device.values():
        stacked = torch.stack([scalars[position] for position in positions])
        for position, value in zip(positions, stacked.tolist(), strict=True):
            values[position] = value
    return values
