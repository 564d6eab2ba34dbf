"""Questions about a boolean mask."""

import torch
from torch import Tensor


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
