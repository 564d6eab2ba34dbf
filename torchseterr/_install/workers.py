"""Hands the caller's policy to spawned processes and to `DataParallel`'s threads.

A forked process has it anyway.
"""

import pickle
from collections.abc import Sequence
from contextvars import Context
from functools import partial
from importlib import import_module
from operator import methodcaller
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from .._actions import contained, paused
from .._categories import OPTIONS
from .._core import marks, steps
from .._core.screens import non_finite
from .._core.steps import LENT
from .._core.value import Value
from .._event import NumericalError
from .._forward.mode import Checker, with_checker
from .._ops.arguments import operands_of, tensors_in
from .._policy.scopes import SCOPE, Root, current
from .._site.tracebacks import entry_point
from .._torch_private import Function, unobserved


def checked_process_start(original: Function) -> Function:
    def start(process: object) -> Any:
        if not current().checking:
            return original(process)
        try:
            vars(process)["torchseterr"] = _Inheritance()
            return original(process)
        finally:
            vars(process).pop("torchseterr", None)

    return start


class _Inheritance:
    """Is pickled with a process, and calls `set_default` there as it is unpickled."""

    def __reduce__(self) -> Any:
        policy = current()
        handler = policy.handler if _can_travel(policy.handler) else None
        # A handler that cannot travel cannot be called, and the worker must not fall silent.
        actions = {
            c: "warn" if action == "call" and not handler else action
            for c, action in policy.actions.items()
        }
        entries = ((_portable(rule.entry), rule.categories) for rule in policy.allow)
        allow = {entry: categories for entry, categories in entries if _can_travel(entry)}
        options = {name: getattr(policy, name) for name in OPTIONS}
        return methodcaller("set_default", call=handler, allow=allow, **actions, **options), (
            _Package(),
        )


class _Package:
    def __reduce__(self) -> Any:
        return import_module, (__name__.partition(".")[0],)


def _portable(entry: object) -> object:
    if isinstance(entry, Module):  # its copy in the child would be another instance
        return None
    return entry.__name__ if isinstance(entry, ModuleType) else entry


def _can_travel(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return value is not None


def checked_parallel_apply(original: Function) -> Function:
    @entry_point
    def parallel_apply(modules: Sequence[Module], *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not current().intercepting or paused.active or len(modules) < 2:
            return original(modules, *args, **kwargs)
        errors: list[NumericalError] = []
        scope, now = Root(current()), steps.progress()

        def run(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            SCOPE.set(scope)
            LENT.set(now)
            try:
                return with_checker(Checker(), module, *args, **kwargs)
            except NumericalError as error:
                errors.append(error)
                raise

        try:
            return original(
                [partial(Context().run, run, module) for module in modules], *args, **kwargs
            )
        except NumericalError:  # which torch has rebuilt from its text, with no event
            raise errors[0] from None

    return parallel_apply


def marked_copies(original: Function) -> Function:
    """`DataParallel` copies between devices where no mode sees it, which would lose the marks."""

    def copy_between_devices(*args: Any, **kwargs: Any) -> object:
        returned = original(*args, **kwargs)
        if not is_dynamo_compiling() and marks.MARKED:
            with contained("a copy between devices"), unobserved():
                origins = marks.origins_on(operands_of(args, kwargs))
                for value in map(Value.of, non_finite(tensors_in(returned)) if origins else ()):
                    if value:
                        value.mark_bad(origins)
        return returned

    return copy_between_devices
