"""Makes an error's traceback end at the user's call."""

import traceback
from collections.abc import Callable
from functools import wraps
from types import FrameType, TracebackType
from typing import Any, TypeVar, cast

from .._event import NumericalError
from .._torch_private import keep_from_dynamo
from .owners import Owner, is_ours, owner_of

_F = TypeVar("_F", bound=Callable[..., Any])


def end_at_the_call(error: BaseException) -> None:
    """Call in an `except` block, and follow with a bare `raise`, which adds no frame."""
    head, last = error.__traceback__, None
    entry = head
    while entry:
        last = entry if _is_the_programs(entry.tb_frame) else last
        entry = entry.tb_next
    if head and last:
        last.tb_next, error.__traceback__ = None, head.tb_next
    elif head:
        # torch's own frames, such as `backward`'s, are added as the error passes them. A debugger
        # starts at the last frame, so the program's own is put after them once more.
        callers = [frame for frame, _ in traceback.walk_stack(head.tb_frame)]
        outside = [frame for frame in callers if not is_ours(frame.f_code.co_filename)]
        caller = next(filter(_is_the_programs, outside), None)
        error.__traceback__ = (
            None
            if caller is None or caller is outside[0]
            else TracebackType(None, caller, caller.f_lasti, caller.f_lineno)
        )


def _is_the_programs(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) in (Owner.USER, Owner.LIBRARY)


def entry_point(function: _F) -> _F:
    """For a function of ours that the program calls, and that can report a fault."""

    @wraps(function)
    def entered(*args: Any, **kwargs: Any) -> object:
        try:
            return function(*args, **kwargs)
        except NumericalError as error:
            end_at_the_call(error)
            raise

    keep_from_dynamo(entered, callees=False)
    return cast(_F, entered)
