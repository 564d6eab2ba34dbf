"""Forward mode: a NaN tangent is worked out again, one operand at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from .._core.screens import is_finite
from .._ops import rows
from .._ops.arguments import Args, Kwargs, places
from .._ops.limits import is_inexact
from .._ops.table import Op


def tangent_of(tensor: Tensor) -> Tensor | None:
    if not is_inexact(tensor.dtype) or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    try:
        return unpack_dual(tensor).tangent
    except RuntimeError:  # a kernel written in Python, which runs below autograd
        return None


def repair(op: Op, args: Args, kwargs: Kwargs, result: Any, in_place: bool) -> Any:
    random = op.key in rows.RANDOM_ELEMENTWISE
    tangent = tangent_of(result) if isinstance(result, Tensor) and not random else None
    if tangent is None or is_finite(tangent):
        return result
    arguments: dict[Any, Any] = dict(places(args, kwargs))
    duals = {
        place: unpack_dual(value)
        for place, value in arguments.items()
        if isinstance(value, Tensor) and tangent_of(value) is not None
    }
    total = torch.zeros_like(tangent)
    for place, (primal, given) in duals.items():
        alone = arguments | {other: dual.primal.clone() for other, dual in duals.items()}
        alone[place] = make_dual(primal.clone(), torch.ones_like(primal))
        if in_place and 0 not in duals:
            alone[0] = alone[0].clone()
        keywords = {key: alone[key] for key in kwargs if key != "out"}
        slope: Any = tangent_of(op.func(*(alone[i] for i in range(len(args))), **keywords))
        total = total + torch.where((given == 0) | (slope == 0), 0, slope * given)
    repaired = torch.where(tangent.isnan(), total.to(tangent.dtype), tangent)
    if in_place:
        tangent.copy_(repaired)
        return result
    return make_dual(unpack_dual(result).primal, repaired)
