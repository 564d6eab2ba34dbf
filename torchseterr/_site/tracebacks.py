"""Makes an error's traceback end at the user's call."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from .._event import NumericalError
from .._torch_private import keep_from_dynamo
from .owners import Owner, owner_of

_F = TypeVar("_F", bound=Callable[..., Any])


def end_at_the_call(error: BaseException) -> None:
    """Call in an `except` block, and follow with a bare `raise`, which adds no frame."""
    head = last = entry = error.__traceback__
    while entry:
        if owner_of(entry.tb_frame.f_code.co_filename) in (Owner.USER, Owner.LIBRARY):
            last = entry
        entry = entry.tb_next
    if head and last:
        last.tb_next = None
        error.__traceback__ = head.tb_next


def entry_point(function: _F) -> _F:
    """For a function of ours that the program calls, and that can report a fault."""

    @wraps(function)
    def entered(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except NumericalError as error:
            end_at_the_call(error)
            raise

    keep_from_dynamo(entered, callees=False)
    return cast(_F, entered)
