"""Which policy is in force: a chain of scopes per thread or task, rooted in the default."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import ref

from .._tasks import in_event_loop
from .settings import Change, Policy


class Scope:
    """One link of a chain. Never edited: asyncio tasks share the links that they inherit."""

    def __init__(self, owner: object, change: Change, outer: "Scope", stamp: int = 0) -> None:
        self.owner, self.change, self.stamp = owner, change, stamp
        self.outer: Scope | None = outer
        around = outer.policy
        self.policy: Policy = change.apply(around, enclosed=owner is not None and around.checking)
        if self.policy.intercepting:
            _thread.scopes = [*filter(ref.__call__, _thread.scopes), ref(self)]

    def chain(self) -> list["Scope"]:
        """The scopes from this one outwards, the root left out."""
        chain, scope = [], self
        while scope.outer:
            chain.append(scope)
            scope = scope.outer
        return chain


class Root(Scope):
    """The start of a chain: the default, or a policy that is lent to backward or to a thread."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.outer = policy, None


class _Thread(threading.local):
    def __init__(self) -> None:
        #: Those that some task here may still be in. A `WeakSet` would run Python code when one
        #: dies, and a Ctrl-C that arrives in such code is swallowed.
        self.scopes: list[ref[Scope]] = []
        self.visitors = 0


_thread = _Thread()
OFF = Policy()
DEFAULT = Root(OFF)
SCOPE: ContextVar[Scope] = ContextVar("torchseterr", default=DEFAULT)


def current() -> Policy:
    return SCOPE.get().policy


def enter(owner: object, change: Change, stamp: int = 0) -> None:
    SCOPE.set(Scope(owner, change, SCOPE.get(), stamp))


def leave(owner: object) -> int | None:
    """Ends the innermost scope of `owner`, and returns the stamp that it was entered with.

    A suspended generator can end its scope out of turn, or in a context that never had it.
    """
    chain = SCOPE.get().chain()
    for depth, scope in enumerate(chain):
        if scope.owner is owner:
            _relink(chain[:depth], scope.outer or DEFAULT)
            return scope.stamp
    return None


def amend(change: Change) -> None:
    """Changes the innermost scope, so that its end undoes the change."""
    scope = SCOPE.get()
    if scope.outer is None:
        enter(None, change)
    else:
        SCOPE.set(Scope(scope.owner, scope.change.then(change), scope.outer, scope.stamp))


def amend_default(change: Change) -> None:
    DEFAULT.policy = change.apply(DEFAULT.policy, enclosed=False)
    _relink(SCOPE.get().chain(), DEFAULT)


@contextmanager
def visiting(scope: Scope) -> Iterator[None]:
    """This thread is about to run work that may carry another thread's scope in its context."""
    intercepting = scope.policy.intercepting
    _thread.visitors += intercepting
    try:
        yield
    finally:
        _thread.visitors -= intercepting


def _relink(scopes: list[Scope], outer: Scope) -> None:
    for scope in reversed(scopes):
        outer = Scope(scope.owner, scope.change, outer, scope.stamp)
    SCOPE.set(outer)


def thread_needs_interception() -> bool:
    """Whether the running code, or any other task of this thread, is under a checking policy."""
    if current().intercepting or _thread.visitors:
        return True
    alive = {scope for link in _thread.scopes if (scope := link())}
    if alive.difference(SCOPE.get().chain()):
        return True
    return in_event_loop() and (DEFAULT.policy.intercepting or bool(alive))
