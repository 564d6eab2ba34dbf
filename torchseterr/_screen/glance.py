"""Screens for a small tensor in host memory, where calling a kernel costs more than the look.

They read its bytes and call no op, so no dispatch mode, tracer or profiler sees them.
"""

import ctypes
import inspect
import math
import sys
from typing import Any

import numpy
import torch
from torch import Tensor

from .contents import PLAIN

_MAX_BYTES = 1 << 17
_MAX_TOPS = 2048  # beyond which a product is quicker than picking bytes
_RUN = 8192  # elements, which is too few for BLAS to wake its threads
_WIDTHS = {torch.bfloat16: 2, torch.float32: 4, torch.float64: 8}
_LITTLE_ENDIAN = sys.byteorder == "little"
_FLOAT32 = numpy.dtype("float32")
_bytes_at = (ctypes.c_char * _MAX_BYTES).from_address
_array: Any = numpy.ndarray
_vdot = inspect.unwrap(numpy.vdot)  # which, unlike `dot`, does not answer to numpy's `seterr`


def is_finite_at_a_glance(tensor: Tensor) -> bool:
    """No means "look closer"."""
    width = _WIDTHS.get(tensor.dtype)
    if not (width and (address := _address(tensor, width))):
        return False
    if (size := tensor.nbytes) > _MAX_TOPS * width:
        return width == 4 and _sum_of_squares(address, size // 4) < math.inf
    # A float's top byte is its sign and seven bits of its exponent: all set, in NaN and inf.
    tops = _bytes_at(address)[width - 1 if _LITTLE_ENDIAN else 0 : size : width]
    return 0x7F not in tops and 0xFF not in tops


def norm_at_a_glance(tensor: Tensor) -> float:
    """A bound on the tensor's magnitudes. NaN and inf mean "look closer"."""
    if tensor.dtype is torch.float32 and (address := _address(tensor, 4)):
        return _sum_of_squares(address, tensor.nbytes // 4) ** 0.5
    return math.inf


def _address(tensor: Tensor, width: int) -> int:
    """The start of a short run of `nbytes` that holds all the tensor's elements, or else 0."""
    if type(tensor) not in PLAIN or not tensor.is_cpu:
        return 0
    try:
        size, offset = tensor.nbytes, tensor.storage_offset()
        if size > _MAX_BYTES or (address := tensor.data_ptr()) <= offset * width:  # no memory
            return 0
        if tensor.is_contiguous() or (not offset and tensor.untyped_storage().nbytes() == size):
            return address
    except RuntimeError:  # no storage: sparse, mkldnn or wrapped
        pass
    return 0


def _sum_of_squares(address: int, count: int) -> float:
    values = _array(count if count < _RUN else _RUN, _FLOAT32, _bytes_at(address))
    total = float(_vdot(values, values))
    return total + _sum_of_squares(address + 4 * _RUN, count - _RUN) if count > _RUN else total
