"""`record`: a scope that collects events instead of acting on them."""

import html
import json
import math
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from typing_extensions import Self

from .._actions import COLLECTED, LISTENERS, act
from .._api import errstate
from .._atomic import writing
from .._categories import require_category
from .._core import steps
from .._event import Event
from .._install.lifetime import synchronise_default
from .._install.scoped import Scoped
from .._ops.table import Op
from .._policy import scopes
from .._policy.scopes import current
from .._policy.settings import Change
from .._site.modules import running_modules
from .._torch_private import unobserved
from .formats import format_of
from .page import render
from .ranges import ModuleRange, Ranges
from .tally import Tally

FORMAT, VERSION = "torchseterr record", 2


class Recording:
    """What was collected. Steps are those of `Event.step`."""

    def __init__(self, ranges: bool) -> None:
        self._tally = Tally()
        self._ranges = Ranges() if ranges else None
        self._hooks = ExitStack()
        #: The step for work that no optimizer's count covers.
        self._step = 1
        self._pacemaker: int | None = None  # the first optimizer to step

    @property
    def events(self) -> list[Event]:
        """The first thousand, in order. `summary` counts them all."""
        return self._tally.events

    @property
    def ranges(self) -> Mapping[str, ModuleRange]:
        """For each module's path, its range so far. It has `peak`, `latest` and `growth`."""
        return dict(self._ranges.modules) if self._ranges else {}

    def summary(self) -> str:
        """A table by site, with counts and the first step."""
        return self._tally.table()

    def _repr_html_(self) -> str:
        """In a frame of its own, so that the page's styles do not reach the notebook."""
        page = html.escape(render(self._tally, self._ranges))
        return f'<iframe sandbox srcdoc="{page}" width="100%" height="520"></iframe>'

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
        self._tally.add(event, event.step or self._step)

    def _after_step(self, optimizer: object, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_mine():
            self._pacemaker = self._pacemaker or id(optimizer)
            self._step += id(optimizer) == self._pacemaker

    def _after_module(self, module: Module, args: object, output: object) -> None:
        """With nothing to train, a step is a call of the outermost module."""
        if not (torch.compiler.is_compiling() or self._pacemaker or torch.is_grad_enabled()):
            if self._is_mine() and COLLECTED.get() is None:
                self._step += len(running_modules(sys._getframe(), methods=False)) == 1

    def _observe(self, op: Op, operands: list[Tensor], results: list[Tensor]) -> None:
        if self._ranges and COLLECTED.get() is None:
            with unobserved():
                self._ranges.add(op, operands, results, steps.current_step(()) or self._step)

    def _as_dict(self) -> dict[str, Any]:
        ranges = self._ranges and {
            "first_step": self._ranges.first_step,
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
    """Context manager that collects events, and raises nothing.

    Parameters
    ----------
    *categories : str
        Those to collect. The default is those of `all`.
    ranges : bool
        Also keep the largest magnitude that each module's calls make at each step.

    Attributes
    ----------
    events : list of Event
        The first thousand. `summary()` counts them all, and `save(path)` writes a page or JSON.
    ranges : mapping
        From a module's path to its range so far, which has `peak`, `latest` and `growth`.

    See Also
    --------
    errstate : whose action "call" hands each event to a function of yours.

    Examples
    --------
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
        self._scopes: list[Scoped] = [
            errstate(all="ignore"),
            errstate(call=self._handle, **actions),
        ]
        if ranges:
            self._scopes.append(
                Scoped(Change(fields={"observer": self._observe, "deferred": False}))
            )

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


class ProcessRecording(Recording):
    """Takes down the events of every thread, whatever their action."""

    def __init__(self, ranges: bool) -> None:
        super().__init__(ranges)
        self._start()
        LISTENERS.append(self._add)
        if ranges:
            scopes.amend_default(Change(fields={"observer": self._observe}))
            synchronise_default()


def _without_infinities(value: object) -> object:
    """JSON has no word for them."""
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_infinities, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
