"""Parts of a tensor: the elements that a boolean tensor picks, and slabs of a large one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch_private import no_autocast

#: A verdict makes some sixty bytes of flags and wider copies for each element that it looks at.
#: So a tensor with more elements than this is never looked at whole.
LARGE = 1 << 20
_MAX_SLABS = 128

Slab = tuple[slice, ...]


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() > LARGE


def slabs(shape: Sequence[int], dims: int | None = None) -> list[Slab]:
    """Cuts a large shape into pieces, in the order of its elements, along its first `dims`."""
    inner = math.prod(shape)
    if inner <= LARGE:
        return [()]
    size = max(LARGE // 4, inner // _MAX_SLABS, 1)
    pieces: list[Slab] = [()]
    for length in shape[:dims]:
        inner //= length
        step = max(1, size // inner)
        pieces = [(*piece, slice(i, i + step)) for piece in pieces for i in range(0, length, step)]
        if inner <= size:
            break
    return pieces


def broadcast_slab(slab: Slab, shape: Sequence[int], rank: int) -> Slab:
    """The slab of an operand of this shape that goes into `slab` of a result of this rank."""
    own = slab[rank - len(shape) :]
    return tuple(
        cut if length > 1 else slice(0, 1) for cut, length in zip(own, shape, strict=False)
    )


def some(mask: Tensor) -> bool:
    """`mask.any()`, which on the CPU is ten times slower."""
    if not mask.numel():
        return False
    if not any(mask.stride()):  # one value, expanded
        return bool(mask.as_strided((), ()))
    return bool(mask.view(torch.uint8).amax())


def first_index(mask: Tensor) -> tuple[int, ...]:
    flat = int(mask.reshape(-1).to(torch.uint8).argmax())
    index = []
    for size in reversed(mask.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, which under autocast would refuse the other half-precision dtype."""
    with no_autocast():
        return torch.stack(list(tensors))


def cat(tensors: Sequence[Tensor]) -> Tensor:
    with no_autocast():
        return torch.cat(list(tensors))
