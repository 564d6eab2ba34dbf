"""`record`: a scope that collects events instead of acting on them."""

import json
import math
import os
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from typing_extensions import Self

from .._actions import COLLECTED, LISTENERS, act
from .._api import errstate
from .._atomic import writing
from .._categories import require_category
from .._event import Event
from .._policy.scopes import current
from .formats import format_of
from .page import render
from .ranges import Ranges
from .tally import Tally

FORMAT, VERSION = "torchseterr record", 1


class Recording:
    """What was collected. Steps count from 0."""

    def __init__(self, ranges: bool) -> None:
        self._tally = Tally()
        self._ranges = Ranges() if ranges else None
        self._hooks = ExitStack()
        self._step = 0
        self._pacemaker: int | None = None  # the first optimizer to step

    @property
    def events(self) -> list[Event]:
        """The first thousand, in order. `summary` counts them all."""
        return self._tally.events

    def summary(self) -> str:
        """A table by site, with counts and the first step."""
        return self._tally.table()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a page or JSON, as the file's ending says."""
        target = Path(path).expanduser()
        if format_of(target) == "json":
            text = json.dumps(_without_infinities(self._as_dict()), indent=1, allow_nan=False)
        else:
            text = render(self._tally, self._ranges)
        target.parent.mkdir(parents=True, exist_ok=True)
        with writing(target) as file:
            file.write(text.encode(errors="replace"))

    def _start(self) -> None:
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
        if self._ranges:
            self._hooks.enter_context(register_module_forward_hook(self._after_module))

    def _is_mine(self) -> bool:
        return True

    def _add(self, event: Event) -> None:
        self._tally.add(event, self._step)

    def _after_step(self, optimizer: object, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_mine():
            self._pacemaker = self._pacemaker or id(optimizer)
            self._step += id(optimizer) == self._pacemaker

    def _after_module(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if (
            torch.compiler.is_compiling()
            or not self._ranges
            or not self._is_mine()
            or COLLECTED.get() is not None
        ):
            return
        if self._ranges.add(module, output, self._step) and not (
            self._pacemaker or torch.is_grad_enabled()
        ):
            self._step += 1  # with nothing to train, a step is a call of the outermost module

    def _as_dict(self) -> dict[str, Any]:
        ranges = self._ranges and {
            "steps_per_bucket": self._ranges.steps_per_bucket,
            "modules": [
                asdict(each) | {"peaks": sorted(each.peaks.items())}
                for each in self._ranges.modules.values()
            ],
        }
        return {
            "format": FORMAT,
            "version": VERSION,
            "total": self._tally.total,
            "events": list(map(asdict, self.events)),
            "sites": list(map(asdict, self._tally.sites.values())),
            "ranges": ranges,
        }


class record(Recording):
    """Collects the events of `categories` (by default, of `all`) and raises nothing.

    With `ranges=True` it also keeps each module's largest magnitude at each step.

    >>> with record() as recording:
    ...     _ = torch.tensor([0.0, -1.0]).log()
    >>> [event.category for event in recording.events]
    ['divide', 'invalid']
    """

    __module__ = "torchseterr"

    def __init__(self, *categories: str, ranges: bool = False) -> None:
        for name in categories:
            if name != "all":
                require_category(name)
        super().__init__(ranges)
        self._process = os.getpid()
        actions: dict[str, Any] = dict.fromkeys(categories or ["all"], "call")
        self._scopes = errstate(all="ignore"), errstate(call=self._handle, **actions)

    def __enter__(self) -> Self:
        self._start()
        for scope in self._scopes:
            self._hooks.enter_context(scope)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._hooks.__exit__(*exception)

    def _handle(self, kind: str, event: Event) -> None:
        if os.getpid() == self._process:
            self._add(event)
        else:  # a forked worker, whose copy of this record nobody will read
            act("warn", event)

    def _is_mine(self) -> bool:
        return current().handler == self._handle


class Listener(Recording):
    """Takes down the events of every thread, whatever their action."""

    def __init__(self, ranges: bool) -> None:
        super().__init__(ranges)
        self._start()
        LISTENERS.append(self._add)


def _without_infinities(value: Any) -> Any:
    """JSON has no word for them."""
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_infinities, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
