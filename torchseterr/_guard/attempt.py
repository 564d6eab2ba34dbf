"""One run of a guarded step, which is cut short before a bad update."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._actions import collecting
from .._categories import expand
from .._event import Summary
from .._intercept.engine import AFTER_BACKWARD
from .._intercept.scaler import ON_SCALE
from .._judge.birth import is_distributed
from .._judge.fault import Fault
from .._policy.scopes import current
from .._policy.settings import Change
from .._scoping import Scoped
from .._site.modules import remember
from .._torch_private import dynamo_is_imported, keep_from_dynamo, never_compiled, unobserved
from .screens import Screens
from .state import Snapshot, State, trained_by

_UNCHECKED = Scoped(Change(expand({"all": "ignore"}), {"enclosed": False}))
_CHECKING = [
    Scoped(Change(expand({"all": "raise"}), {"deferred": False, "keep_calls": keep_calls}))
    for keep_calls in (False, True)
]


_VALUE_CHECKS = (RuntimeError, ValueError, ArithmeticError, AssertionError)


class _Stop(BaseException):
    """Not an `Exception`, so that the step's own handlers let it through."""


class Attempt:
    """`first` is the attempt that this one replays. `checked`: every call is checked."""

    def __init__(
        self,
        state: State,
        snapshot: Snapshot,
        *,
        checked: bool,
        keep_calls: bool,
        first: "Attempt | None" = None,
    ) -> None:
        self.state, self.checked, self.first = state, checked, first
        self.screens = Screens(state, snapshot)
        self.checking = _CHECKING[keep_calls]
        self.faults: list[Fault] = []
        #: What the screens found on this rank.
        self.bad: list[Summary] = []
        #: On any rank: a check named a fault; a screen found something; nothing was found again.
        self.named = self.suspected = self.vanished = False
        self.updates = self.stops = 0
        self.returned: Any = None
        self.finished = False
        self.error: Exception | None = None
        self.thread = threading.get_ident()
        self._scopes: ExitStack | None = None
        self._hidden: list[tuple[Any, Any]] | None = None

    def run(self, step: Callable[[], Any]) -> None:
        if current().checking:
            with _UNCHECKED:
                return self.run(step)
        listening = (
            AFTER_BACKWARD.set(self.screens.after_backward),
            ON_SCALE.set(self.screens.on_scale),
        )
        # Global hooks also see an optimizer that was not given, or is inside a wrapper.
        hooks = (
            register_optimizer_step_pre_hook(self.before_step),
            register_optimizer_step_post_hook(self.after_step),
        )
        try:
            try:
                if self.checked:
                    self._start_checking()
                self.returned, self.finished = step(), True
            finally:
                self._stop_checking()
            self._decide(self.screens.at_end(self.returned))
        except _Stop:
            pass
        except _VALUE_CHECKS as error:
            self._failed(error)
        finally:
            AFTER_BACKWARD.reset(listening[0])
            ON_SCALE.reset(listening[1])
            for hook in hooks:
                hook.remove()

    def _failed(self, error: Exception) -> None:
        """Distributions, losses and samplers raise on a NaN before any screen can see it."""
        if self.faults:
            self.named = True
        elif self.checked or isinstance(error, torch.OutOfMemoryError) or self._voters():
            raise error
        else:
            self.error, self.suspected = error, True
            self.stops += 1

    def _is_mine(self, optimizer: Optimizer) -> bool:
        return threading.get_ident() == self.thread and self.screens.snapshot.adopt(optimizer)

    def _start_checking(self) -> None:
        """Faults are collected and not raised, so that every rank gets to the next decision."""
        for model in self.state.models:
            remember(model)
        self._scopes = ExitStack()
        self._scopes.enter_context(collecting(self.faults))
        self._scopes.enter_context(self.checking)
        if self.first and dynamo_is_imported():
            self._scopes.enter_context(torch.compiler.set_stance("force_eager"))

    def _stop_checking(self) -> None:
        scopes, self._scopes = self._scopes, None
        if scopes:
            scopes.close()

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling():  # a step may be compiled as a whole
            return _before_step(self, optimizer, args, kwargs)
        if not self._is_mine(optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_update(optimizer)
            return None
        evaluations = 0

        @wraps(closure)
        def guarded_closure(*args: Any, **kwargs: Any) -> Any:
            nonlocal evaluations
            loss = closure(*args, **kwargs)
            self.updates += evaluations == 1  # the parameters have moved since the first
            self._before_update(optimizer, again=evaluations > 0)
            evaluations += 1
            return loss

        if len(args) > 1:
            return (args[0], guarded_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": guarded_closure}

    def _before_update(self, optimizer: Optimizer, again: bool = False) -> None:
        self._decide(self.screens.before_update())
        if self.first and self.stops < self.first.stops:
            # The first attempt has made this update. Without gradients, it is not made twice.
            self._hidden = [(parameter, parameter.grad) for parameter in trained_by([optimizer])]
            optimizer.zero_grad()
        elif not (self.checked or again or self.screens.update_is_safe(optimizer)):
            self._start_checking()

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling():
            _after_step(self, optimizer, args, kwargs)
            return
        if not self._is_mine(optimizer):
            return
        if not self.checked:
            self._stop_checking()
        for parameter, grad in self._hidden or ():
            parameter.grad = grad
        self.updates += self._hidden is None
        self._hidden = None

    def _decide(self, bad: list[Summary]) -> None:
        """Every rank comes here at the same points, and stops or goes on with the others."""
        self.stops += 1
        self.named, suspected = self._on_any_rank(bool(self.faults), bool(bad))
        if self.first and self.stops == self.first.stops and not self.named:
            if self.first.error:
                raise _Stop
            self.vanished = not suspected
        # Under full checking, a bad value with no fault is a mask, a fill, or allowed.
        self.suspected = suspected and not self.checked
        if self.named or self.suspected or self.vanished:
            self.bad = bad
            raise _Stop

    def _voters(self) -> Any:
        """The process group whose ranks train together, if there is one."""
        if not is_distributed():
            return None
        snapshot = self.screens.snapshot
        for module in snapshot.modules:
            if isinstance(module, DistributedDataParallel):
                return module.process_group
        sharded = any(hasattr(each, "device_mesh") for each in snapshot.parameters)
        return torch.distributed.group.WORLD if sharded else None

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        if (group := self._voters()) is None:
            return list(flags)
        with unobserved():
            device = self.screens.snapshot.parameters[0].device
            votes = torch.tensor(flags, dtype=torch.int32, device=device)
            torch.distributed.all_reduce(votes, group=group)
            return [bool(vote) for vote in votes.tolist()]


_before_step, _after_step = map(never_compiled, (Attempt.before_step, Attempt.after_step))
keep_from_dynamo(Screens.after_backward)
