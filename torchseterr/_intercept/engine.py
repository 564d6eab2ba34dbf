"""The one function through which `backward` and `grad` enter autograd's engine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import ref

from torch.compiler import is_dynamo_compiling

from .. import _torch_private as private
from .._actions import handling, report
from .._judge.notes import NOTE
from .._nansafe.gradients import protect
from .._policy.scopes import current
from .delivery import Delivery
from .losses import check_loss
from .mode import Checker, checker_in_place
from .node_hooks import NodeHooks
from .passes import RUNNING, Pass
from .patches import Patch, wrap
from .steps import STEP, after_compiled_backward


def _checked_engine(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs.get("accumulate_grad", False)
        if current().intercepting and not (handling.active or private.is_building_a_graph()):
            engine = partial(original, roots, *args, **kwargs)
            gradients = _checked_pass(engine, accumulates, roots, *args[1:4])
        else:
            gradients = original(roots, *args, **kwargs)
        if accumulates and (step := STEP.get()) and private.graph_task() == -1:
            if is_dynamo_compiling():  # a step may be compiled as a whole
                after_compiled_backward(step, roots)
            else:
                step.screens.after_backward(roots)
        return gradients

    return run_backward


def _checked_pass(
    engine: Callable[[], Any],
    accumulates: bool,
    roots: Sequence[Any],
    keeps_graph: bool,
    creates_graph: bool,
    inputs: Sequence[Any],
) -> Any:
    policy = current()
    with private.no_torch_function():
        backward = Pass(roots, policy)
    delivery, flow = Delivery(backward), backward.flow
    token = RUNNING.set(ref(backward))
    try:
        for root in roots if policy.checking and not backward.outer else ():
            due, origin = check_loss(root, policy, lambda: flow.waiting is None)
            flow.loss = flow.loss or origin
            report(due)
        if not private.compiled_autograd_is_on():  # which would trace the hooks
            with private.no_torch_function():
                if policy.nansafe:  # first, so that the checks see what it has repaired
                    backward.handles += filter(None, map(protect, backward.graph.nodes))
                if policy.checking:
                    NodeHooks(backward, delivery, creates_graph).attach()
        # The mode stays on, for hooks, hand-written backwards and recomputed forwards.
        with checker_in_place(Checker(backward)):
            gradients = engine()
        if policy.checking:
            with private.no_torch_function():
                delivery.after_engine(inputs, None if accumulates else gradients)
        return gradients
    finally:
        RUNNING.reset(token)
        backward.hook_all = None
        backward.release_threads()
        while backward.handles:
            backward.handles.pop().remove()
        if delivery.spoiled or flow.born:
            with private.unobserved():
                delivery.mark_grads()
                flow.finish()
        if not keeps_graph and private.dynamo_is_imported():
            _free_compiled_inputs(backward)


def _free_compiled_inputs(backward: Pass) -> None:
    """As the engine frees saved tensors. A loss that is kept would keep them too."""
    for node in backward.graph.nodes:
        if isinstance(node, private.PythonNode) and (note := node.metadata.get(NOTE)):
            note.replay = None


ENGINE = Patch(lambda: [wrap(*private.ENGINE_ENTRY, _checked_engine)])
