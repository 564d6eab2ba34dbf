"""Keeps the mode and the patches in place for exactly as long as some policy needs them."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import Context
from types import FrameType
from typing import Any

from .._actions import report
from .._event import NumericalError
from .._judge import holds, marks
from .._judge.backlog import drain, drain_with_orphans
from .._policy import scopes
from .._policy.settings import Change
from .._torch_private import unobserved
from .compiled import COMPILER
from .engine import ENGINE
from .fast_path import FAST_PATH
from .mode import Checker, place_checker, present_checker
from .optimizers import OPTIMIZERS
from .patches import Patch, Undo, wrap
from .processes import inheritance
from .scaler import SCALER


class _Lease:
    """One thread's hold on the patches. It ends with the thread, if not before."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        _EVERYTHING.__enter__()

    def __del__(self) -> None:
        if sys.is_finalizing():
            return
        _EVERYTHING.__exit__()
        if threading.get_ident() == self.thread:  # a mode left on a thread aborts its exit
            place_checker(None)


class _Thread(threading.local):
    lease: _Lease | None = None


_thread = _Thread()
_for_default = ExitStack()


def synchronise() -> None:
    """Brings this thread's mode stack in line with its policies. Call after each change."""
    wanted = scopes.thread_needs_interception()
    present = present_checker()
    if wanted == (present is not None) == (_thread.lease is not None):
        return
    if present is None and _thread.lease and _is_lifted(sys._getframe()):
        return
    if not wanted:
        marks.end_watch()
        place_checker(None)
        _thread.lease = None
        return
    _thread.lease = _thread.lease or _Lease()
    place_checker(present or Checker())


def _is_lifted(frame: FrameType | None) -> bool:
    """Whether we are inside our own code, which has lifted the mode and will put it back."""
    while frame:
        name = frame.f_globals.get("__name__", "")
        if name.startswith(__package__ or "") and name != __name__:
            return True
        frame = frame.f_back
    return False


def synchronise_default() -> None:
    """While the default policy checks, the patches stay, so that new threads get the mode."""
    previous = _for_default.pop_all()
    if scopes.DEFAULT.policy.intercepting:
        _for_default.enter_context(_EVERYTHING)
    previous.close()
    synchronise()


@contextmanager
def restoring_default() -> Iterator[None]:
    previous = scopes.DEFAULT.policy
    try:
        yield
    finally:
        scopes.amend_default(Change.to(previous))
        synchronise_default()


def settle(since: int = -1) -> None:
    """Reports what is still waiting at the end of a scope."""
    report(drain_with_orphans())
    if holds.HELD:
        with unobserved():
            due = holds.left_over(since)
        report(due)


def _checked_start(original: Callable[..., Any]) -> Callable[..., Any]:
    def start(thread: threading.Thread) -> Any:
        run, target = thread.run, getattr(thread, "_target", None)
        context = getattr(getattr(target, "func", target), "__self__", None)
        # A thread that runs a copied context brings that context's policy along.
        scope = (
            context.get(scopes.SCOPE, scopes.DEFAULT)
            if isinstance(context, Context)
            else scopes.DEFAULT
        )

        def run_checked() -> None:
            vars(thread).pop("run", None)
            try:
                with scopes.visiting(scope):
                    synchronise()
                    run()
                    settle()
            finally:
                _thread.lease = None

        thread.run = run_checked  # type: ignore[method-assign]
        return original(thread)

    return start


def _checked_submit(original: Callable[..., Any]) -> Callable[..., Any]:
    """A pool's threads may be older than the default, and `to_thread` brings its own policy."""

    def submit(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope = scopes.SCOPE.get()

        def run_checked() -> Any:
            try:
                with scopes.visiting(scope):
                    synchronise()
                    result = function(*args, **kwargs)
                    report(drain())
                    return result
            finally:
                synchronise()

        return original(pool, run_checked)

    return submit


def _install() -> list[Undo]:
    with ExitStack() as attempt:
        for patch in (ENGINE, SCALER, OPTIMIZERS, FAST_PATH, COMPILER):
            attempt.enter_context(patch)
        patches = attempt.pop_all()
    return [
        patches.close,
        wrap(threading.Thread, "start", _checked_start),
        wrap(ThreadPoolExecutor, "submit", _checked_submit),
        inheritance(),
    ]


_EVERYTHING = Patch(_install)


@atexit.register
def _at_exit() -> None:
    try:
        settle()
    except NumericalError as error:
        sys.excepthook(type(error), error.with_traceback(None), None)
        if os.name == "posix":
            # Python ignores an error here. C's exit handlers run last, with all else cleaned up.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    finally:
        _thread.lease = None
