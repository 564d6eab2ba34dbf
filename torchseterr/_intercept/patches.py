"""Replacements for attributes of torch and Python, in place only while someone needs them."""

import os
import threading
from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from typing import Any

from .._torch_private import require

Undo = Callable[[], object]
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit it locked by another thread
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Patch:
    """A counted context manager around `install`, which returns how to undo itself."""

    def __init__(self, install: Callable[[], list[Undo]]) -> None:
        self.install = install
        self.users = 0
        self.undo: list[Undo] = []

    def __enter__(self) -> None:
        with _lock:
            if not self.users:
                self.undo = self.install()
            self.users += 1

    def __exit__(self, *exception: object) -> None:
        with _lock:
            self.users -= 1
            while self.undo and not self.users:
                self.undo.pop()()


_wrappers: dict[tuple[int, str], tuple[Any, Any]] = {}


def wrap(owner: object, name: str, make: Callable[[Any], Any]) -> Undo:
    """Puts `make(original)` in place of an attribute. It must be harmless when checking is off."""
    key, found = (id(owner), name), require(name, owner)
    original, wrapper = _wrappers.get(key, (None, None))
    # Ours may still be there from before, inside a wrapper that someone put around it.
    if found is not original and unwrap(found, stop=lambda each: each is wrapper) is not wrapper:
        original, wrapper = _wrappers[key] = found, wraps(found)(make(found))
    if found is original:
        setattr(owner, name, wrapper)

    def undo() -> None:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    return undo
