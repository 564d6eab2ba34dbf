"""Watches the aten ops inside a call or node that is run again, to see which one failed."""

import cmath
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ops import poles, rows
from .._ops.arguments import leaves, map_arguments, map_leaves, tensors_in
from .._ops.limits import FLOATS, is_inexact, limits, mask_level, more_range_than
from .._ops.names import namespace
from .._ops.table import Kind, Op, describe
from .._torch_private import TorchDispatchMode, schemas
from . import parts
from .births import infinity_category
from .contents import device_for
from .parts import Slab, broadcast_slab, is_large, slabs, some
from .screens import extremes, is_finite
from .value import Value

_SILENCE = ("ignore", None, Warning, re.compile(r"torch(seterr)?\b"), 0)


@contextmanager
def traceless() -> Iterator[None]:
    """For running something again: records no graph, and repeats none of torch's warnings."""
    with without_warnings(_SILENCE), torch.inference_mode(False), torch.no_grad():
        yield  # in inference mode, composite ops would hide their parts


@contextmanager
def without_warnings(silence: object = ("ignore", None, Warning, None, 0)) -> Iterator[None]:
    # `catch_warnings` would make Python forget which warnings it has already shown.
    filters: Any = warnings.filters
    filters.insert(0, silence)
    try:
        yield
    finally:
        filters.remove(silence)


class _Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds


