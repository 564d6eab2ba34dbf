"""The function mode: the path that every torch call takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import isfinite
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._event import NumericalError
from .._judge.marks import MARKED
from .._ops.limits import FLOATS
from .._ops.table import IN_FULL, NOTE, OPS, PASS, PASS_UNLESS_MARKED, SCREEN, describe
from .._policy.scopes import SCOPE
from .._site.tracebacks import end_at_the_call
from .._torch_private import (
    dispatch_mode_count,
    forward_ad,
    function_modes,
    is_default_device_mode,
    is_jit_tracing,
    keep_from_dynamo,
    next_sequence_number,
    set_function_modes,
)
from .calls import call_in_full, conclude, touches_marks
from .notes import leave_note

if TYPE_CHECKING:
    from .backward import Pass

_NO_KEYWORDS: dict[str, Any] = {}
_sum, _current_scope = torch.sum, SCOPE.get


class Checker(TorchFunctionMode):
    def __init__(self, backward: "Pass | None" = None) -> None:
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
            if (
                lane == IN_FULL
                or not policy.ordinary
                or (MARKED and touches_marks(args, kwargs))
                or forward_ad._current_level >= 0
            ):
                return call_in_full(op, args, kwargs or _NO_KEYWORDS, self.backward)
            if lane == PASS_UNLESS_MARKED:
                return func(*args, **kwargs) if kwargs else func(*args)
            if not (args and type(args[0]) is Tensor) and lane >= SCREEN - 1:
                return call_in_full(op, args, kwargs or _NO_KEYWORDS, self.backward)
            if kwargs and (kwargs.get("out") is not None or kwargs.get("inplace") is True):
                return call_in_full(op, args, kwargs, self.backward)

            first = next_sequence_number()
            result = values = func(*args, **kwargs) if kwargs else func(*args)
            if type(result) is Tensor:
                if lane == NOTE or (lane != SCREEN and result.dtype is args[0].dtype):
                    if result.requires_grad:
                        leave_note(op, (result,), first, policy)
                    return result
                if result.dtype in FLOATS and result.is_cpu and not (dispatch_mode_count() or is_jit_tracing()):
                    try:
                        if result.data_ptr():  # raises or is null unless the tensor is plain
                            if result.requires_grad:
                                leave_note(op, (result,), first, policy)
                                values = result.detach()
                            if isfinite(_sum(values).item()):
                                return result
                    except RuntimeError:
                        pass
            return conclude(op, args, kwargs or _NO_KEYWORDS, result, first, self.backward)
        except NumericalError as error:
            end_at_the_call(error)
            raise


keep_from_dynamo(Checker.__torch_function__)


def present_checker() -> Checker | None:
    return next((mode for mode in function_modes() if type(mode) is Checker), None)


def place_checker(checker: Checker | None) -> None:
    """Makes `checker` ours on this thread's stack: beneath the modes that will pop themselves."""
    modes = [mode for mode in function_modes() if type(mode) is not Checker]
    if checker is not None:
        modes.insert(sum(map(is_default_device_mode, modes[:1])), checker)
    set_function_modes(modes)


@contextmanager
def checker_in_place(checker: Checker | None) -> Iterator[None]:
    previous = present_checker()
    place_checker(checker)
    try:
        yield
    finally:
        place_checker(previous)
