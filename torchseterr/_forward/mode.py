"""The function mode: the path that every torch call takes."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._actions import contained, paused, warn_unchecked
from .._cached import cached
from .._core.call import Backward
from .._core.glance import glance
from .._core.marks import MARKED
from .._core.steps import MOMENTS
from .._core.unwritten import UNWRITTEN
from .._event import NumericalError
from .._ops.arguments import Args, Kwargs
from .._ops.table import OPS, Kind, Op, describe
from .._policy.scopes import SCOPE
from .._site.tracebacks import end_at_the_call
from .._torch_private import (
    dual_level,
    function_modes,
    is_default_device_mode,
    keep_from_dynamo,
    mode_at,
    mode_count,
    next_sequence_number,
    pop_mode,
    push_mode,
    set_function_modes,
)
from .full_check import call_in_full, conclude, touches_marks
from .hidden import may_hide_a_fault
from .notes import leave_note
from .screen import screen_one

_T = TypeVar("_T")
_SIMPLE = frozenset((Tensor, torch.nn.Parameter, int, float, str, list, tuple, torch.Size))
_NONE: dict[str, Any] = {}
_HALF = torch.float16  # the one dtype that a joined integer can overflow
_current_scope = SCOPE.get


#: Stands between the mode and each call. It gets the op, its arguments, and a function that
#: makes the call with the usual checks.
Detour = Callable[[Op, Args, Kwargs, Callable[[], Any]], Any]


class Checker(TorchFunctionMode):
    def __init__(self, backward: Backward | None = None, detour: Detour | None = None) -> None:
        super().__init__()
        self.backward, self.detour = backward, detour

    @cached
    def direct(self) -> "Checker":
        return Checker(self.backward)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The short path: make the call, note its site for backward, and screen its result.

        It serves a call that writes to no operand and meets no mark, under an ordinary policy.
        Every other call goes to `call_in_full`, and a result that fails the screen to `conclude`.
        """
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        try:
            op = OPS[func]
        except (KeyError, TypeError):
            op = _described(func)
        if op.inert:
            return func(*args, **kwargs) if kwargs else func(*args)
        policy = _current_scope().policy
        next(MOMENTS)
        try:
            if self.detour:
                proceed = partial(
                    Checker.__torch_function__, self.direct, func, types, args, kwargs
                )
                return self.detour(op, args, kwargs or _NONE, proceed)
            if not policy.ordinary or ((MARKED or UNWRITTEN) and touches_marks(args, kwargs)):
                return call_in_full(op, args, kwargs or _NONE, self.backward)
            if op.can_hide and may_hide_a_fault(op, args, kwargs or _NONE):
                return call_in_full(op, args, kwargs or _NONE, self.backward)
            if op.idle:
                return func(*args, **kwargs) if kwargs else func(*args)
            if op.variable:
                op = op.resolve(args, kwargs or _NONE)
            if (
                op.special
                or dual_level() >= 0
                or (policy.keeps_calls and torch.is_grad_enabled())
                or not (op.only_copies or (args and type(args[0]) in _SIMPLE))
                or (kwargs and (kwargs.get("out") is not None or kwargs.get("inplace") is True))
            ):
                return call_in_full(op, args, kwargs or _NONE, self.backward)

            first = next_sequence_number()
            result = func(*args, **kwargs) if kwargs else func(*args)
            if op.converts and result is args[0]:
                return result
            try:
                suspect = None
                if type(result) is Tensor:
                    if result.requires_grad and not op.quiet:
                        leave_note(op, (result,), first, policy)
                    if (
                        op.only_copies
                        or (op.joins and result.dtype is not _HALF)
                        or glance(result) < inf
                    ):
                        return result
                    if (suspect := screen_one(op, args, kwargs or _NONE, result)) is False:
                        return result
            except Exception as error:
                warn_unchecked(op.name, error)
                return result
            conclude(op, args, kwargs or _NONE, result, first, suspect, self.backward)
            return result
        except NumericalError as error:
            end_at_the_call(error)
            raise


def _described(func: Callable[..., object]) -> Op:
    with contained("a function that is new to torchseterr"):
        return describe(func)
    return Op(func, "", Kind.INERT)


keep_from_dynamo(Checker.__torch_function__)


def present_checker() -> Checker | None:
    for position in range(mode_count()):
        if type(mode := mode_at(position)) is Checker:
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


def with_checker(
    checker: Checker | None, function: Callable[..., _T], /, *args: Any, **kwargs: Any
) -> _T:
    """Calls `function` with `checker` in place of this thread's, or with none.

    Not a context manager: Ctrl-C can stop one of those before it has put the mode back.
    """
    previous = present_checker()
    try:
        place_checker(checker)
        return function(*args, **kwargs)
    finally:
        try:
            place_checker(previous)
        except BaseException:  # an interrupt
            place_checker(previous)
            raise


def unchecked(function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """Calls `function` with no mode, and with the other patches told to stand aside."""
    was_paused = paused.active
    try:
        paused.active = True
        UNWRITTEN.clear()  # what it writes goes unseen
        return with_checker(None, function, *args, **kwargs)
    finally:
        paused.active = was_paused


def is_lifted() -> bool:
    """Whether the mode is off because a call further up has taken it off, and will put it back."""
    lifting = (Checker.__torch_function__.__code__, with_checker.__code__)
    return any(frame.f_code in lifting for frame, _ in traceback.walk_stack(sys._getframe()))
