"""The numbers inside any tensor that torch can return. Call these under `unobserved`."""

import torch
from torch import Tensor

from .. import _torch_private as private
from .._ops.limits import FLOATS, INTEGERS
from .._torch_private import dispatch_mode_count, in_transform
from .parts import cat

PLAIN, COMMON = (Tensor, torch.nn.Parameter), FLOATS | INTEGERS | {torch.bool}
_COMPUTABLE = {torch.complex32: torch.complex64} | dict.fromkeys(
    (torch.uint16, torch.uint32, torch.uint64), torch.float64
)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a reduction can be called on the tensor as it is, and nobody would notice."""
    if type(tensor) not in PLAIN or dispatch_mode_count() or in_transform() or tensor.is_nested:
        return False
    try:
        if not has_memory(tensor):
            return False
    except RuntimeError:  # no storage: sparse, mkldnn or wrapped
        return False
    return tensor.is_cpu or not is_capturing(tensor.device)


def has_memory(tensor: Tensor) -> bool:
    """Without it (freed, meta, or a zero tensor) the address is just the offset."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def contents(tensor: Tensor) -> Tensor | None:
    """A plain strided tensor of the values, sharing storage if it can. `None` if there are none."""
    if tensor.dtype in COMMON and is_ordinary(tensor):
        return tensor.detach()
    tensor, _ = private.unwrap_transforms(tensor)
    if private.has_own_dispatch(tensor):
        return _subclass_contents(tensor)
    if tensor.is_meta or private.is_zero_tensor(tensor) or is_capturing(tensor.device):
        return None
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.detach().to_dense()
    if tensor.is_nested:
        pieces = [part.reshape(-1) for part in tensor.detach().unbind()]
        whole = tensor.is_contiguous() or not pieces
        return tensor.detach().values() if whole else cat(pieces)
    if tensor.layout is torch.sparse_coo:
        return private.coo_parts(tensor)[1].detach()
    if tensor.layout is not torch.strided:
        return tensor.detach().values().data  # a plain view would still count as sparse
    known = tensor.dtype in INTEGERS or tensor.dtype is torch.bool or tensor.is_complex()
    if not (known or tensor.is_floating_point()) or "_x2" in str(tensor.dtype):  # bits, or packed
        return None
    if tensor.numel() and not tensor.untyped_storage().nbytes():  # freed
        return None
    return tensor.detach()


def _subclass_contents(tensor: Tensor) -> Tensor | None:
    if private.is_in_flight(tensor) or (
        hasattr(tensor, "device_mesh") and private.has_fake_peers()
    ):
        return None
    if isinstance(tensor, torch.masked.MaskedTensor):
        data, mask = (contents(part) for part in private.masked_parts(tensor))
        return None if data is None or mask is None else data.masked_fill(~mask, 0)
    flatten = getattr(tensor, "__tensor_flatten__", None)
    names = flatten()[0] if flatten else [*vars(tensor), *getattr(tensor, "__slots__", ())]
    inner = (getattr(tensor, name, None) for name in names)
    wrapped = [t for t in inner if isinstance(t, Tensor) and t.dtype is tensor.dtype]
    pieces = [part for part in map(contents, wrapped) if part is not None and part.numel()]
    if len(pieces) > 1:
        return cat([part.reshape(-1) for part in pieces])
    return pieces[0] if pieces else None


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is just its contents, so that a call on those is the same call."""
    return (is_ordinary(tensor) and not tensor.is_quantized) or (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or private.has_own_dispatch(tensor))
        and not private.unwrap_transforms(tensor)[1]
    )


def computable(values: Tensor) -> Tensor:
    """`values` in a dtype that reductions and comparisons support."""
    if values.dtype in FLOATS:
        return values
    if values.is_floating_point():  # float8
        return values.float()
    return values.to(_COMPUTABLE.get(values.dtype, values.dtype))


def is_capturing(device: torch.device) -> bool:
    """While a CUDA graph is captured no kernel runs, and a read by the host is an error."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def device_for(dtype: torch.dtype, device: torch.device) -> torch.device:
    """Where to compute in a wider dtype: on the device, or on the host if it has no such dtype.

    Apple's MPS has no float64. Every wider computation asks here, so verdicts do not differ.
    """
    try:
        torch.empty(0, dtype=dtype, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device


def widen(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(device_for(dtype, values.device)).to(dtype)


def storage_of(tensor: Tensor) -> int:
    """Equal for plain tensors that share a storage."""
    try:
        return private.storage_key(tensor) if type(tensor) in PLAIN else id(tensor)
    except RuntimeError:  # it has none
        return id(tensor)
