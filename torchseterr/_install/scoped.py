"""A change of policy as a context manager and a decorator."""

import inspect
from collections.abc import Callable, Generator
from functools import wraps
from types import TracebackType
from typing import Any, TypeVar

from typing_extensions import Self

from .._actions import paused, warn
from .._backward.passes import join_running_pass
from .._core.holds import VALUE_CHECKS
from .._core.origins import serials
from .._event import NumericalError
from .._forward.mode import Checker, is_lifted, place_checker
from .._policy import scopes
from .._policy.settings import Change
from .._site.tracebacks import end_at_the_call
from .._torch_private import Function, keep_from_dynamo
from .lifetime import has_lost_the_mode, report_held, synchronise

_F = TypeVar("_F", bound=Callable[..., Any])

#: The stamps of the scopes that have put the mode back on inside a unit.
_resumed: set[int] = set()


class Scoped:
    def __init__(self, change: Change) -> None:
        self._change = change

    def __enter__(self) -> Self:
        join_running_pass()
        stamp = next(serials)
        try:
            scopes.enter(self, self._change, stamp)
            synchronise()
            if paused.active and scopes.current().nansafe and is_lifted():
                # Inside a unit. Checks can wait for a replay, but repairs cannot.
                _resumed.add(stamp)
                paused.active = False
                place_checker(Checker())
        except BaseException:
            if any(scope.stamp == stamp for scope in scopes.SCOPE.get().chain()):
                self._leave()
                synchronise()
            raise
        return self

    def _leave(self) -> int | None:
        if (stamp := scopes.leave(self)) in _resumed:
            _resumed.remove(stamp)
            paused.active = True
            place_checker(None)
        return stamp

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            since = self._leave()
            if has_lost_the_mode() and error is None:
                warn(
                    "something has removed its function mode, so part of this scope went unchecked"
                )
            if since is not None:
                report_held(since)
        except NumericalError as late:
            # Any other exception is the program's own, which a fault is unlikely to have caused.
            if error is None or (
                isinstance(error, VALUE_CHECKS) and not isinstance(error, NumericalError)
            ):
                end_at_the_call(late)
                raise
            if hasattr(error, "add_note") and not isinstance(error, NumericalError):
                error.add_note(f"torchseterr had found: {late}")
        finally:
            synchronise()

    def __call__(self, function: _F) -> _F:
        """Generators and coroutines are in the scope while they run, and not while suspended."""
        if inspect.isasyncgenfunction(function):
            return wraps(function)(self._around_async_generator(function))  # type: ignore[return-value]

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            return (yield from self._drive(function(*args, **kwargs)))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self:  # a task has a context of its own
                return await function(*args, **kwargs)

        if inspect.isgeneratorfunction(function):
            return wraps(function)(generate)  # type: ignore[return-value]
        return wraps(function)(wait if inspect.iscoroutinefunction(function) else call)  # type: ignore[return-value]

    def _drive(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        step: Callable[[Any], Any] = generator.send
        sent: Any = None
        while True:
            with self:
                try:
                    item = step(sent)
                except StopIteration as end:
                    return end.value
            try:
                step, sent = generator.send, (yield item)
            except BaseException as error:
                step, sent = generator.throw, error

    def _around_async_generator(self, function: Function) -> Function:
        async def generate(*args: Any, **kwargs: Any) -> Any:
            generator = function(*args, **kwargs)
            step, sent = generator.asend, None
            while True:
                with self:
                    try:
                        item = await step(sent)
                    except StopAsyncIteration:
                        return
                try:
                    step, sent = generator.asend, (yield item)
                except BaseException as error:
                    step, sent = generator.athrow, error

        return generate


keep_from_dynamo(Scoped.__enter__, Scoped.__exit__)
