"""An optimizer's update is one call: its functional form runs unwatched, and is then screened.

Closures run outside that function. Optimizers that have none are checked call by call, except
under `deferred`: see `stepping.py`.
"""

import inspect
import math
import sys
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .._actions import contained, paused, report
from .._core import marks, steps
from .._core.contents import contents
from .._core.origins import Fault
from .._core.screens import all_finite, bounds
from .._forward.mode import present_checker, with_checker
from .._ops import rows
from .._ops.arguments import Kwargs
from .._ops.limits import FLOATS, ROOMY
from .._policy.scopes import current
from .._policy.settings import Policy
from .._site.site import here, running_optimizer
from .._site.tracebacks import entry_point
from .._torch_private import Function, coo_parts, is_building_a_graph, unobserved
from .verdict import Update, judge_unmoved, judge_update, name_of_step

# A bad value in a numerator shows in the parameter. One in a denominator may not.
_NUMERATORS = ("state_steps", "exp_avgs", "momentum_buffer_list", "muon_momentum_bufs")
#: With fewer elements than this, an update's screens cost next to nothing, and are never spared.
_FEW = 1 << 16
#: Below this size of the gradients, no square or sum in torch's optimizers can overflow float32.
_MODEST = 1e15
#: Parameters are read at least this often, for their history.
_HISTORY_EVERY = 16


@cache
def functional_forms() -> list[tuple[ModuleType, str]]:
    """Each optimizer's module has a function of its own name, which its `step` calls."""
    classes = (each for each in vars(torch.optim).values() if isinstance(each, type))
    named = (
        (sys.modules[name], name.rpartition(".")[2].lstrip("_"))
        for name in sorted({each.__module__ for each in classes})
    )
    return [
        (module, name) for module, name in named if inspect.isfunction(getattr(module, name, None))
    ]


def checked_update(original: Function) -> Function:
    names = list(inspect.signature(original).parameters)

    @entry_point
    def update(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not _is_one_call(policy := current(), kwargs):
            return original(*args, **kwargs)
        arguments, old = dict(zip(names, args, strict=False), **kwargs), {}
        if policy.thorough:
            with contained("an optimizer's update"), unobserved():
                old = _coarse_parameters(arguments, policy)
        returned = with_checker(None, original, *args, **kwargs)
        with contained("an optimizer's update"):
            report(_check(original, arguments, names[1], old, policy))
        return returned

    return update


def _is_one_call(policy: Policy, kwargs: Kwargs) -> bool:
    if policy.actions["under"] != "ignore" or kwargs.get("differentiable"):
        return False  # both need to see each call
    return policy.checking and not (
        paused.active or is_building_a_graph() or present_checker() is None
    )


def _check(
    function: Callable[..., object],
    arguments: dict[str, Any],
    grads: str,
    old: dict[int, Tensor],
    policy: Policy,
) -> list[Fault]:
    parameters, gradients, now = arguments["params"], arguments[grads], steps.progress()
    count = count if (count := now.upcoming()) and count.open else None
    with unobserved():
        if count and policy.deferred and sum(map(Tensor.numel, gradients)) > _FEW:
            count.in_full |= not count.is_large
            count.is_large, sizes = True, now.sizes_of(gradients)
            is_calm = count.history.add(count.updates + 1, parameters, sizes, of_gradients=True)
            is_due = count.in_full or old or not count.updates % _HISTORY_EVERY
            if (
                is_calm
                and not is_due
                and sum(sizes) < _MODEST
                and _is_steady(function.__name__, arguments, gradients)
            ):
                return []
        lists = [
            n
            for n, value in arguments.items()
            if type(value) is list and len(value) == len(parameters) and n != grads
        ]
        if any(map(_is_sparse, gradients)):
            columns = zip(gradients, *(arguments[name] for name in lists), strict=True)
            is_sound = all_finite(
                [part for grad, *tensors in columns for part in _touched(grad, tensors)]
            )
        else:
            state = [
                t
                for name in lists[1:]
                if name not in _NUMERATORS
                for t in arguments[name]
                if t is not None
            ]
            if not parameters or parameters[0].is_cpu:  # where a plain screen is the quicker
                sizes = bounds(parameters)
                is_sound = sum(sizes) < math.inf and all_finite(state)
            else:  # where a second screen would be a second wait
                both = bounds([*parameters, *state])
                sizes, is_sound = both[: len(parameters)], sum(both) < math.inf
            if count and not count.history.add(count.updates + 1, parameters, sizes):
                count.is_suspect = True  # so that the history has the next step too
        if is_sound and not old:
            return []
        optimizer = running_optimizer()
        name = name_of_step(optimizer) if optimizer else f"torch.optim.{function.__name__}"
        update = Update(function, name, arguments, lists, grads, policy, here())
        return judge_update(update) or judge_unmoved(update, old)


def _coarse_parameters(arguments: dict[str, Any], policy: Policy) -> dict[int, Tensor]:
    """For `precision`: copies of the parameters in half precision, by their positions."""
    count = steps.progress().upcoming()
    if (
        not arguments.get("lr", 1)
        or arguments.get("found_inf")
        or (policy.deferred and count and not count.in_full)
    ):
        return {}
    found = ((position, contents(each)) for position, each in enumerate(arguments["params"]))
    return {
        position: values.clone()
        for position, values in found
        if values is not None and values.dtype in FLOATS and values.itemsize == 2
    }


def _is_steady(name: str, arguments: dict[str, Any], gradients: list[Tensor]) -> bool:
    """Whether an update of finite state by modest gradients is sure to be finite.

    Then it needs no screen. Reading every parameter and its state would be most of what `deferred`
    costs on a CPU.
    """
    if name not in rows.STEADY_OPTIMIZERS or marks.MARKED:
        return False
    for setting in arguments.values():
        if isinstance(setting, Tensor) or (
            isinstance(setting, int | float) and not 0 <= setting <= 1
        ):
            return False
    return arguments.get("eps", 1) >= 1e-30 and ROOMY.issuperset(map(_dtype, gradients))


_dtype = attrgetter("dtype")
_is_sparse = attrgetter("is_sparse")


def _touched(grad: Tensor, tensors: list[Tensor | None]) -> list[Tensor]:
    """A sparse gradient changes only its own rows, unless a momentum remembers others."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not grad.is_sparse or any(map(_is_sparse, present)):
        return present
    index = tuple(coo_parts(grad)[0])
    return [tensor.detach()[index] for tensor in present if tensor.shape == grad.shape]


def unwatched(original: Function) -> Function:
    """For bookkeeping, which reads many attributes and computes nothing."""

    def bookkeeping(*args: Any, **kwargs: Any) -> object:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        return with_checker(None, original, *args, **kwargs)

    return bookkeeping


def checked_zero_grad(original: Function) -> Function:
    def zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> Any:
        if is_dynamo_compiling():
            return original(optimizer, set_to_none)
        steps.count_of(optimizer)
        if marks.MARKED and not set_to_none:  # which ends the gradients' marks, so it must be seen
            return original(optimizer, set_to_none)
        return with_checker(None, original, optimizer, set_to_none)

    return zero_grad
