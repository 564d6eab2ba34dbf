"""Sees every call of a trial or a replay, and tells which ones reach outside it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._actions import contained
from .._core.contents import is_ordinary, storage_of
from .._core.parts import is_large
from .._ops.arguments import (
    Args,
    Kwargs,
    map_leaves,
    operands_of,
    region_of,
    tensors_in,
    written_by,
)
from .._ops.table import Kind, Op
from .._policy.scopes import current
from .._torch_private import no_torch_function, set_versions, unobserved, version
from .saved import put_back


class Watch:
    """A detour for the mode. `before_write` is told of each write to a tensor that is older."""

    def __init__(self, before_write: Callable[[Tensor, Any], None]) -> None:
        self.before_write = before_write
        self.calls = 0
        #: It has met something that must not run unchecked, or must not run twice.
        self.is_unfit = False
        #: The generators that calls were given, with their states from before the first.
        self.generators: dict[torch.Generator, Tensor] = {}
        self._new_storages: set[int] = set()

    def __call__(self, op: Op, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        self.calls += op.kind is not Kind.VIEW
        policy = current()
        self.is_unfit |= (
            op.kind in (Kind.COLLECTIVE, Kind.BACKWARD) or policy.nansafe or not policy.deferred
        )
        old: set[int] = set()
        with contained(op.name), no_torch_function():
            old = self._before(op, args, kwargs)
        returned = proceed()
        self._new_storages.update(set(map(storage_of, tensors_in(returned))) - old)
        return returned

    def has_made(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._new_storages

    def _before(self, op: Op, args: Args, kwargs: Kwargs) -> set[int]:
        """Returns the storages of the call's tensors."""
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self.generators.setdefault(generator, generator.get_state())
        op = op.resolve(args, kwargs) if op.variable else op
        written = written_by(op, args, kwargs)
        for tensor in written:
            if storage_of(tensor) not in self._new_storages and not is_lazy(tensor):
                with unobserved():
                    is_table = (
                        args and tensor is args[0] and is_ordinary(tensor) and is_large(tensor)
                    )
                    self.before_write(tensor, region_of(op, args, kwargs) if is_table else None)
        return set(map(storage_of, operands_of(args, kwargs) + written))


class Journal:
    """The values that a replay overwrites in the program's own tensors, to be put back."""

    def __init__(self) -> None:
        self._entries: list[tuple[Tensor, Any, Tensor, int]] = []
        self._whole: set[int] = set()

    def note(self, tensor: Tensor, region: Any) -> None:
        if id(tensor) not in self._whole:
            self._whole.update([id(tensor)] if region is None else ())
            region = region if region is None else map_leaves(_copied, region)
            old = (tensor.detach() if region is None else tensor.detach()[region]).clone()
            self._entries.append((tensor, region, old, version(tensor)))

    def undo(self) -> None:
        with unobserved():
            for tensor, region, old, old_version in reversed(self._entries):
                if region is None:
                    put_back(tensor, old)
                else:
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data[region] = old
                if not tensor.is_inference():  # or the first run's graph would refuse the tensor
                    set_versions([tensor], [old_version])


def _copied(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
