"""The function mode: the path that every torch call takes."""

from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._event import NumericalError
from .._judge.marks import MARKED
from .._ops.table import (
    CONVERT,
    FILL,
    IN_FULL,
    NOTE,
    OPS,
    PASS,
    PASS_UNLESS_MARKED,
    RESOLVE,
    describe,
)
from .._policy.scopes import SCOPE
from .._screen.calls import is_clear, is_safe_count
from .._screen.glance import glance
from .._site.tracebacks import end_at_the_call
from .._torch_private import (
    forward_ad,
    function_modes,
    is_default_device_mode,
    keep_from_dynamo,
    mode_count,
    next_sequence_number,
    pop_mode,
    push_mode,
    set_function_modes,
)
from .calls import call_in_full, conclude, touches_marks
from .notes import leave_note
from .passes import Pass

_SIMPLE = frozenset((Tensor, torch.nn.Parameter, int, float, str, list, tuple, torch.Size))
_NONE: dict[str, Any] = {}
_current_scope = SCOPE.get


class Checker(TorchFunctionMode):
    def __init__(self, backward: Pass | None = None) -> None:
        super().__init__()
        self.backward = backward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        try:
            op = OPS[func]
        except (KeyError, TypeError):
            op = describe(func)
        lane = op.lane
        if lane == PASS:
            return func(*args, **kwargs) if kwargs else func(*args)
        policy = _current_scope().policy
        try:
            if not policy.ordinary or (MARKED and touches_marks(args, kwargs)):
                return call_in_full(op, args, kwargs or _NONE, self.backward)
            if lane == PASS_UNLESS_MARKED:
                return func(*args, **kwargs) if kwargs else func(*args)
            if lane == RESOLVE:
                op = op.resolve(args, kwargs or _NONE)
                lane = op.lane
            if lane == IN_FULL and is_safe_count(op, args, kwargs or _NONE):
                return func(*args)
            if (
                lane == IN_FULL
                or forward_ad._current_level >= 0
                or (lane != NOTE and not (args and type(args[0]) in _SIMPLE))
                or (kwargs and (kwargs.get("out") is not None or kwargs.get("inplace") is True))
            ):
                return call_in_full(op, args, kwargs or _NONE, self.backward)

            first = next_sequence_number()
            result = func(*args, **kwargs) if kwargs else func(*args)
            if lane == CONVERT and result is args[0]:
                return result
            if type(result) is Tensor:
                if result.requires_grad and not op.quiet:
                    leave_note(op, (result,), first, policy)
                if lane == NOTE or (lane >= FILL and glance(result) < inf):
                    return result
                if is_clear(op, args, kwargs or _NONE, result):
                    return result
            return conclude(op, args, kwargs or _NONE, result, first, self.backward)
        except NumericalError as error:
            end_at_the_call(error)
            raise


keep_from_dynamo(Checker.__torch_function__)


def present_checker() -> Checker | None:
    for mode in function_modes():
        if type(mode) is Checker:
            return mode
    return None


def place_checker(checker: Checker | None) -> Checker | None:
    """Puts `checker` on this thread's stack, in place of ours, which it returns.

    It goes beneath the other modes, because each of those will pop whatever is on top.
    """
    previous, modes, count = None, [], mode_count()
    if count == 1 and type(only := pop_mode()) is Checker:
        previous, count = only, 0
    elif count == 1:
        push_mode(only)
    if not count:  # the common case, which comes up several times in each step
        if checker is not None:
            push_mode(checker)
        return previous
    for mode in function_modes():
        if type(mode) is Checker:
            previous = mode
        else:
            modes.append(mode)
    if checker is not None:
        modes.insert(bool(modes) and is_default_device_mode(modes[0]), checker)
    set_function_modes(modes)
    return previous


class checker_in_place:
    def __init__(self, checker: Checker | None) -> None:
        self.checker = checker

    def __enter__(self) -> None:
        self.previous = place_checker(self.checker)

    def __exit__(self, *exception: object) -> None:
        place_checker(self.previous)
