"""Watches the aten ops inside a call or node that is run again, to see which one failed."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._ops import poles
from .._ops.arguments import leaves, map_arguments, map_leaves, tensors_in
from .._ops.limits import FLOATS, WIDER, is_inexact, limits, mask_level
from .._ops.names import namespace
from .._ops.table import Kind, Op, describe
from .._screen.immediate import is_finite, magnitude
from .._torch_private import TorchDispatchMode
from .masks import first_index


@dataclass
class Inner:
    """The inner op in which a bad value was born."""

    op: Op
    category: str
    args: list[Any]
    kwargs: dict[str, Any]
    result: Tensor
    index: tuple[int, ...]
    #: Its result at `index` when it runs in a wider dtype.
    wide: complex | None = None
    #: It, or an op before it, overflowed.
    overflowed: bool = False
    #: A constant that an op before it used, and the dtype in which that constant is zero.
    vanished: tuple[float, torch.dtype] | None = None
    #: An op before it that turned nonzero values into zero.
    underflowed_in: str | None = None
    #: How many ops did arithmetic.
    of: int = 1


@dataclass(eq=False)
class _Seen:
    births: list[Inner] = field(default_factory=list)
    vanished: tuple[float, torch.dtype] | None = None
    underflowed_in: str | None = None
    count: int = 0


class Microscope(TorchDispatchMode):
    def __init__(self, *, masks: bool = True) -> None:
        """`masks`: the lowest values are masks, and may turn into -inf."""
        super().__init__()
        self.masks = masks
        self.seen = _Seen()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def birth(self) -> Inner | None:
        """The first overflow, or else the first birth of any kind."""
        births = self.seen.births
        found = next((each for each in births if each.overflowed), births[0] if births else None)
        if found:
            found.of = self.seen.count
        return found

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if namespace(func) not in ("aten", "prim", "profiler", "mkldnn"):
            raise RuntimeError(f"{func} may run user code or a collective, so it is not repeated")
        op = describe(func)
        op = op.resolve(args, kwargs) if op.variable else op
        if op.kind not in (Kind.ARITHMETIC, Kind.CAST):
            return func(*args, **kwargs)
        before = [map_leaves(_copy, arg) for arg in args] if op.writes else list(args)
        returned = func(*args, **kwargs)
        self.seen.count += op.kind is Kind.ARITHMETIC
        for result in tensors_in(args[0] if returned is None else returned):
            if result.layout is torch.strided and (result.dtype in FLOATS or result.is_complex()):
                self._look(op, before, kwargs, result)
        return returned

    def _look(self, op: Op, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        seen, inputs = self.seen, [leaf for arg in args for leaf in leaves(arg)]
        tensors = [x for x in inputs if isinstance(x, Tensor) and x.layout is torch.strided]
        if op.elementwise or (op.kind is Kind.CAST and not op.writes):
            _note_zeros(op, inputs, tensors, result, seen)
        if is_finite(result):
            return
        sound, no_nan = _soundness(op, tensors, result, self.masks)
        new_inf, new_nan = result.isinf() & sound, result.isnan() & no_nan
        if new_inf.any():
            exact = new_inf & poles.at_pole(op.key, inputs).to(new_inf.device)
            category, mask = ("divide", exact) if exact.any() else ("over", new_inf)
        elif new_nan.any():
            category, mask = "invalid", new_nan
        else:
            return
        inner = Inner(op, category, args, kwargs, result.clone(), first_index(mask))
        inner.vanished, inner.underflowed_in = seen.vanished, seen.underflowed_in
        inner.wide = _wide_element(inner)
        cured = inner.wide is not None and torch.tensor(inner.wide).to(torch.complex128).isfinite()
        if (
            category == "over"
            and op.key in poles.SINGULAR
            and not (cured or _is_large(tensors, result.dtype))
        ):
            category = inner.category = "divide"
        inner.overflowed = category == "over" or (
            category == "invalid" and bool(cured) and _is_large(tensors, result.dtype)
        )
        seen.births.append(inner)


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _soundness(op: Op, tensors: list[Tensor], result: Tensor, masks: bool) -> tuple[Tensor, Tensor]:
    """Where the operands can explain neither an infinity, nor a NaN, by being one."""
    sound = no_nan = torch.ones((), dtype=torch.bool, device=result.device)
    aligned = op.elementwise or (op.kind is Kind.CAST and not op.writes)
    for tensor in tensors:
        if not is_inexact(tensor.dtype):
            continue
        masked = masks and tensor.real <= mask_level(tensor.dtype, result.dtype)
        odd, nan = ~tensor.isfinite() | masked, tensor.isnan()
        sound = sound & ~(odd if aligned else odd.any()).to(result.device)
        no_nan = no_nan & ~(nan if aligned else nan.any()).to(result.device)
    return sound, no_nan


def _note_zeros(
    op: Op, inputs: list[Any], tensors: list[Tensor], result: Tensor, seen: _Seen
) -> None:
    zero = result == 0
    if not zero.any():
        return
    for x in inputs:
        constant = x.item() if isinstance(x, Tensor) and not x.dim() else x
        if isinstance(constant, float) and constant and not result.new_tensor(constant):
            seen.vanished = constant, result.dtype
    if op.key in ("mul", "div", "pow", "exp", "addcmul", "to_copy") and not seen.underflowed_in:
        for tensor in tensors[op.key == "addcmul" :]:
            zero = zero & (tensor != 0).to(zero.device) & tensor.isfinite().to(zero.device)
        if zero.any() and 0 not in [x for x in inputs if isinstance(x, int | float)]:
            seen.underflowed_in = op.key


def _wide_element(inner: Inner) -> complex | None:
    wide = WIDER.get(inner.result.dtype)
    if wide is None or inner.op.kind is Kind.CAST:
        return None
    if inner.result.dtype is torch.bfloat16:
        wide = torch.float64  # float32 has no more range

    def widen(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and is_inexact(leaf.dtype):
            return leaf.to(torch.promote_types(leaf.dtype, wide.to_real()), copy=True)
        return wide if leaf is inner.result.dtype else _copy(leaf)

    args, kwargs = map_arguments(widen, inner.args, inner.kwargs)
    try:
        returned = inner.op.func(*args, **kwargs)
    except RuntimeError:  # no kernel for the wider dtype
        return None
    outputs = tensors_in(args[0] if returned is None else returned)
    same = next((each for each in outputs if each.shape == inner.result.shape), None)
    return None if same is None else same[inner.index].item()


def _is_large(tensors: list[Tensor], dtype: torch.dtype) -> bool:
    """Whether squares or sums of the operands can leave the dtype's range."""
    inexact = [tensor for tensor in tensors if is_inexact(tensor.dtype)]
    largest = max((magnitude(tensor[tensor.isfinite()]) for tensor in inexact), default=0)
    count = max((tensor.numel() for tensor in inexact), default=0)
    return max(largest * largest, 1) * count >= limits(dtype)[1]
