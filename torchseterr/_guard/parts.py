"""The modules and parameters under the objects that were given to `guard`."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._torch_private import tables_of


class Parts:
    """Kept from step to step, since seeing that nothing has changed is quicker than a walk."""

    def __init__(self, models: list[Module], optimizers: list[Optimizer]) -> None:
        self.optimizers = optimizers
        self.modules = list({id(m): m for model in models for m in model.modules()}.values())
        self.members = self._members()
        self.parameters = list({id(p): p for p in self.members if isinstance(p, Tensor)}.values())
        self.ddp = next((m for m in self.modules if isinstance(m, DistributedDataParallel)), None)
        self.sharded = any_sharded(self.parameters)

    def are_current(self) -> bool:
        now = self._members()
        return len(now) == len(self.members) and all(map(is_, now, self.members))

    def _members(self) -> list[Any]:
        members: list[Any] = []
        for table in filter(None, chain.from_iterable(map(tables_of, self.modules))):
            members += table.values()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                members += group["params"]
        return members


def trained_by(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def any_sharded(parameters: Iterable[Tensor]) -> bool:
    return any(hasattr(each, "device_mesh") for each in parameters)
