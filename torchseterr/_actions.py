"""What happens to a fault that is due: numpy's six actions."""

import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from ._event import Event, NumericalError, NumericalWarning
from ._judge.fault import Fault

#: Each is told of every event that is acted on, in any thread.
LISTENERS: list[Callable[[Event], None]] = []

COLLECTED: ContextVar[list[Fault] | None] = ContextVar("torchseterr faults", default=None)
_shown: dict[tuple[object, ...], dict[Any, Any]] = {}


class _Handling(threading.local):
    #: A handler is running, and its own torch calls go unchecked.
    active = False


handling = _Handling()


@contextmanager
def collecting(faults: list[Fault] | None = None) -> Iterator[list[Fault]]:
    """Gathers faults instead of acting on them, while a step or a graph is run again."""
    faults = [] if faults is None else faults
    token = COLLECTED.set(faults)
    try:
        yield faults
    finally:
        COLLECTED.reset(token)


def report(faults: Iterable[Fault]) -> None:
    into = COLLECTED.get()
    for fault in faults:
        if into is not None:
            into.append(fault)
            continue
        was_active, handling.active = handling.active, True
        try:
            act(fault.action, fault.event, fault.policy.handler)
        finally:
            handling.active = was_active


def announce(event: Event) -> None:
    for listener in LISTENERS:
        listener(event)


def act(action: str, event: Event, handler: Any = None) -> None:
    announce(event)
    if action == "raise":
        raise NumericalError(event)
    if action == "warn":
        _warn(event)
    elif action == "print":
        print(event, file=sys.stderr)
    elif action == "log" and hasattr(handler, "write"):
        handler.write(f"{event}\n")
    elif action == "log":
        logging.getLogger("torchseterr").warning("%s", event)
    elif callable(handler):
        handler(event.kind, event)
    else:  # as in numpy
        raise NameError(f"the action is 'call', but seterrcall was given no function for: {event}")


def _warn(event: Event) -> None:
    warning = NumericalWarning(event)
    # Python shows a warning once per text and line, but our text has figures that change at
    # every step. So each site has a registry, in which what was shown stands for the new text.
    site = (event.filename, event.lineno, event.headline, event.module)
    registry = _shown.setdefault(site, {})
    for key in [key for key in registry if isinstance(key, tuple)]:
        registry[(str(warning), *key[1:])] = registry.pop(key)
    warn_at_site(warning, event, registry)


def warn_at_site(warning: Warning, event: Event, registry: dict[Any, Any] | None = None) -> None:
    module = _module_name(event.filename)
    warnings.warn_explicit(warning, type(warning), event.filename, event.lineno, module, registry)


@cache
def _module_name(filename: str) -> str:
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == filename:
            return name
    return filename.removesuffix(".py")
