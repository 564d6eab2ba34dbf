"""Keeps the mode and the patches in place for exactly as long as some policy needs them."""

import atexit
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context
from typing import Any

from .._actions import contained, report
from .._core import holds, marks, steps
from .._core.steps import Withholding
from .._event import NumericalError
from .._forward.mode import Checker, is_lifted, place_checker, present_checker
from .._policy import scopes
from .._policy.scopes import DEFAULT, SCOPE
from .._policy.settings import Change
from .._torch_private import Function, graph_task, keep_from_dynamo, thread_target, unobserved
from .patches import Patch, Patches


class _Thread(threading.local):
    #: This thread has the mode, and holds the patches.
    is_checked = False
    #: Made when the thread is first checked, and dropped by Python when the thread ends.
    farewell: "_Farewell | None" = None


class _Farewell:
    """For a thread that ends while it is checked, as one that has called `seterr` does."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            PATCHES.let_go(id(self))
            _withholding.discard(id(self))
            if threading.get_ident() == self.thread:  # a mode left on a thread aborts its exit
                place_checker(None)


_thread = _Thread()
_withholding: set[int] = set()


def synchronise() -> None:
    """Brings this thread's mode and the patches in line with its policies, from any state."""
    present = present_checker()
    is_borrowed = present.backward or present.detour if present else _thread.is_checked
    if is_borrowed and ((present and graph_task() != -1) or is_lifted()):
        return  # a call further up has taken the mode off or replaced it, and will put it back
    if scopes.thread_needs_interception():
        _thread.farewell = holder = _thread.farewell or _Farewell()
        _thread.is_checked = True
        PATCHES.hold(id(holder))
        if present is None or is_borrowed:
            place_checker(Checker())
    elif present or _thread.is_checked:
        _stop_checking()
    policy = scopes.current()
    (_withholding.add if policy.skip or policy.guarded else _withholding.discard)(
        id(_thread.farewell)
    )
    Withholding.anywhere = bool(_withholding)


def _stop_checking() -> None:
    marks.end_watch()
    steps.progress().end()
    place_checker(None)
    PATCHES.let_go(id(_thread.farewell))
    _thread.is_checked = False


def has_lost_the_mode() -> bool:
    """Whether someone else has popped it, as torch's own `TestCase.tearDown` can."""
    return _thread.is_checked and present_checker() is None and not is_lifted()


def synchronise_default() -> None:
    """While the default policy checks, the patches stay, so that new threads get the mode."""
    (PATCHES.hold if scopes.DEFAULT.policy.intercepting else PATCHES.let_go)(id(scopes.DEFAULT))
    synchronise()


@contextmanager
def restoring_default() -> Iterator[None]:
    previous = scopes.DEFAULT.policy
    try:
        yield
    finally:
        scopes.amend_default(Change.to(previous))
        synchronise_default()


def report_held(since: int = -1) -> None:
    """Reports the faults that are still held at the end of a scope."""
    if holds.HELD:
        with contained("the end of a scope"):
            with unobserved():
                due = holds.left_over(since)
            report(due)


def _checked_thread_start(original: Function) -> Function:
    def start(thread: threading.Thread) -> Any:
        run, target = thread.run, thread_target(thread)
        context = getattr(getattr(target, "func", target), "__self__", None)
        # A thread that runs a copied context brings that context's policy along.
        scope = context.get(SCOPE, DEFAULT) if isinstance(context, Context) else DEFAULT

        def run_checked() -> None:
            vars(thread).pop("run", None)
            try:
                with scopes.visiting(scope):
                    synchronise()
                    run()
                    report_held()
            finally:
                if _thread.is_checked:
                    _stop_checking()

        thread.run = run_checked  # type: ignore[method-assign]
        return original(thread)

    return start


def _checked_submit(original: Function) -> Function:
    """A pool's threads may be older than the default, and `to_thread` brings its own policy."""

    def submit(pool: ThreadPoolExecutor, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if any(each.__name__ == "InterpreterPoolExecutor" for each in type(pool).__mro__):
            return original(pool, function, *args, **kwargs)  # which pickles what it is given
        scope = SCOPE.get()

        def run_checked() -> object:
            try:
                with scopes.visiting(scope):
                    synchronise()
                    return function(*args, **kwargs)
            finally:
                synchronise()

        return original(pool, run_checked)

    return submit


PATCHES = Patches(
    lambda: [
        Patch(threading.Thread, "start", _checked_thread_start),
        Patch(ThreadPoolExecutor, "submit", _checked_submit),
    ]
)


@atexit.register
def _at_exit() -> None:
    try:
        report_held()
    except NumericalError as error:  # by now, nothing can change the exit status
        sys.excepthook(type(error), error.with_traceback(None), None)
    finally:
        if _thread.is_checked:
            _stop_checking()


keep_from_dynamo(synchronise, report_held, has_lost_the_mode)
