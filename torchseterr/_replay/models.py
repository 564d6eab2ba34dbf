"""Stands in for `Module.__call__`, and decides how each call of a model is checked."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.parallel import DataParallel

from .._actions import COLLECTED, contained, paused, report
from .._backward.passes import running_pass
from .._core import holds, marks, steps
from .._core.holds import VALUE_CHECKS
from .._core.origins import KNOWN, NOTED, SENTINEL
from .._core.screens import all_finite, non_finite
from .._core.spans import Span, add_span
from .._core.steps import MOMENTS, Batch, Progress, is_wrapper_of_ranks
from .._core.streams import Streams, devices_in_use
from .._event import NumericalError
from .._forward.mode import Checker, is_lifted, present_checker, unchecked, with_checker
from .._ops.arguments import Args, Kwargs
from .._policy.scopes import current
from .._policy.settings import Policy
from .._site.modules import is_in_a_module_call
from .._site.tracebacks import end_at_the_call
from .._torch_private import (
    Function,
    dispatch_mode_count,
    dual_level,
    dynamo_callback,
    graph_task,
    in_transform,
    is_building_a_graph,
    is_fsdp1,
    is_fsdp2,
    is_replica,
    keep_from_dynamo,
    next_sequence_number,
    no_torch_function,
    unobserved,
)
from .habits import Habits, Trial, Way
from .model_call import ModelCall, release_returned
from .saved import Buffers, modules_under, state_of
from .structures import tensors_inside
from .unit import Results, with_view_bases


class _Thread(threading.local):
    #: The module that is running has decided for all the modules inside it.
    is_decided = False
    #: The habits of the outermost module, while it is running.
    outermost: Habits | None = None


_thread = _Thread()
#: By the module's id. A module may have an `__eq__` and no hash.
_habits: dict[int, tuple[Habits, "ref[Module]"]] = {}


def checked_call(original: Function) -> Function:
    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _thread.is_decided or dynamo_callback():
            return original(module, *args, **kwargs)
        try:
            return _call(original, module, args, kwargs)
        except NumericalError as error:
            end_at_the_call(error)
            raise

    keep_from_dynamo(call, callees=False)
    return call


def _call(original: Callable[..., object], module: Module, args: Args, kwargs: Kwargs) -> object:
    policy, run = current(), partial(original, module, *args, **kwargs)
    if not policy.checking or paused.active or COLLECTED.get() is not None:
        return run()
    if graph_task() != -1:  # a checkpoint is being recomputed
        backward = running_pass()
        return _decided(unchecked, run) if backward and backward.stands_aside() else _decided(run)
    if present_checker() is None:
        # Someone has popped the mode, or this thread is older than the policy.
        return (
            run() if is_lifted() else with_checker(Checker(), _call, original, module, args, kwargs)
        )
    outer = _thread.outermost
    if outer is None:
        now = steps.progress()
        now.resume()
        if policy.bundle:
            _note_batch(now, module, args, kwargs)
    if (policy.deferred or policy.skip) and not _must_see_every_call(module, policy):
        habits = _habits_of(module)
        try:
            _thread.outermost = outer or habits
            returned = _call_by_habit(
                original, module, args, kwargs, habits, policy, is_outermost=outer is None
            )
        finally:
            _thread.outermost = outer
    else:
        returned = _decided(run)
    if holds.HELD and outer is None:
        with contained("a model's outputs"):
            if not is_in_a_module_call():
                release_returned(tensors_inside(returned))
    return returned


def _decided(function: Callable[..., object], *args: Any) -> object:
    try:
        _thread.is_decided = True
        return function(*args)
    finally:
        _thread.is_decided = False


def _must_see_every_call(module: Module, policy: Policy) -> bool:
    is_transformed = in_transform() or dual_level() >= 0 or dispatch_mode_count() > 0
    return policy.nansafe or is_transformed or is_building_a_graph() or is_replica(module)


def _habits_of(module: Module) -> Habits:
    if (key := id(module)) not in _habits:
        _habits[key] = Habits(module), ref(module, partial(_habits.pop, key))
        if is_wrapper_of_ranks(module) or isinstance(module, DataParallel):
            _habits[key][0].demote(children_too=False)
    return _habits[key][0]


def _call_by_habit(
    original: Callable[..., object],
    module: Module,
    args: Args,
    kwargs: Kwargs,
    habits: Habits,
    policy: Policy,
    *,
    is_outermost: bool,
) -> object:
    mode = module.training, torch.is_grad_enabled()
    way = habits.ways.get(mode) if habits.calls % policy.every else None
    habits.calls += 1
    if way is Way.IN_FULL and not policy.skip:  # a small model, for which every microsecond counts
        return _decided(partial(original, module, *args, **kwargs))
    if is_outermost and is_wrapper_of_ranks(module):
        steps.progress().wrappers.add(module)
    if mode[1] and (is_fsdp1(module) or is_fsdp2(module)):
        way = way and Way.IN_FULL  # whose parameters and gradients are gone when backward ends
    elif way is not Way.IN_FULL:
        way = habits.demoted or way
    if not policy.deferred:
        way = way and Way.IN_FULL
    if way is Way.AS_A_UNIT:
        call = None
        with contained("a model's call"), unobserved():
            call = ModelCall(original, module, args, kwargs, habits, policy)
            # A bad value that is known on the way in must be followed.
            if any(origin is not SENTINEL for origin in marks.origins_on(call.inputs.tensors)):
                call = None
        if call:
            return _run_as_a_unit(call, module, args, kwargs, habits)
    run, buffers, trial = partial(original, module, *args, **kwargs), None, None
    with contained("a model's state"), unobserved():
        if policy.skip and is_outermost:
            buffers = habits.keep_buffers(modules_under(module), policy)
        if way is None:
            trial = Trial(module, args, kwargs, habits, buffers)
    if trial:
        habits.ways.pop(mode, None)
        returned = _decided(with_checker, Checker(None, trial.watch), run)
    else:
        returned = run() if way is Way.BY_CHILDREN else _decided(run)
    with contained("a model's state"), unobserved():
        if trial and (verdict := trial.verdict(returned)):
            habits.ways[mode] = verdict
        if buffers and not all_finite(buffers.changeable()):
            _put_back_if_spoiled(buffers, buffers.spoiled())
    return returned


def _run_as_a_unit(
    call: ModelCall, module: Module, args: Args, kwargs: Kwargs, habits: Habits
) -> object:
    now, first = steps.progress(), next_sequence_number()
    next(MOMENTS)
    for guard in now.guards:
        guard.written.update(habits.written)
    try:
        returned = _decided(unchecked, partial(call.call, module, *args, **kwargs))
    except VALUE_CHECKS as error:
        if not isinstance(error, torch.OutOfMemoryError | NumericalError):
            habits.ways.clear()
            with contained(call.name):
                report(call.judge_forward(Results([], []), []))
        raise
    with contained(call.name):
        with unobserved():
            outputs, bad, spoiled = call.outputs(returned), [], []
            if not all_finite(outputs + call.buffers.changeable()):
                bad, spoiled = non_finite(outputs), call.buffers.spoiled()
            if call.inputs.in_objects and _keeps_too_much(call, args, kwargs):
                habits.demote(children_too=False)
            if call.records and next_sequence_number() > first:
                add_span(
                    now.spans,
                    Span(
                        call,
                        module,
                        first,
                        call.inputs.tensors,
                        with_view_bases(outputs),
                        habits.demote,
                    ),
                )
        if bad or spoiled:
            habits.ways.clear()
            with unobserved():
                results = Results(outputs, state_of(module, args, kwargs))
            faults = call.judge_forward(results, bad + spoiled)
            if call.policy.skip:
                with unobserved():
                    _put_back_if_spoiled(
                        call.buffers, spoiled, raised=any(f.action == "raise" for f in faults)
                    )
            report(faults)
    return returned


def _keeps_too_much(call: ModelCall, args: Args, kwargs: Kwargs) -> bool:
    """A growing cache replaces its tensors, and the old ones stay for as long as the call runs."""
    allowance = max(_thread.outermost.allowance if _thread.outermost else 0, 1 << 24)
    sizes = {id(each): each.numel() * each.itemsize for each in call.inputs.in_objects}
    if sum(sizes.values()) <= allowance:
        return False
    for tensor in tensors_inside([*args, *kwargs.values()]):
        sizes.pop(id(tensor), None)
    return sum(sizes.values()) > allowance


def _put_back_if_spoiled(buffers: Buffers, spoiled: list[Tensor], *, raised: bool = False) -> None:
    """`raised`: a fault is being raised, and leaves no marks. Any other NaN may be meant."""
    origins = marks.origins_on(spoiled)
    if spoiled and (raised or any(origin.is_reported for origin in origins)):
        steps.progress().add_harm([KNOWN[NOTED]])
        due = holds.release(origins)
        buffers.restore()
        steps.progress().after_backward.append(buffers.restore)
        report(due)


def _note_batch(now: Progress, module: Module, args: Args, kwargs: Kwargs) -> None:
    """A loss, a metric or a second model that is given the first one's outputs has no batch."""
    with contained("a model's batch"), no_torch_function():
        if now.batch and not now.batch_is_done and torch.is_grad_enabled():
            if any(each.grad_fn for each in tensors_inside([*args, *kwargs.values()])):
                return
        if _habits_of(module).has_parameters:
            now.batch = Batch(tuple(args), dict(kwargs), Streams(devices_in_use()))
            now.batch_is_done = False