class PrivateDraws(_Watcher):
    """Keeps a rerun off the global random streams, by giving each draw a generator of its own.

    Drawing from them and rewinding afterwards would make other threads draw numbers twice.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        named = {each.name: each.default_value for each in schemas(func)[0].arguments}
        named |= dict(zip(named, args, strict=False), **kwargs)
        if "generator" in named and named["generator"] is None:
            device = named.get("device") or next((t.device for t in tensors_in(args)), "cpu")
            kwargs["generator"] = torch.Generator(device)
        elif "generator" not in named and named.get("dropout_p", named.get("dropout")) != 0:
            raise RuntimeError(f"{func} takes no generator, so it is not repeated")
        return func(*args, **kwargs)


@dataclass
class Inner:
    """The inner op in which a bad value was born."""

    op: Op
    category: str
    args: list[Any]
    kwargs: dict[str, Any]
    #: Those of its result, and the first bad element there.
    dtype: torch.dtype
    shape: torch.Size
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


class Microscope(_Watcher):
    def __init__(self, *, masks: bool = True) -> None:
        """`masks`: the lowest values are masks, and may turn into -inf."""
        super().__init__()
        self.masks = masks
        self.first: Inner | None = None
        self.vanished: tuple[float, torch.dtype] | None = None
        self.underflowed_in: str | None = None
        self.count = 0

    def birth(self) -> Inner | None:
        """The first overflow, or else the first birth of any kind."""
        return self.first and replace(self.first, of=self.count)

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
        before = [map_leaves(_copy, args[0]), *args[1:]] if op.writes else list(args)
        returned = func(*args, **kwargs)
        self.count += op.kind is Kind.ARITHMETIC
        for result in op.meaningful(tensors_in(args[0] if returned is None else returned)):
            if result.layout is not torch.strided or not (
                result.dtype in FLOATS or result.is_complex()
            ):
                continue
            for slab in slabs(result.shape) if op.keeps_places else [()]:
                cut = partial(_cut, slab, result.dim())
                self._look(op, [map_leaves(cut, arg) for arg in before], kwargs, result[slab])
        return returned

    def _look(self, op: Op, args: list[object], kwargs: dict[str, Any], result: Tensor) -> None:
        if self.first and self.first.overflowed:
            return
        inputs = [leaf for arg in args for leaf in leaves(arg)]
        tensors = [x for x in inputs if isinstance(x, Tensor) and x.layout is torch.strided]
        if op.keeps_places:
            self._note_zeros(op, inputs, tensors, result)
        if is_finite(result) or not (found := self._new_element(op, inputs, tensors, result)):
            return
        inner = Inner(op, found[0], args, kwargs, result.dtype, result.shape, found[1])
        inner.vanished, inner.underflowed_in = self.vanished, self.underflowed_in
        inner.wide = _wide_element(inner, tensors)
        cured = inner.wide is not None and cmath.isfinite(inner.wide)
        if inner.category == "over" and op.key in poles.SINGULAR:
            inner.category = infinity_category(not (cured or could_overflow(tensors, result.dtype)))
        inner.overflowed = inner.category == "over" or (
            inner.category == "invalid" and cured and could_overflow(tensors, result.dtype)
        )
        if self.first is None or inner.overflowed:
            self.first = inner

    def _new_element(
        self, op: Op, inputs: list[object], tensors: list[Tensor], result: Tensor
    ) -> tuple[str, tuple[int, ...]] | None:
        """The category and index of the first bad element that no operand explains by being one."""
        odd = nan = torch.zeros((), dtype=torch.bool, device=result.device)
        for tensor in (each for each in tensors if is_inexact(each.dtype)):
            level = mask_level(tensor.dtype, result.dtype) if self.masks else -math.inf
            if op.keeps_places:
                odd = odd | (~tensor.isfinite() | (tensor.real <= level)).to(odd.device)
                nan = nan | tensor.isnan().to(odd.device)
            else:
                lowest, highest = extremes(tensor)
                odd, nan = (
                    odd | (not level < lowest <= highest < math.inf),
                    nan | math.isnan(lowest),
                )
        for part in Value("", result).slabs():
            if some(new := part.inf & ~odd):
                exact = new & poles.at_pole(op.key, inputs).to(new.device)
                return infinity_category(some(exact)), part.first(exact if some(exact) else new)
            if some(new := part.nan & ~nan):
                return "invalid", part.first(new)
        return None

    def _note_zeros(
        self, op: Op, inputs: list[object], tensors: list[Tensor], result: Tensor
    ) -> None:
        if not some(zero := result == 0):
            return
        for x in inputs:
            constant = x.item() if isinstance(x, Tensor) and not x.dim() else x
            if isinstance(constant, float) and vanishes(constant, result.dtype):
                self.vanished = constant, result.dtype
        if (factors := rows.SHRINKING.get(op.key)) and not self.underflowed_in:
            for tensor in tensors[factors]:
                zero = zero & (tensor != 0).to(zero.device) & tensor.isfinite().to(zero.device)
            if some(zero) and 0 not in [x for x in inputs if isinstance(x, int | float)]:
                self.underflowed_in = op.key


def vanishes(constant: float, dtype: torch.dtype) -> bool:
    """Whether a constant that is not zero rounds to zero in the dtype."""
    return bool(constant) and not torch.tensor(constant, dtype=dtype)


def _copy(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _cut(slab: Slab, rank: int, leaf: object) -> object:
    return (
        leaf[broadcast_slab(slab, leaf.shape, rank)] if slab and isinstance(leaf, Tensor) else leaf
    )


def _wide_element(inner: Inner, tensors: list[Tensor]) -> complex | None:
    wide = more_range_than(inner.dtype)
    if wide is None or inner.op.kind is Kind.CAST:
        return None
    if math.prod(inner.shape) > parts.LARGE or any(map(is_large, tensors)):
        return None
    device = device_for(wide, tensors[0].device) if tensors else None

    def wider(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return wide if leaf is inner.dtype else leaf
        dtype = (
            torch.promote_types(leaf.dtype, wide.to_real())
            if is_inexact(leaf.dtype)
            else leaf.dtype
        )
        return (leaf.to(device) if leaf.dim() or not leaf.is_cpu else leaf).to(dtype, copy=True)

    args, kwargs = map_arguments(wider, inner.args, inner.kwargs)
    try:
        returned = inner.op.func(*args, **kwargs)
    except RuntimeError:  # no kernel for the wider dtype
        return None
    outputs = tensors_in(args[0] if returned is None else returned)
    same = next((each for each in outputs if each.shape == inner.shape), None)
    return None if same is None else same[inner.index].item()


def largest_finite(tensors: Iterable[Tensor]) -> float:
    ends = (
        end for each in tensors for part in Value("", each).slabs() for end in part.finite_ends()
    )
    return max(map(abs, ends), default=0)


def could_overflow(tensors: list[Tensor], dtype: torch.dtype) -> bool:
    """Whether squares or sums of the tensors' finite values can leave the dtype's range."""
    inexact = [tensor for tensor in tensors if is_inexact(tensor.dtype)]
    largest, count = largest_finite(inexact), max((t.numel() for t in inexact), default=0)
    return max(largest * largest, 1) * count >= limits(dtype)[1]
