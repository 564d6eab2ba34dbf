"""What a deferred verdict needs besides ranges: whether a pole was met, or an integer wrapped."""

import operator
from typing import Any

from torch import Tensor

from .._judge.integers import is_wrapped, unwrapped
from .._judge.prepare import prepare
from .._ops import poles
from .._ops.arguments import Args, Kwargs, given, operands_of
from .._ops.limits import INTEGERS, limits
from .._ops.table import Op
from .._policy.settings import Policy
from .._screen.calls import is_suspect
from .._screen.contents import contents
from .._screen.deferred import Buffer, Flag, Slot
from .._screen.saving import Saved
from .._site.site import here

_MONOTONIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def pole(buffer: Buffer, op: Op, args: Args, kwargs: Kwargs) -> Flag | None:
    inputs = given(args, kwargs)[:: -1 if op.is_reflected else 1]
    if (known := poles.known_from_numbers(op.key, inputs)) is not None:
        return lambda: known
    inputs = [contents(x) if isinstance(x, Tensor) else x for x in inputs]
    if any(x is None for x in inputs[: 1 if op.key != "div" else 2]):
        return None
    return buffer.flag(poles.at_pole(op.key, inputs))


def wraps_by_range(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """For an integer tensor and a number, the tensor's range tells, with no second run."""
    if op.key not in _MONOTONIC or kwargs or len(args) != 2 or not op.repeatable:
        return False
    return type(args[1]) is int and isinstance(args[0], Tensor) and args[0].dtype in INTEGERS


def range_wraps(op: Op, slot: Slot, number: int) -> Flag:
    def flag() -> bool:
        (floor, ceiling), compute = limits(slot.dtype), _MONOTONIC[op.key]
        pairs: Any = ((number, end) if op.is_reflected else (end, number) for end in slot.bounds)
        return 0 not in slot.shape and not all(floor <= compute(*p) <= ceiling for p in pairs)

    return flag


def wraparound(
    buffer: Buffer,
    op: Op,
    args: Args,
    kwargs: Kwargs,
    results: list[Tensor],
    written: list[Tensor],
    saved: dict[int, Saved],
    policy: Policy,
) -> Flag | None:
    operands = operands_of(args, kwargs)
    if not op.can_wrap([tensor.dtype for tensor in operands], kwargs):
        return None
    if not operands and not is_suspect(op, args, kwargs, results, {}):  # numbers alone tell
        return None
    call = prepare(op, args, kwargs, results, written, saved, policy, here())
    exact = unwrapped(call, call.results[0]) if call.results else None
    return None if exact is None else buffer.flag(is_wrapped(call.results[0], exact))
