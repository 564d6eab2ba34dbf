"""All that reaches the program: a fault's action, or a warning that something went unchecked."""

import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any

from torch import Tensor

from ._bundle.file import save_bundle
from ._core import steps
from ._core.origins import Fault
from ._core.steps import Batch, Progress
from ._core.streams import Streams, devices_in_use
from ._event import Event, NumericalError, NumericalWarning
from ._policy.settings import KEEP, Handler
from ._site.site import here

#: Each is told of every event that is acted on, in any thread.
LISTENERS: list[Callable[[Event], None]] = []

COLLECTED: ContextVar[list[Fault] | None] = ContextVar("torchseterr faults", default=None)
_shown: dict[tuple[object, ...], dict[object, object]] = {}
#: What went unchecked, each with the traceback of the error of ours that caused it.
UNCHECKED: dict[str, str] = {}


class _Paused(threading.local):
    #: Nothing is checked in this thread, because a handler is running, or a unit is.
    active = False


paused = _Paused()


def report(faults: Iterable[Fault]) -> None:
    """Acts on each fault. During a replay they are only gathered, and `raise` ends the replay."""
    collected = COLLECTED.get()
    for fault in faults:
        if collected is not None:
            collected.append(fault)
            if fault.action == "raise":
                raise NumericalError(fault.event)
            continue
        now = steps.progress()
        for guard in now.guards:
            guard.faults.append(fault)
        if fault.action == KEEP:
            continue
        was_paused = paused.active
        try:
            paused.active = True
            now.last_event = event = _bundled(fault, now) if fault.policy.bundle else fault.event
            act(fault.action, event, fault.policy.handler, fault.operands)
        finally:
            paused.active = was_paused


def _bundled(fault: Fault, now: Progress) -> Event:
    """Writes a bundle for the first fault of each step, and says so in its event."""
    event = fault.event
    batch = None if now.batch_is_done and event.phase == "forward" else now.batch
    count = now.upcoming() if event.step else None
    if fault.policy.bundle is None or (count and count.last_bundled == event.step):
        return event
    if count:
        count.last_bundled = event.step or 0
    batch = batch or Batch((), {}, Streams(devices_in_use()))
    updated = event.phase == "optimizer"
    return event.with_notes(
        save_bundle(fault.policy.bundle, event, fault.reproduction, batch, updated=updated)
    )


class contained:
    """Context manager: an error in our examination becomes a warning that `what` went unchecked."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if error is None or not is_our_error(error):
            return False
        warn_unchecked(self.what, error)
        return True


def is_our_error(error: BaseException) -> bool:
    """False for an interrupt, and for what an action raises: a handler's error, say."""
    if not isinstance(error, Exception) or isinstance(error, NumericalError):
        return False
    return all(
        frame.f_code is not act.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def warn_unchecked(what: str, error: BaseException) -> None:
    """Once for each thing, however often it happens."""
    if what not in UNCHECKED:
        UNCHECKED[what] = "".join(traceback.format_exception(error))
        where = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{error!r:.300} at {os.path.basename(where.filename)}:{where.lineno}"
        warn(f"{what} went unchecked, because of an error in torchseterr itself: {cause}")


def warn(text: str) -> None:
    line = here().line
    try:
        warnings.warn_explicit(f"torchseterr: {text}", RuntimeWarning, line.filename, line.lineno)
    except RuntimeWarning as error:  # a filter has made it an error, which must not end the run
        print(error, file=sys.stderr)


def announce(event: Event) -> None:
    for listener in LISTENERS:
        listener(event)


def act(
    action: str,
    event: Event,
    handler: Handler | None = None,
    operands: dict[str, Tensor] | None = None,
) -> None:
    announce(event)
    if action == "raise":
        raise NumericalError(event)
    if action == "warn":
        _warn(event)
    elif action == "print":
        print(event, file=sys.stderr)
    elif action == "debug":
        _debug(event, operands or {})
    elif action == "log" and handler is not None and hasattr(handler, "write"):
        handler.write(f"{event}\n")
    elif action == "log":
        logging.getLogger("torchseterr").warning("%s", event)
    elif callable(handler):
        handler(event.kind, event)
    else:  # as in numpy
        raise NameError(f"the action is 'call', but seterrcall was given no function for: {event}")


def _debug(event: Event, operands: dict[str, Tensor]) -> None:
    print(event, file=sys.stderr)
    breakpoint()
    return  # `event` is the fault, and `operands` are its tensors. `up` leads to the program.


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
