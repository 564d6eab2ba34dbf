"""One run of a guarded step, which is cut short before a bad update."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._actions import collecting
from .._categories import expand
from .._event import Summary
from .._intercept.patches import Patch, Undo
from .._intercept.steps import STEP, STEPS
from .._judge.birth import is_distributed
from .._judge.fault import Fault
from .._policy.scopes import current
from .._policy.settings import Change
from .._scoping import Scoped
from .._site.modules import remember
from .._torch_private import dynamo_is_imported, keep_from_dynamo, unobserved
from .adjacent import Point, calling_point
from .screens import Screens
from .state import Snapshot, State, trained_by

_UNCHECKED = Scoped(Change(expand({"all": "ignore"}), {"enclosed": False}))
_CHECKING = [
    Scoped(Change(expand({"all": "raise"}), {"deferred": False, "keep_calls": keep_calls}))
    for keep_calls in (False, True)
]


def _force_eager() -> list[Undo]:
    stance = ExitStack()
    stance.enter_context(torch.compiler.set_stance("force_eager"))
    return [stance.close]


_EAGER = Patch(_force_eager)  # counted, since the stance is the whole process's
_VALUE_CHECKS = (RuntimeError, ValueError, ArithmeticError, AssertionError)


class _Stop(BaseException):
    """Not an `Exception`, so that the step's own handlers let it through."""


class Attempt:
    """`first` is the attempt that this one replays. `checked`: every call is checked."""

    def __init__(
        self,
        state: State,
        snapshot: Snapshot,
        checked: bool,
        keep_calls: bool,
        first: "Attempt | None" = None,
    ) -> None:
        self.state, self.snapshot, self.checked, self.first = state, snapshot, checked, first
        self.screens = Screens(state, snapshot)
        self.checking = _CHECKING[keep_calls]
        self.faults: list[Fault] = []
        self.thread = threading.get_ident()
        self.voters = _voters(snapshot) if is_distributed() else None
        #: On any rank: a check named a fault; a screen found something; nothing was found again.
        self.named = self.suspected = self.vanished = False
        #: What the screens found on this rank.
        self.bad: Sequence[Summary] = ()
        self.updates = self.stops = 0
        self.finished = False
        self.returned: Any = None
        self.error: Exception | None = None
        self._scopes: ExitStack | None = None
        self._hidden: list[tuple[Any, Any]] | None = None

    def run(self, step: Callable[[], Any]) -> None:
        if current().checking:
            with _UNCHECKED:
                return self.run(step)
        token = STEP.set(self)
        STEPS.insert(0, self)
        try:
            try:
                if self.checked:
                    self._start_checking()
                self.returned, self.finished = step(), True
            finally:
                if self._scopes:
                    self._stop_checking()
            self._decide(self.screens.at_end(self.returned))
        except _Stop as stop:
            if stop.args[0] is not self:  # but a guard around this one
                raise
        except _VALUE_CHECKS as error:
            self._failed(error)
        finally:
            STEPS.remove(self)
            STEP.reset(token)

    def _failed(self, error: Exception) -> None:
        """Distributions, losses and samplers raise on a NaN before any screen can see it."""
        if self.faults:
            self.named = True
        elif self.checked or isinstance(error, torch.OutOfMemoryError) or self.voters:
            raise error
        else:
            self.error, self.suspected = error, True
            self.stops += 1

    def _start_checking(self) -> None:
        """Faults are collected and not raised, so that every rank gets to the next decision."""
        for model in self.state.models:
            remember(model)
        self._scopes = ExitStack()
        self._scopes.enter_context(collecting(self.faults))
        self._scopes.enter_context(self.checking)
        if self.first and dynamo_is_imported():
            self._scopes.enter_context(_EAGER)

    def _stop_checking(self) -> None:
        scopes, self._scopes = self._scopes, None
        assert scopes
        scopes.close()

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self.snapshot.adopt(optimizer):
            return args, kwargs
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_update(optimizer, calling_point(1))
            return args, kwargs
        if len(args) > 1:
            return (args[0], self._guarded(closure, optimizer), *args[2:]), kwargs
        return args, kwargs | {"closure": self._guarded(closure, optimizer)}

    def _guarded(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        evaluations = 0

        @wraps(closure)
        def guarded_closure(*args: Any, **kwargs: Any) -> Any:
            nonlocal evaluations
            loss = closure(*args, **kwargs)
            self.updates += evaluations == 1  # the parameters have moved since the first
            self._before_update(optimizer, None, again=evaluations > 0)
            evaluations += 1
            return loss

        return guarded_closure

    def _before_update(
        self, optimizer: Optimizer, point: Point | None, again: bool = False
    ) -> None:
        self._decide(self.screens.before_update(optimizer, point))
        if self.first and self.stops < self.first.stops:
            # The first attempt has made this update. Without gradients, it is not made twice.
            self._hidden = [(parameter, parameter.grad) for parameter in trained_by([optimizer])]
            optimizer.zero_grad()
        elif not (self.checked or again or self.screens.update_is_safe(optimizer)):
            self._start_checking()

    def after_step(self, optimizer: Optimizer) -> None:
        if not self.snapshot.adopt(optimizer):
            return
        if self._scopes and not self.checked:
            self._stop_checking()
        for parameter, grad in self._hidden or ():
            parameter.grad = grad
        self.updates += self._hidden is None
        self._hidden = None

    def _decide(self, bad: list[Summary]) -> None:
        """Every rank comes here at the same points, and stops or goes on with the others."""
        self.stops += 1
        if not (bad or self.faults or self.voters or self.first):
            return
        self.named, suspected = bool(self.faults), bool(bad)
        if self.voters:
            self.named, suspected = self._on_any_rank(self.named, suspected)
        if self.first and self.stops == self.first.stops and not self.named:
            if self.first.error:
                raise _Stop(self)
            self.vanished = not suspected
        # Under full checking, a bad value with no fault is a mask, a fill, or allowed.
        self.suspected = suspected and not self.checked
        if self.named or self.suspected or self.vanished:
            self.bad = bad
            raise _Stop(self)

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        with unobserved():
            device = self.snapshot.parameters[0][0].device
            votes = torch.tensor(flags, dtype=torch.int32, device=device)
            torch.distributed.all_reduce(votes, group=self.voters)
            return [bool(vote) for vote in votes.tolist()]


def _voters(snapshot: Snapshot) -> Any:
    """The process group whose ranks train together, if there is one."""
    for module in snapshot.modules:
        if isinstance(module, DistributedDataParallel):
            return module.process_group
    sharded = any(hasattr(each, "device_mesh") for each, _, _ in snapshot.parameters)
    return torch.distributed.group.WORLD if sharded else None


# Inside a compiled step, Dynamo would take each of these for a function to compile.
keep_from_dynamo(Attempt.before_step, Attempt.after_step, Snapshot.__init__)
keep_from_dynamo(Screens.on_scale, Screens.after_backward, Screens.at_end)
