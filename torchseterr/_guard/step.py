"""`guard`: the decorator, and what it does with a step that has failed."""

import inspect
import os
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

import torch

from .._actions import announce, warn_at_site
from .._bundle.file import bundle_folder, save_bundle
from .._categories import expand
from .._core import steps
from .._core.births import event_at
from .._core.holds import VALUE_CHECKS
from .._core.screens import non_finite
from .._core.steps import Batch
from .._event import Event, NumericalError, NumericalWarning
from .._explain.wording import because
from .._install.lifetime import PATCHES
from .._install.scoped import Scoped
from .._optimizer.skipping import MAX_SKIPS_IN_A_ROW
from .._policy.scopes import current
from .._policy.settings import KEEP, Change
from .._replay.structures import Copy
from .._site.modules import remember
from .._site.site import Frame, Site
from .._site.tracebacks import entry_point
from .._torch_private import Function, keep_from_dynamo, unobserved
from .run import Run, Stop
from .state import Snapshot, State

_P = ParamSpec("_P")
_R = TypeVar("_R")
_GUARDED = frozenset(expand({"all": "raise"}))


class guard:
    """Decorate a training step, so that a fault stops it before the update.

    The step runs once, as under `errstate(deferred=True)`. If a fault reaches a loss, a gradient,
    a buffer or a returned value, the step is stopped, its state is put back, and the birth is
    reported. A policy around the step stays in force.

    Parameters
    ----------
    *state : modules, optimizers, scalers, schedulers and generators
        What is put back after a fault.
    on_fault : {"raise", "skip"}
        With "skip", a failed step warns and returns `None`. An eleventh in a row raises.
    bundle : str or path, optional
        A folder that gets one file for each failed step.
    every : int, optional
        Check each Nth step in full, and act on any fault, also one that ends up finite.
    bundle_state : bool
        Put the `state_dict` of each of `state` in the bundles too.
    keep : int
        How many of the newest bundles stay, for each rank.

    See Also
    --------
    errstate : whose `skip=True` protects a loop that has no step function.
    load_bundle

    Examples
    --------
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

        self._folder = None if bundle is None else bundle_folder(bundle)
        self._state = State(state)
        self._on_fault, self._every = on_fault, every
        self._bundle_state, self._keep = bundle_state, keep
        self._steps = self._skips = 0
        PATCHES.hold(id(self))  # since putting them in would cost every step
        weakref.finalize(self, PATCHES.forget, id(self))

    def __call__(self, step: Callable[_P, _R]) -> Callable[_P, _R | None]:
        if inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step):
            raise TypeError("guard decorates a plain function that makes one whole step")

        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
            run, scope, batch = self._begin(args, kwargs)
            guards, error = steps.progress().guards, None
            try:
                try:
                    guards.insert(0, run)
                    with scope:
                        run.begin()
                        returned = step(*args, **kwargs)
                        run.at_end(returned)
                finally:
                    guards[:] = [each for each in guards if each is not run]
            except Stop as stop:
                if stop.args[0] is not run:  # but a guard around this one
                    raise
            except VALUE_CHECKS as raised:
                is_ours = isinstance(raised, NumericalError) and raised.event
                if (
                    not (is_ours or run.faults)
                    or run.ranks
                    or isinstance(raised, torch.OutOfMemoryError)
                ):
                    raise
                error = raised
            else:
                self._skips = 0
                return returned
            finally:
                for fault in run.faults:
                    fault.undecided, fault.closed = False, fault.action == KEEP
            self._fail(step, run, batch, error)
            return None

        keep_from_dynamo(guarded, callees=False)
        return wraps(step)(entry_point(guarded))

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Run, Scoped, Batch]:
        self._steps += 1
        with unobserved():
            snapshot = Snapshot(self._state)
            for model in self._state.models:
                remember(model)
            if self._folder:  # the step may change its batch
                args, kwargs = Copy((args, kwargs), lambda tensor: tensor.detach().clone()).value
        around, run = current(), Run(snapshot, _GUARDED if self._every else ())
        in_full = self._every is not None and self._steps % self._every == 0
        fields = {
            "guarded": _GUARDED,
            "guard_bundles": bool(self._folder) or around.guard_bundles,
            "skip": False,
        }
        # A policy around the step must get the reports that it would get without the guard.
        fields |= {
            "deferred": not in_full,
            "lenient": around.lenient if around.checking else not in_full,
        }
        # If one rank raised by itself, the others would wait for it for ever.
        raising = [c for c in _GUARDED if around.actions[c] == "raise"] if run.ranks else []
        run.acts_on_any = run.acts_on_any or raising
        return (
            run,
            Scoped(Change(dict.fromkeys(raising, "ignore"), fields)),
            Batch(args, kwargs, snapshot.streams),
        )

    def _fail(self, step: Function, run: Run, batch: Batch, error: Exception | None) -> None:
        fault, snapshot, now = run.culprit(), run.snapshot, steps.progress()
        event = fault.event if fault else _unnamed(step, run)
        if isinstance(error, NumericalError) and error.event:
            event, fault = error.event, next((f for f in run.faults if f.action == "raise"), None)
        # The step is forgotten: by its marks, by the step's count, and by a guard around this one.
        now.harm = []
        for each in run.faults:
            each.closed = True
        for outer in now.guards:
            outer.faults[:] = [each for each in outer.faults if each not in run.faults]
        with unobserved():
            updated = bool(run.updates) or snapshot.changed_parameters(run.written)
            snapshot.clear_gradients()
            if not run.updates:
                snapshot.restore()
            elif snapshot.buffers.spoiled():
                snapshot.buffers.restore()
            is_sound = updated or not non_finite([p for p, _, _ in snapshot.parameters])
        outcome = (
            "the parameters have changed"
            if updated
            else "nothing was updated"
            if is_sound
            else "a parameter is not finite"
        )
        run.count_as_skipped()
        number = event.step or self._steps  # with no optimizer, the calls are counted
        event = event.with_notes(f"step {number:,}: {outcome}")
        if self._folder:
            state = self._state.objects if self._bundle_state else None
            call = fault.reproduction if fault else None
            event = event.with_notes(
                save_bundle(
                    self._folder,
                    event,
                    call,
                    batch,
                    updated=updated,
                    step=number,
                    state=state,
                    keep=self._keep,
                )
            )
        self._skips += 1
        gives_up = self._on_fault == "skip" and self._skips > MAX_SKIPS_IN_A_ROW
        if gives_up:
            event = event.with_notes(f"the {MAX_SKIPS_IN_A_ROW} steps before it were all skipped")
        if not isinstance(error, NumericalError) and (fault is None or fault.action == KEEP):
            announce(event)  # any other action has done so
        if self._on_fault == "raise" or gives_up:
            raise NumericalError(event) from (None if isinstance(error, NumericalError) else error)
        warn_at_site(NumericalWarning(event), event)


def _unnamed(step: Function, run: Run) -> Event:
    """The event for a fault that was not born in this step on this rank."""
    code = getattr(inspect.unwrap(step), "__code__", None)
    frame = (
        Frame(code.co_filename, code.co_firstlineno, code.co_name)
        if code
        else Frame("<unknown>", 0, "")
    )
    details = because("another rank has found a fault", "look at the other ranks' reports")
    if run.is_harmed:
        details = because("the step has used a bad value that was reported before it began")
    return event_at(
        Site([frame], ()),
        "nan",
        {"op": getattr(step, "__name__", "the step"), "phase": "forward", **details},
    )


keep_from_dynamo(guard._begin, guard._fail)
