"""The screen for a small tensor in host memory, where calling a kernel costs more than the look.

It reads the bytes and calls no op, so no dispatch mode, tracer or profiler sees it.
"""

import ctypes
import inspect
import platform
import sys
from math import inf, sqrt
from typing import Any

import numpy
import torch
from torch import Tensor

from .contents import PLAIN, has_memory

#: Beyond 10,000 elements, OpenBLAS wakes its threads for a float32 product, except on x86.
_MAX_BYTES = 1 << 17 if platform.machine() in ("x86_64", "AMD64") else 1 << 15
_MAX_TOPS = 2048  # beyond which a product is quicker than picking bytes
_FEW = 32  # integers, which are listed
_FAR = 1 << 40  # an address that cannot be a mere offset
_WIDTHS = {torch.bfloat16: 2, torch.float32: 4, torch.float64: 8, torch.int64: 8}
_INT64 = torch.int64
_LITTLE_ENDIAN = sys.byteorder == "little"
_FLOAT32, _LARGEST = numpy.dtype("float32"), sys.float_info.max
_bytes_at = (ctypes.c_char * _MAX_BYTES).from_address
_integers_at = (ctypes.c_int64 * _FEW).from_address
_array: Any = numpy.frombuffer
_vdot = inspect.unwrap(numpy.vdot)  # which, unlike `dot`, does not answer to numpy's `seterr`


def glance(tensor: Tensor, tight: bool = False) -> float:
    """A bound on the magnitudes, vast unless `tight`. NaN and inf mean "look closer"."""
    width = _WIDTHS.get(dtype := tensor.dtype)
    if not width or type(tensor) not in PLAIN or not tensor.is_cpu:
        return inf
    try:
        if (size := tensor.nbytes) > _MAX_BYTES:
            return inf
        address = tensor.data_ptr()
        if not (address > _FAR and tensor.is_contiguous()) and not _is_one_run(tensor):
            return inf
    except RuntimeError:  # no storage: sparse, mkldnn or wrapped
        return inf
    if not tight and size <= _MAX_TOPS * width and dtype is not _INT64:
        # A float's top byte is its sign and seven bits of its exponent: all set, in NaN and inf.
        tops = _bytes_at(address)[width - 1 if _LITTLE_ENDIAN else 0 : size : width]
        return inf if 0x7F in tops or 0xFF in tops else _LARGEST
    if width == 4:
        values = _array(_bytes_at(address), _FLOAT32, size // 4)
        return sqrt(_vdot(values, values))
    if dtype is _INT64 and tight and size <= 8 * _FEW:
        return max(map(abs, _integers_at(address)[: size // 8]), default=0)
    return inf


def _is_one_run(tensor: Tensor) -> bool:
    """Whether there are `nbytes` at its address, which hold all its elements."""
    if not has_memory(tensor):
        return False
    whole = not tensor.storage_offset() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return whole or tensor.is_contiguous()
