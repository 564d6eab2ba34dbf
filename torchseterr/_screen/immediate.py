"""Reductions of one tensor, read at once."""

import cmath
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .._ops.limits import FLOATS, ROOMY, is_inexact
from .._torch_private import foreach_norm, keep_from_dynamo, no_torch_function, unobserved
from .contents import computable, contents, is_ordinary
from .glance import glance

_sum = torch.sum


def is_finite(tensor: Tensor) -> bool:
    if glance(tensor) < math.inf:
        return True
    if tensor.dtype in FLOATS and is_ordinary(tensor):
        values = tensor.detach() if tensor.requires_grad else tensor
        # A sum is the fastest reduction, but it can overflow on finite values.
        total = (values if values.numel() == 1 else _sum(values)).item()
        return math.isfinite(total) or all(map(math.isfinite, _extremes(values)))
    if not is_inexact(tensor.dtype):
        return True
    with unobserved():
        found = contents(tensor)
        if found is None or cmath.isfinite(_sum(found := computable(found)).item()):
            return True
        return all(map(math.isfinite, _extremes(found)))


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The lowest and highest value, NaN if there is one, and zeros if there are no values."""
    if tensor.dtype.is_signed and tensor.element_size() > 1 and is_ordinary(tensor):
        if tensor.dtype is not torch.complex32:
            return _extremes(tensor.detach() if tensor.requires_grad else tensor)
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
    if (bound := glance(tensor, True)) < math.inf:
        return bound
    if tensor.dtype is torch.float32 and is_ordinary(tensor):
        norm = torch.linalg.vector_norm(tensor.detach()).item()  # twice as fast as aminmax
        if norm < math.inf:
            return float(norm)
    lowest, highest = extremes(tensor)
    return max(-lowest, highest)


def has_tiny_values(tensor: Tensor) -> bool:
    """Whether any value is zero or subnormal."""
    with unobserved():
        values = contents(tensor) if is_inexact(tensor.dtype) else None
        if values is None or not values.numel():
            return False
        return not computable(values).abs().amin().item() >= torch.finfo(values.dtype).tiny


def digests(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Scalars that are all finite if the tensors are, with no wait for a device.

    Very large finite values also give an infinite digest. Call under `unobserved`.
    """
    on_host, elsewhere = [], []
    for tensor in tensors:
        if glance(tensor) < math.inf:
            continue
        if tensor.dtype in ROOMY and tensor.is_cpu and is_ordinary(tensor):
            on_host.append(_sum(tensor) if tensor.dim() else tensor)
            continue
        values = contents(tensor) if is_inexact(tensor.dtype) else None
        if values is None or not values.numel():
            continue
        values = computable(values)
        if not values.is_cpu:
            elsewhere.append(values)
        elif values.dtype is torch.float16:
            on_host += torch.aminmax(values)
        else:
            on_host.append(_sum(values).abs() if values.is_complex() else _sum(values))
    # An accelerator's cost is in the launches, and this is one for all the tensors.
    return on_host + list(foreach_norm(elsewhere, math.inf) if elsewhere else ())


def all_finite(tensors: list[Tensor], *, one_read: bool = False) -> bool:
    """False also for some very large values."""
    with no_torch_function():
        if tensors and tensors[0].is_cpu and not one_read:  # where a read is no wait
            # The last to be written is the likeliest to be in the cache.
            return all(map(is_finite, reversed(tensors)))
    with unobserved():
        return math.isfinite(sum(read(digests(tensors))))


def read(scalars: list[Tensor]) -> list[float]:
    """The scalars' values, with one read for each device (integers, if any, take another)."""
    if not scalars:
        return []
    kinds = [(scalar.get_device(), scalar.is_floating_point()) for scalar in scalars]
    if kinds.count(kinds[0]) == len(kinds):
        return torch.stack(scalars).tolist()
    values = [0.0] * len(scalars)
    for kind in set(kinds):
        positions = [position for position, each in enumerate(kinds) if each == kind]
        for position, value in zip(positions, read([scalars[p] for p in positions]), strict=True):
            values[position] = value
    return values


# A compiled step runs these between its graphs, where Dynamo would try to compile them too.
keep_from_dynamo(is_finite, all_finite)
