"""An optimizer's update is one call: its functional form runs unwatched, and is then screened.

Closures run outside that function. Optimizers that have none are checked call by call.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._actions import handling, report
from .._event import NumericalError
from .._judge import marks
from .._judge.backlog import drain
from .._judge.marks import Marks
from .._judge.update import Update, judge_update
from .._ops.arguments import Args, Kwargs, operands_of
from .._policy.scopes import current
from .._policy.settings import Policy
from .._screen.contents import contents
from .._screen.immediate import all_finite
from .._site.modules import local_variable
from .._site.site import here
from .._site.tracebacks import end_at_the_call
from .._torch_private import is_building_a_graph, unobserved
from .mode import checker_in_place, place_checker
from .patches import Patch, wrap

# A bad value in a numerator shows in the parameter. One in a denominator may not.
_NUMERATORS = ("state_steps", "exp_avgs", "momentum_buffer_list", "muon_momentum_bufs")


@cache
def functional_forms() -> list[tuple[ModuleType, str]]:
    """Each optimizer's module has a function of its own name, which its `step` calls."""
    modules = {
        getattr(each, "__module__", "")
        for each in vars(torch.optim).values()
        if isinstance(each, type)
    }
    named = ((sys.modules[name], name.rpartition(".")[2].lstrip("_")) for name in sorted(modules))
    return [
        (module, name) for module, name in named if inspect.isfunction(getattr(module, name, None))
    ]


def _checked_update(original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(original).parameters
    names = list(parameters)  # the parameters come first, and then their gradients
    lists = [name for name in names if "list[" in str(parameters[name].annotation)]
    lists.remove(names[1])
    screened = [(names.index(name), name) for name in lists if name not in _NUMERATORS]

    def update(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not _is_one_call(policy := current(), kwargs):
            return original(*args, **kwargs)
        if (checker := place_checker(None)) is None:
            return original(*args, **kwargs)
        try:
            if policy.defers:
                report(drain())
            marked = _marks_in(args, kwargs) if marks.MARKED else {}
            returned = original(*args, **kwargs)
            state: list[Tensor] = []
            for position, name in screened:
                state += (args[position] if position < len(args) else kwargs.get(name)) or ()
            if not all_finite(state, one_read=policy.defers):
                arguments = dict(zip(names, args, strict=False), **kwargs)
                count = len(arguments["params"])
                present = [name for name in lists if len(arguments.get(name) or ()) == count]
                name = _name(local_variable(sys._getframe(1), "self"), original)
                _judge(Update(original, name, arguments, present, names[1], marked, policy, here()))
        except NumericalError as error:
            end_at_the_call(error)
            raise
        finally:
            place_checker(checker)
        return returned

    return update


def _is_one_call(policy: Policy, kwargs: dict[str, Any]) -> bool:
    if policy.actions["under"] != "ignore" or kwargs.get("differentiable"):
        return False  # both need to see each call
    return policy.checking and not (handling.active or is_building_a_graph())


def _judge(update: Update) -> None:
    with unobserved():
        due = judge_update(update)
    report(due)


def _name(optimizer: object, function: Callable[..., Any]) -> str:
    if isinstance(optimizer, torch.optim.Optimizer):
        return f"torch.optim.{type(optimizer).__name__}.step"
    return f"torch.optim.{function.__name__}"


def _marks_in(args: Args, kwargs: Kwargs) -> dict[int, Marks]:
    with unobserved():
        found = ((tensor, contents(tensor)) for tensor in operands_of(args, kwargs))
        return {id(tensor): marks.read(values) for tensor, values in found if values is not None}


def _unwatched(original: Callable[..., Any]) -> Callable[..., Any]:
    """For bookkeeping, which reads many attributes and computes nothing."""

    def bookkeeping(*args: Any, **kwargs: Any) -> Any:
        # Zeroing a gradient ends its marks, so with any about, it has to be seen.
        if is_dynamo_compiling() or marks.MARKED or current().defers:
            return original(*args, **kwargs)
        with checker_in_place(None):
            return original(*args, **kwargs)

    return bookkeeping


@cache
def _targets() -> list[tuple[object, str, Any]]:
    modules = [module for module, _ in functional_forms()]
    classes = [
        each for module in modules for each in vars(module).values() if isinstance(each, type)
    ]
    return [
        *((module, name, _checked_update) for module, name in functional_forms()),
        *((cls, "_init_group", _unwatched) for cls in set(classes) if "_init_group" in vars(cls)),
        (torch.optim.Optimizer, "zero_grad", _unwatched),
    ]


OPTIMIZERS = Patch(lambda: [wrap(*target) for target in _targets()])
