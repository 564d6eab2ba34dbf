"""What each dtype can hold."""

import math
from functools import cache

import torch

WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
    torch.complex32: torch.complex64,
    torch.complex64: torch.complex128,
}
FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
ROOMY = FLOATS - {torch.float16}  # whose sums seldom overflow
INTEGERS = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)
QUANTIZED = frozenset((torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4))


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and highest finite value."""
    if dtype is torch.bool:
        return 0, 1
    if dtype in INTEGERS:
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    try:
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    except (TypeError, NotImplementedError):  # quantized and packed dtypes
        return -math.inf, math.inf


@cache
def narrows(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast can meet a value that does not fit."""
    if target in QUANTIZED:
        return source.is_floating_point
    if source is target or target is torch.bool or source is torch.bool or source in QUANTIZED:
        return False
    return limits(source)[0] < limits(target)[0] or limits(source)[1] > limits(target)[1]


def mask_level(source: torch.dtype, target: torch.dtype) -> float:
    """At and below this, a value on its way from `source` to `target` is an attention mask."""
    level = 0.99 * limits(source)[0] if source.is_floating_point else -math.inf
    return max(level, -1e9) if target is torch.float16 else level


def more_range_than(dtype: torch.dtype) -> torch.dtype | None:
    """The next dtype with more range, which for bfloat16 is not the next wider one."""
    return torch.float64 if dtype is torch.bfloat16 else WIDER.get(dtype)
