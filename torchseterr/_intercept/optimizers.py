"""An optimizer's update is one call: its functional form runs unwatched, and is then screened.

Closures run outside that function. Optimizers that have none are checked call by call.
"""

import inspect
import math
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch

from .._actions import handling, report
from .._event import NumericalError
from .._judge import marks
from .._judge.backlog import drain
from .._judge.update import Update, judge_update
from .._policy.scopes import current
from .._screen.contents import contents
from .._screen.immediate import digests, read
from .._site.modules import local_variable
from .._site.site import here
from .._site.tracebacks import end_at_the_call
from .._torch_private import is_building_a_graph, unobserved
from .mode import checker_in_place, present_checker
from .patches import Patch, wrap

# A bad value in a numerator shows in the parameter. One in a denominator may not.
_UNSCREENED = ("state_steps", "exp_avgs", "momentum_buffer_list", "muon_momentum_bufs")


@cache
def functional_forms() -> list[tuple[ModuleType, str]]:
    """Each optimizer's module has a function of its own name, which its `step` calls."""
    modules = {getattr(each, "__module__", "") for each in vars(torch.optim).values() if isinstance(each, type)}
    named = ((sys.modules[name], name.rpartition(".")[2].lstrip("_")) for name in sorted(modules))
    return [(module, name) for module, name in named if inspect.isfunction(getattr(module, name, None))]


def _checked_update(original: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(original).parameters)

    def update(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        policy = current()
        call_by_call = policy.thorough or kwargs.get("differentiable")
        if call_by_call or not policy.checking or not present_checker() or handling.active or is_building_a_graph():
            return original(*args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        count = len(arguments["params"])
        lists = [n for n, v in arguments.items() if isinstance(v, list) and len(v) == count and n != names[1]]
        try:
            with checker_in_place(None):
                report(drain())
                marked = _marks_in([t for name in lists for t in arguments[name]])
                returned = original(*args, **kwargs)
                with unobserved():
                    watched = (t for n in lists if n not in _UNSCREENED for t in arguments[n])
                    if all(map(math.isfinite, read(digests(t for t in watched if t is not None)))):
                        return returned
                    optimizer = local_variable(sys._getframe(1), "self")
                    name = f"torch.optim.{type(optimizer).__name__}.step" if isinstance(optimizer, torch.optim.Optimizer) else f"torch.optim.{original.__name__}"
                    found = Update(original, name, arguments, lists, names[1], marked)
                    due = judge_update(found, policy, here())
                report(due)
        except NumericalError as error:
            end_at_the_call(error)
            raise
        return returned

    return update


def _marks_in(tensors: list[Any]) -> dict[int, list[Any]]:
    if not marks.MARKED:
        return {}
    with unobserved():
        found = ((tensor, contents(tensor)) for tensor in tensors if tensor is not None)
        return {id(tensor): list(marks.read(values)) for tensor, values in found if values is not None}


OPTIMIZERS = Patch(lambda: [wrap(*form, _checked_update) for form in functional_forms()])
