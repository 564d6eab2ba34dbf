"""Keeps what a verdict needs of the operands that an in-place call is about to destroy."""

from typing import NamedTuple

from torch import Tensor

from .._ops import rows
from .._ops.arguments import Args, Kwargs, operands_of
from .._ops.limits import FLOATS, limits
from .._ops.table import Op
from .._torch_private import storage_key, unobserved
from .contents import PLAIN, contents, is_ordinary
from .immediate import magnitude

_SMALL = 8192  # up to here, a copy costs about as much as a reduction


class Saved(NamedTuple):
    #: The old contents; `None` if they were finite and modest, which is all a verdict needs.
    values: Tensor | None


def save_operands(
    op: Op, args: Args, kwargs: Kwargs, written: list[Tensor], *, whole: bool
) -> dict[int, Saved]:
    """By the id of each operand that the call overwrites."""
    if op.key in rows.DRAWS and op.writes:
        return {}
    if op.key in rows.HARMLESS_IN_PLACE and written[0].dtype in FLOATS and "out" not in kwargs:
        return {}
    by_range = op.key in rows.JUDGED_BY_RANGE and not whole
    storages = set(map(storage_of, written))
    return {
        id(tensor): _save(tensor, by_range)
        for tensor in operands_of(args, kwargs)
        if storage_of(tensor) in storages
    }


def storage_of(tensor: Tensor) -> int:
    """Equal for plain tensors that share a storage."""
    try:
        return storage_key(tensor) if type(tensor) in PLAIN else id(tensor)
    except RuntimeError:  # it has none
        return id(tensor)


def copy_of(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def _save(tensor: Tensor, by_range: bool) -> Saved:
    if not is_ordinary(tensor):
        with unobserved():
            values = contents(tensor)
            return Saved(None if values is None else values.clone())
    large = by_range and tensor.dtype in FLOATS and tensor.numel() > _SMALL
    if large and magnitude(tensor) < min(0.99 * limits(tensor.dtype)[1], 1e9):  # below any mask
        return Saved(None)
    return Saved(copy_of(tensor))
