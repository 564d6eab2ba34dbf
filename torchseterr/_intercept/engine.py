"""The one function through which `backward` and `grad` enter autograd's engine."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from .. import _torch_private as private
from .._actions import handling
from .._policy.scopes import current
from .backward import Pass
from .patches import Patch, wrap

#: Told of the roots after each outermost pass that accumulates gradients.
AFTER_BACKWARD: ContextVar[Callable[[Sequence[Any]], None] | None] = ContextVar(
    "torchseterr after backward", default=None
)


def _checked_engine(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        policy, accumulates = current(), kwargs.get("accumulate_grad", False)
        if policy.intercepting and not (handling.active or private.is_building_a_graph()):
            _, _, creates_graph, inputs = args[:4]
            backward = Pass(roots, inputs, policy, accumulates, creates_graph)
            gradients = backward.run(lambda: original(roots, *args, **kwargs))
        else:
            gradients = original(roots, *args, **kwargs)
        if accumulates and (listener := AFTER_BACKWARD.get()) and private.graph_task() == -1:
            listener(roots)
        return gradients

    return run_backward


ENGINE = Patch(lambda: [wrap(*private.ENGINE_ENTRY, _checked_engine)])
