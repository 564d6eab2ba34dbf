"""Cuts a call on large tensors into small calls, so that a verdict needs little memory.

An elementwise call is cut anywhere. Most others work row by row, and are cut along the leading
dimensions: no table says which, so a cut counts only if the call, run again on those rows of the
operands, gives those rows of the result. Where no cut does, each slab of the result is judged
against digests of the operands, which tells less.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from .._core import marks
from .._core.call import Call, pick
from .._core.contents import computable
from .._core.microscope import largest_finite
from .._core.parts import Slab, broadcast_slab, is_large, slabs, some
from .._core.value import Value
from .._ops.limits import FLOATS, INTEGERS, is_inexact
from .._ops.table import Kind

#: Picks, for a slab of the result, the slab of an operand that goes into it.
_Cut = Callable[[Slab, Value], Slab]


def split(call: Call) -> Iterator[Call]:
    unwieldy = [value for value in call.operands if _is_unwieldy(call, value)]
    if not unwieldy and not any(is_large(result.raw) for result in call.results):
        yield call
        return
    for result in call.results:
        yield from _split_for(call, result, unwieldy)


def _is_unwieldy(call: Call, value: Value) -> bool:
    """Whether the rules would make flags or wide copies of a large operand."""
    if not is_large(value.raw):
        return False
    return (
        bool(value.dtype in INTEGERS or call.policy.thorough or marks.origins_in(value.home))
        or not value.finite
    )


def _split_for(call: Call, result: Value, unwieldy: list[Value]) -> Iterator[Call]:
    shape = result.raw.shape
    if is_large(result.raw) or not unwieldy:
        pieces = slabs(shape)
    else:  # a reduction, which is cut along the dimensions that it keeps
        source = unwieldy[0].raw.shape
        kept = len(list(itertools.takewhile(bool, map(operator.eq, source, shape))))
        pieces = slabs(source, kept)
    cuts = _cuts(call, shape)
    digests: dict[Value, Value] = {}
    for slab in pieces:
        piece = result.slab(slab)
        if _is_plainly_healthy(call, piece):
            piece.mark({})
            continue
        while cuts and not _holds(
            part := call.with_values(partial(_cut_by, cuts[0], slab), [piece])
        ):
            del cuts[0]
        if cuts:
            yield part
            continue
        if not digests and (call.policy.thorough or _is_integer_arithmetic(call, result)):
            yield call.with_values(lambda value: value, [result])  # whose faults no digest shows
            return
        digests = digests or {value: value.condensed() for value in call.operands}
        for digest in digests.values():
            digest.marks  # noqa: B018  (read now, before a result that overwrites it is marked)
        yield replace(
            call.with_values(digests.__getitem__, [piece]), aligned=False, repeatable=False
        )


def _is_integer_arithmetic(call: Call, result: Value) -> bool:
    return call.op.kind is Kind.ARITHMETIC and result.dtype in INTEGERS


def _is_plainly_healthy(call: Call, piece: Value) -> bool:
    if (
        piece.dtype not in FLOATS
        or call.policy.thorough
        or call.hides_a_fault
        or call.op.kind is not Kind.ARITHMETIC
    ):
        return False
    return piece.finite and not any(o.held for v in call.operands for o in marks.origins_in(v.home))


def _cuts(call: Call, shape: Sequence[int]) -> list[_Cut]:
    """The ways to cut the operands, likeliest first."""

    def broadcast(slab: Slab, value: Value) -> Slab:
        return broadcast_slab(slab, value.raw.shape, len(shape))

    def leading(spared: int, slab: Slab, value: Value) -> Slab:
        """The other operands are spared the last cuts: all the keys serve each row of queries."""
        cut = slab if value is call.operands[0] else slab[: max(0, len(slab) - spared)]
        matching = itertools.takewhile(bool, map(operator.eq, value.raw.shape, shape))
        return cut[: len(list(matching))]

    if call.aligned:
        return [broadcast]
    return (
        [*(partial(leading, spared) for spared in (0, 1, len(shape))), broadcast]
        if call.repeatable
        else []
    )


def _cut_by(cut: _Cut, slab: Slab, value: Value) -> Value:
    return value.slab(cut(slab, value))


def _holds(part: Call) -> bool:
    """Whether a part is small, and is truly the call that made its slab of the result."""
    if part.aligned:
        return True
    if any(_is_unwieldy(part, value) for value in part.operands):
        return False
    (piece,) = part.results
    again = pick(part.rerun(), piece)
    if again is None or again.dtype is not piece.dtype:
        return False
    if not is_inexact(piece.dtype):
        return torch.equal(again, piece.raw)
    slack = 0.02 * largest_finite([piece.raw])  # a smaller product adds up in another order
    return not some(
        ~torch.isclose(computable(again), piece.data, rtol=0, atol=slack, equal_nan=True)
    )
