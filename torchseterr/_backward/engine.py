"""The one function through which `backward` and `grad` enter autograd's engine."""

from collections.abc import Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .. import _torch_private as private
from .._actions import contained, paused, report
from .._core import steps
from .._core.graph import NOTE
from .._event import NumericalError
from .._forward.mode import unchecked, with_checker
from .._forward.notes import forget_gradients
from .._nansafe.gradients import protect
from .._policy.scopes import current
from .._site.tracebacks import end_at_the_call
from .._torch_private import Function, keep_from_dynamo
from .delivery import Delivery, leaves_of
from .hooks import NodeHooks
from .loss import check_loss
from .passes import Pass, graph_of, join_running_pass, running_pass
from .scaler import scaling_of


def checked_engine(original: Function) -> Function:
    # Reentrant checkpoints nest passes up to sixty deep, so each frame here counts sixty times
    # towards Python's recursion limit.
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(roots, *args, **kwargs)
        join_running_pass()
        if not current().intercepting or paused.active or private.is_building_a_graph():
            return original(roots, *args, **kwargs)
        if (outer := running_pass()) and outer.stands_aside():  # a reentrant checkpoint
            with contained("a nested backward pass"), private.no_torch_function():
                leaves = leaves_of(graph_of(roots))
                outer.unwatched |= {n for n in leaves if isinstance(n.variable, Parameter)}
            return unchecked(original, roots, *args, **kwargs)
        keeps_graph, creates_graph, inputs = args[1:4]
        backward = None
        with contained("a backward pass"), private.no_torch_function():
            backward = Pass(roots, current(), creates_graph=creates_graph)
        if backward is None:
            return original(roots, *args, **kwargs)
        delivery = Delivery(backward)
        try:
            with contained("a backward pass"):
                _begin(backward, delivery, roots, creates_graph=creates_graph)
            # The mode stays on, for hooks, hand-written backwards and recomputed forwards.
            gradients = with_checker(backward.enter(), original, roots, *args, **kwargs)
            backward.leave()
            if backward.policy.checking:
                with contained("the end of a backward pass"):
                    returned = None if kwargs.get("accumulate_grad") else gradients
                    report(delivery.after_engine(inputs, returned))
            return gradients
        except NumericalError as error:
            end_at_the_call(error)
            raise
        finally:
            try:
                _end(backward, delivery, keeps_graph=keeps_graph)
            except BaseException:  # an interrupt
                backward.leave()
                raise

    keep_from_dynamo(run_backward)
    return run_backward


def _begin(
    backward: Pass, delivery: Delivery, roots: Sequence[Any], *, creates_graph: bool
) -> None:
    policy = backward.policy
    if policy.checking and not backward.outer:
        _look_at_losses(backward, roots)
    if not private.compiled_autograd_is_on():  # which would trace the hooks
        with private.no_torch_function():
            if policy.nansafe:  # first, so that the checks see what it has repaired
                backward.handles += filter(None, map(protect, backward.graph.nodes))
            if policy.checking and not backward.is_routine:
                NodeHooks(backward, delivery, creates_graph).attach()
    delivery.before_engine()


def _look_at_losses(backward: Pass, roots: Sequence[object]) -> None:
    flow, now = backward.flow, steps.progress()
    now.resume()
    scaling = scaling_of(backward.graph) if now.scaled else None
    if scaling:  # which has looked at the loss before it scaled it
        flow.waiting = scaling.waiting
        backward.is_routine = not backward.policy.thorough and scaling.can_back_off()
        return
    for root in roots:
        flow.loss = check_loss(root, backward.policy) or flow.loss


def _end(backward: Pass, delivery: Delivery, *, keeps_graph: bool) -> None:
    backward.leave()
    backward.hook_all = None
    while backward.handles:
        backward.handles.pop().remove()
    with contained("the end of a backward pass"):
        delivery.finish()
        now = steps.progress()
        while now.after_backward and not backward.outer:
            with private.unobserved():
                now.after_backward.pop()()
    if not backward.outer:
        _let_go(backward, keeps_graph=keeps_graph)


def _let_go(backward: Pass, *, keeps_graph: bool) -> None:
    """As the engine frees saved tensors, so we let go of the inputs that a replay would need."""
    now = steps.progress()
    now.batch_is_done = True
    forget_gradients()
    if backward.units:
        backward.units.gradients.clear()
        met = set() if keeps_graph else set(backward.units.met)
        now.spans[:] = [span for span in now.spans if span not in met]
    for node in backward.graph.nodes if not keeps_graph and private.dynamo_is_imported() else ():
        if isinstance(node, private.PythonNode) and (note := node.metadata.get(NOTE)):
            note.replay = None
