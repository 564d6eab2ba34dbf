"""Hooks around every optimizer's `step`: they count it, and withhold it for `skip` or a guard."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._actions import contained, paused, report
from .._core import steps
from .._core.steps import Withholding
from .._policy.scopes import current
from .._site.tracebacks import entry_point
from .._torch_private import keep_from_dynamo, never_compiled, no_torch_function, version
from .foreign import (
    Withheld,
    begin_foreign_update,
    check_foreign_update,
    end_foreign_update,
    make_withholdable,
    note_foreign_sizes,
)
from .skipping import decide, show_gradients


@cache
def hook_optimizers() -> None:
    """Global hooks also see an optimizer that is inside a trainer's wrapper.

    They stay for good: torch loops over their dictionary, so a change to it, from another thread
    or the garbage collector, could fail an update.
    """
    register_optimizer_step_pre_hook(_hook(_before_step))
    register_optimizer_step_post_hook(_hook(_after_step))


def _hook(function: Callable[[Optimizer, Any, Any], Any]) -> Callable[[Optimizer, Any, Any], Any]:
    outside_the_graph = never_compiled(function)

    @entry_point
    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> object:
        if not is_dynamo_compiling():
            return function(optimizer, args, kwargs)
        # A compiled update's graph is broken only for a setting that may have to stop it.
        return outside_the_graph(optimizer, args, kwargs) if Withholding.anywhere else None

    keep_from_dynamo(function)
    return hook


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    policy, count = current(), steps.begin_update(optimizer)
    count.is_withheld = False
    if paused.active or not (policy.skip or policy.guarded or policy.deferred):
        return None
    if policy.deferred:
        is_due = not count.updates % policy.every or (
            count.is_large and count.state != _fingerprint(optimizer)
        )
        count.in_full, count.is_suspect = is_due or count.is_suspect, False
    can_be_cut_short = policy.skip and make_withholdable(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        count.is_withheld = decide(optimizer, policy)
        begin_foreign_update(optimizer, count, policy)
        return None

    @wraps(closure)
    def evaluate_and_decide(*args: Any, **kwargs: Any) -> object:
        end_foreign_update()
        loss = closure(*args, **kwargs)
        if decide(optimizer, policy) and can_be_cut_short:
            raise Withheld(loss)
        begin_foreign_update(optimizer, count, policy)
        return loss

    if len(args) > 1:
        return (args[0], evaluate_and_decide, *args[2:]), kwargs
    return args, kwargs | {"closure": evaluate_and_decide}


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    count = steps.count_of(optimizer)
    try:
        if count.hidden:
            show_gradients(count)
        for guard in steps.progress().guards:
            guard.after_update(optimizer)
        with contained("an optimizer's update"):
            if (policy := current()).checking and not paused.active:
                note_foreign_sizes(optimizer)
            if policy.deferred:
                count.state = _fingerprint(optimizer) if count.is_large else None
                report(check_foreign_update(optimizer, policy))
    finally:
        steps.end_update(count)


def _fingerprint(optimizer: Optimizer) -> tuple[int, int]:
    """Changes when a checkpoint is loaded, or a parameter or its state is written to."""
    state = optimizer.state
    with no_torch_function():
        tensors = [
            *state,
            *(each for entry in state.values() if type(entry) is dict for each in entry.values()),
        ]
        return id(state), sum(version(each) for each in tensors if isinstance(each, Tensor))


def checked_scaler_step(original: Callable[..., object]) -> Callable[..., object]:
    """An update that the scaler skips counts too, and ends the step that a fault has spoiled."""

    @entry_point
    def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or not scaler.is_enabled()
            or not current().checking
            or paused.active
        ):
            return original(scaler, optimizer, *args, **kwargs)
        now = steps.progress()
        begun = now.begun
        returned = original(scaler, optimizer, *args, **kwargs)
        if now.begun == begun:
            # A trainer may hand the scaler a wrapper, whose own optimizer the hooks have counted.
            inner = getattr(optimizer, "optimizer", optimizer)
            count = steps.begin_update(inner)
            decide(inner, current(), scaler_skips=True)
            steps.end_update(count)
        return returned

    return step
