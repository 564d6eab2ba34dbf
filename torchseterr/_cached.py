"""A cached property that takes no lock."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class cached(Generic[_T]):
    """Before Python 3.12, `functools.cached_property` has one lock for all instances. A worker
    that is forked while another thread holds it would hang at its first verdict."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self.compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        value = vars(instance)[self.compute.__name__] = self.compute(instance)
        return value
