"""`guard`: the decorator, and what it does with a step that has failed."""

import inspect
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

from .._actions import act, announce, warn_at_site
from .._event import Event, NumericalError, NumericalWarning
from .._intercept.engine import ENGINE
from .._intercept.scaler import SCALER
from .._intercept.steps import hook_optimizers
from .._judge.birth import own_rank
from .._site.tracebacks import end_at_the_call
from .._torch_private import dynamo_is_imported, never_compiled
from .attempt import Attempt
from .bundle import write_bundle
from .state import Snapshot, State

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MAX_SKIPS_IN_A_ROW = 10


class guard:
    """Decorates a whole training step: forward, backward and update.

    The step runs at full speed. If its loss, gradients, buffers or outputs turn out bad, the
    update is withheld, and the step runs again under full checking to name the birth.

    `state` is the step's modules, optimizers, scalers, schedulers and generators. With
    `on_fault="skip"` a failed step warns and returns `None`. `every=N` fully checks each Nth step.
    `bundle` is a folder for one file per fault, of which the newest `keep` stay; with
    `bundle_state`, they hold the model and the optimizer too.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> @guard(model, optimizer)
    ... def step(batch):
    ...     optimizer.zero_grad()
    ...     (model(batch) / batch.sum()).sum().backward()
    ...     optimizer.step()
    >>> step(torch.zeros(2))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    torchseterr.NumericalError: divide by zero encountered in torch.Tensor.div...
    """

    __module__ = "torchseterr"

    def __init__(
        self,
        *state: Any,
        on_fault: Literal["raise", "skip"] = "raise",
        bundle: str | os.PathLike[str] | None = None,
        every: int | None = None,
        bundle_state: bool = False,
        keep: int = 10,
    ) -> None:
        if on_fault not in ("raise", "skip"):
            raise ValueError(f"on_fault must be 'raise' or 'skip', not {on_fault!r}")
        for name, count in (("every", 1 if every is None else every), ("keep", keep)):
            if type(count) is not int or count < 1:
                raise ValueError(f"{name} must be a positive integer, not {count!r}")
        self._folder = None if bundle is None else Path(bundle).expanduser().absolute()
        if self._folder and self._folder.is_file():
            raise ValueError(f"bundle must be a folder, and {self._folder} is a file")
        self._state = State(state)
        self._on_fault, self._every = on_fault, every
        self._bundle_state, self._keep = bundle_state, keep
        self._steps = self._skips = 0
        hook_optimizers()
        for patch in (ENGINE, SCALER):  # held, as putting them in would cost every step
            patch.__enter__()
            weakref.finalize(self, patch.__exit__)

    def __call__(self, step: Callable[_P, _R]) -> Callable[_P, _R | None]:
        if inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step):
            raise TypeError("guard decorates a plain function that makes one whole step")

        @wraps(step)
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
            try:
                return self._run(step, args, kwargs)
            except NumericalError as error:
                end_at_the_call(error)
                raise

        return guarded

    def _run(self, step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._steps += 1
        snapshot, keep_calls = Snapshot(self._state, args, kwargs), self._folder is not None
        checked = self._every is not None and self._steps % self._every == 0
        last = first = Attempt(self._state, snapshot, checked, keep_calls)
        first.run(run := partial(step, *args, **kwargs))
        if first.suspected and not first.named:
            last = Attempt(self._state, snapshot, checked=True, keep_calls=keep_calls, first=first)
            _replay(last, first, snapshot, run)
        if not (last.named or last.vanished):
            if first.error:
                raise first.error
            self._skips = 0
            return first.returned if first.finished and first.updates else last.returned

        updated = first.updates + last.updates > 0
        if not updated:
            snapshot.restore()
        event = last.faults[0].event if last.faults else _unnamed(step, first, last)
        updated = updated or bool(snapshot.changed_parameters())
        outcome = "the parameters have changed" if updated else "nothing was updated"
        notes = [event.note, f"step {self._steps:,}: {outcome}"]
        if self._folder:
            notes.append(self._save(event, last, snapshot, (args, kwargs), updated))
        self._skips += 1
        gives_up = self._on_fault == "skip" and self._skips > _MAX_SKIPS_IN_A_ROW
        if gives_up:
            notes.append(f"the {_MAX_SKIPS_IN_A_ROW} steps before it were all skipped")
        event = replace(event, note="; ".join(filter(None, notes)))
        if self._on_fault == "raise" or gives_up:
            act("raise", event)
        announce(event)
        warn_at_site(NumericalWarning(event), event)
        return None

    def _save(
        self, event: Event, last: Attempt, snapshot: Snapshot, batch: Any, updated: bool
    ) -> str:
        assert self._folder
        try:
            path = write_bundle(
                self._folder,
                self._keep,
                event=event,
                step=self._steps,
                call=last.faults[0].reproduction if last.faults else None,
                batch=batch,
                random=snapshot.random,
                state=self._state.objects if self._bundle_state else None,
                updated=updated,
            )
        except Exception as error:  # a full disk must not mask the numerical error
            return f"no bundle could be written: {error}"
        return f"saved as {path}"


def _replay(attempt: Attempt, first: Attempt, snapshot: Snapshot, step: Callable[[], Any]) -> None:
    # What the step wrote without an optimizer, such as an average, must not be written twice.
    written = snapshot.changed_parameters(trained=False)
    if first.finished and first.updates:  # and buffers should not reflect the new parameters
        written += [buffer for _, _, buffer, _ in snapshot.buffers]
    with snapshot.preserving(written):
        snapshot.restore(updated=first.updates > 0)
        (never_compiled(Attempt.run) if dynamo_is_imported() else Attempt.run)(attempt, step)


def _unnamed(step: Callable[..., Any], first: Attempt, last: Attempt) -> Event:
    """The event for a fault that this rank's checks did not see."""
    code = getattr(inspect.unwrap(step), "__code__", None)
    if last.vanished:
        why = "nondeterministic: the fault did not recur when the step ran again"
        advice = "look for state or randomness that guard was not given, a race, or bad hardware"
    else:
        why, advice = "another rank has found a fault", "look at the other ranks' reports"
    return Event(
        category="inf" if first.bad and not any(each.nan for each in first.bad) else "nan",
        op=getattr(step, "__name__", "the step"),
        phase="backward"
        if first.bad and all(".grad" in each.name for each in first.bad)
        else "forward",
        filename=code.co_filename if code else "<unknown>",
        lineno=code.co_firstlineno if code else 0,
        operands=tuple(first.bad[:8]),
        rank=own_rank(),
        why=why,
        advice=advice,
    )
