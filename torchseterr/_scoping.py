"""A change of policy as a context manager and a decorator."""

import inspect
from collections.abc import Callable, Generator
from functools import wraps
from types import TracebackType
from typing import Any, TypeVar

from typing_extensions import Self

from ._actions import report
from ._event import NumericalError
from ._intercept.install import settle, synchronise
from ._judge.backlog import drain
from ._judge.fault import serials
from ._policy import scopes
from ._policy.settings import Change
from ._site.tracebacks import end_at_the_call

_F = TypeVar("_F", bound=Callable[..., Any])


class Scoped:
    def __init__(self, change: Change) -> None:
        self._change = change

    def __enter__(self) -> Self:
        if self._change.fields.get("deferred") is False:
            report(drain())
        scopes.enter(self, self._change, next(serials))
        try:
            synchronise()
        except BaseException:
            scopes.leave(self)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        since = scopes.leave(self)
        try:
            # Within a deferred scope, the end of an inner one is no reason to wait for the device.
            if since is not None and (
                not scopes.current().deferred or "deferred" in self._change.fields
            ):
                settle(since)
        except NumericalError as late:
            if error is None:  # or else it would replace the program's own exception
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

    def _around_async_generator(self, function: Callable[..., Any]) -> Callable[..., Any]:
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
