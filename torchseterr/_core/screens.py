"""Screens: cheap reductions that tell whether tensors need a closer look."""

import itertools
import math
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from .._ops.limits import FLOATS, ROOMY, is_inexact
from .._torch_private import foreach_norm, keep_from_dynamo, no_torch_function, unobserved
from .contents import COMMON, computable, contents, is_ordinary
from .glance import glance
from .parts import cat, is_large, slabs, stack

_sum = torch.sum
_is_on_host = attrgetter("is_cpu")


def total_of(values: Tensor) -> Tensor:
    """The quickest screen: a sum is finite only if all the terms are."""
    if values.requires_grad:
        values = values.detach()
    # In float16 a healthy sum often overflows, and on a device the second look is a second wait.
    in_float32 = values.dtype is torch.float16 and not values.is_cpu
    return _sum(values, dtype=torch.float32) if in_float32 else _sum(values)


def is_finite(tensor: Tensor) -> bool:
    if glance(tensor) < math.inf:
        return True
    if tensor.dtype in FLOATS and is_ordinary(tensor):
        if math.isfinite(total_of(tensor).item()):
            return True
    elif not is_inexact(tensor.dtype):
        return True
    return all(map(math.isfinite, extremes(tensor)))


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The lowest and highest value, NaN if there is one, and zeros if there are no values."""
    with unobserved():
        values = contents(tensor)
        if values is None or not values.numel():
            return 0, 0
        lowest, highest = read_scalars(ends_of(values))
        return lowest, highest


def ends_of(values: Tensor) -> list[Tensor]:
    """The lowest and highest of some values, not yet read from their device."""
    if values.dtype not in COMMON and is_large(values):  # which would be converted whole
        values = stack([end for slab in slabs(values.shape) for end in ends_of(values[slab])])
    values = computable(values)
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return list(torch.aminmax(values))


def magnitude(tensor: Tensor) -> float:
    """An upper bound on the absolute values; NaN or inf if a value is."""
    if (bound := glance(tensor, True)) < math.inf:
        return bound
    if tensor.dtype is torch.float32 and tensor.is_cpu and is_ordinary(tensor):
        norm = torch.linalg.vector_norm(tensor.detach()).item()  # twice as fast as aminmax
        if norm < math.inf:
            return float(norm)
    lowest, highest = extremes(tensor)
    return max(-lowest, highest)


def magnitudes(tensors: Sequence[Tensor]) -> list[float]:
    """The `magnitude` of each, with one wait for a device."""
    if len(tensors) < 2 or (tensors[0].is_cpu and tensors[-1].is_cpu):
        return list(map(magnitude, tensors))
    with unobserved():
        found = [
            v if v is not None and v.numel() else torch.zeros(1) for v in map(contents, tensors)
        ]
        ends = read_scalars([end for values in found for end in ends_of(values)])
    return [max(-lowest, highest) for lowest, highest in zip(ends[::2], ends[1::2], strict=True)]


def has_tiny_values(tensor: Tensor) -> bool:
    """Whether any value is zero or subnormal."""
    with unobserved():
        values = contents(tensor) if is_inexact(tensor.dtype) else None
        if values is None or not values.numel():
            return False
        least = stack([computable(values[slab]).abs().amin() for slab in slabs(values.shape)])
        return not least.amin().item() >= torch.finfo(values.dtype).tiny


def sums(tensors: Sequence[Tensor]) -> list[float]:
    """For each tensor a number that is finite only if the tensor is, with one wait for a device.

    Very large finite values give an infinite number too.
    """
    numbers, waiting = [0.0] * len(tensors), {}
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    with unobserved():
        for position, tensor in enumerate(tensors):
            if not is_inexact(tensor.dtype) or glance(tensor) < math.inf:
                continue
            values = contents(tensor)
            if values is None or not values.numel():
                continue
            if values.is_cpu or values.dtype not in FLOATS:
                roomy = values.dtype in ROOMY
                waiting[position] = _sum(values) if roomy else stack(ends_of(values)).abs().amax()
            else:
                groups.setdefault((values.device, values.dtype), {})[position] = values
        # An accelerator's cost is in the launches, and this is one for each dtype. It is a norm
        # that adds, because one that takes a maximum can drop a NaN.
        for (_, dtype), group in groups.items():
            wide = torch.promote_types(dtype, torch.float32)
            waiting.update(zip(group, foreach_norm(list(group.values()), 1, wide), strict=True))
        for position, number in zip(waiting, read_scalars(list(waiting.values())), strict=True):
            numbers[position] = number
    return numbers


def bounds(tensors: Sequence[Tensor]) -> list[float]:
    """For each tensor, a number that none of its magnitudes exceeds. One wait for a device."""
    if all(map(_is_on_host, tensors)):
        return list(map(magnitude, tensors))
    totals = iter(sums([each for each in tensors if not each.is_cpu]))  # of absolute values, there
    return [magnitude(each) if each.is_cpu else next(totals) for each in tensors]


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """With one wait for a device. False also for some very large values."""
    with no_torch_function():
        if (
            len(tensors) == 1
            and tensors[0].dtype in FLOATS
            and not tensors[0].is_cpu
            and is_ordinary(tensors[0])
        ):
            return math.isfinite(total_of(tensors[0]).item())
        if tensors and tensors[0].is_cpu and tensors[-1].is_cpu:  # where a read is no wait
            # The last to be written is the likeliest to be in the cache.
            return all(map(is_finite, reversed(tensors)))
    return all(map(math.isfinite, sums(tensors)))


def non_finite(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that hold a NaN or an infinity. One wait for a device, and two if there are any."""
    if all(map(_is_on_host, tensors)):
        return [tensor for tensor in tensors if not is_finite(tensor)]
    suspects = [
        t for t, total in zip(tensors, sums(tensors), strict=True) if not math.isfinite(total)
    ]
    return [
        t for t, size in zip(suspects, magnitudes(suspects), strict=True) if not size < math.inf
    ]


def read_scalars(scalars: Sequence[Tensor]) -> list[float]:
    """The scalars' values, with one wait for each device. Integers, to stay exact, take another."""
    values = [0.0] * len(scalars)
    groups: dict[tuple[torch.device, bool], dict[torch.dtype, list[int]]] = {}
    for position, scalar in enumerate(scalars):
        if scalar.is_cpu:
            values[position] = scalar.item()
        else:
            by_dtype = groups.setdefault((scalar.device, scalar.is_floating_point()), {})
            by_dtype.setdefault(scalar.dtype, []).append(position)
    for by_dtype in groups.values():
        # Stacking mixed dtypes would launch a kernel for each scalar.
        rows = [stack([scalars[each] for each in positions]) for positions in by_dtype.values()]
        numbers = (cat(rows) if len(rows) > 1 else rows[0]).tolist()
        for position, number in zip(itertools.chain(*by_dtype.values()), numbers, strict=True):
            values[position] = number
    return values


# A compiled step runs these between its graphs, where Dynamo would try to compile them too.
keep_from_dynamo(is_finite, all_finite, non_finite)
