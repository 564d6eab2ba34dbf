"""Every attribute of torch and Python that we replace, in place only while someone needs it.

`docs/architecture.md` says why each is needed. Every replacement is harmless when checking is off.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn import Module
from torch.nn.parallel import DataParallel, comm
from torch.optim import Optimizer

from .._backward.engine import checked_engine
from .._backward.scaler import checked_scale, checked_scaler_update, checked_unscale
from .._forward.hidden import checked_loading
from .._optimizer.stepping import checked_scaler_step, hook_optimizers
from .._optimizer.updates import checked_update, checked_zero_grad, functional_forms, unwatched
from .._replay.compiled import checked_compiler, overlooking_our_mode
from .._replay.models import checked_call
from .._torch_private import (
    COMPILER_MODULE,
    ENGINE_ENTRY,
    INIT_GROUP,
    MODULE_ENTRY,
    compiler_entry,
    let_dynamo_skip_module_call,
    require,
    traced_modes_entry,
    without_importing_inductor,
)
from .._when_imported import when_imported
from .fast_path import keep_fast_path
from .workers import checked_parallel_apply, checked_process_start, marked_copies


class Patch:
    def __init__(self, owner: object, name: str, make: Callable[[Any], Any]) -> None:
        """`make` is given the original, and returns what is to stand in its place."""
        self.owner, self.name, self.make = owner, name, make
        #: Each wrapper that was made, with its original. Someone else's patch, such as a mock's,
        #: can bring an older one back.
        self._made: list[tuple[object, object]] = []
        require(name, owner)

    def put_in(self) -> None:
        found = getattr(self.owner, self.name)
        for wrapper, original in self._made:
            if found is original:
                setattr(self.owner, self.name, wrapper)
            if found is wrapper or found is original:
                return
        # Ours may still be there from before, inside a wrapper that someone put around it.
        if not self.is_ours(unwrap(found, stop=self.is_ours)):
            self._made.append((wraps(found)(self.make(found)), found))
            setattr(self.owner, self.name, self._made[-1][0])

    def take_out(self) -> None:
        found = getattr(self.owner, self.name)
        for wrapper, original in self._made:
            if found is wrapper:
                setattr(self.owner, self.name, original)

    def is_ours(self, function: object) -> bool:
        return any(function is wrapper for wrapper, _ in self._made)


def _of_torch() -> list[Patch]:
    optimizers = {
        each
        for module, _ in functional_forms()
        for each in vars(module).values()
        if isinstance(each, type)
    }
    scalers = {
        "scale": checked_scale,
        "unscale_": checked_unscale,
        "step": checked_scaler_step,
        "update": checked_scaler_update,
    }
    return [
        Patch(Module, "__call__", checked_call),
        Patch(Module, "load_state_dict", checked_loading),
        Patch(*ENGINE_ENTRY, checked_engine),
        *(Patch(module, name, checked_update) for module, name in functional_forms()),
        *(Patch(cls, INIT_GROUP, unwatched) for cls in optimizers if INIT_GROUP in vars(cls)),
        Patch(Optimizer, "zero_grad", checked_zero_grad),
        *(
            Patch(cls, name, make)
            for cls in (GradScaler, *GradScaler.__subclasses__())
            for name, make in scalers.items()
            if name in vars(cls)
        ),
        Patch(sys.modules[DataParallel.__module__], "parallel_apply", checked_parallel_apply),
        *(
            Patch(comm, name, marked_copies)
            for name in ("scatter", "gather", "broadcast_coalesced")
        ),
        Patch(torch, "__getattr__", without_importing_inductor),
        Patch(BaseProcess, "start", checked_process_start),
    ]


def _of_dynamo() -> list[Patch]:
    return [
        Patch(*compiler_entry(), checked_compiler),
        Patch(*traced_modes_entry(), overlooking_our_mode),
    ]


class Patches:
    """They are in place for as long as there is a holder.

    Each change sets the whole table to what the holders ask for, whatever state it finds. So a
    change that Ctrl-C has cut short is made good by the next.
    """

    def __init__(self, more: Callable[[], list[Patch]]) -> None:
        self._more, self._lock = more, threading.RLock()
        self._table: dict[tuple[int, str], Patch] = {}
        self._holders: set[int] = set()
        self._has_dynamo = False
        #: How many classes of scaler the table knows. Importing FSDP brings one more.
        self._scalers = 0
        if hasattr(os, "register_at_fork"):  # a child must not inherit it locked by another thread
            lock = self._lock
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )

    @property
    def table(self) -> list[Patch]:
        return list(self._table.values())

    def hold(self, holder: int) -> None:
        with self._lock:
            if self._scalers != (count := len(GradScaler.__subclasses__()) + 1):
                self._add([*_of_torch(), *self._more()])
                if not self._scalers:
                    hook_optimizers()
                    when_imported(COMPILER_MODULE, self._add_those_of_dynamo)
                self._scalers = count
            self._holders.add(holder)
            self._apply()

    def let_go(self, holder: int) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._apply()

    def forget(self, holder: int) -> None:
        """For the garbage collector, which may run in the middle of a trace: changes no patch."""
        self._holders.discard(holder)

    def _add(self, patches: list[Patch]) -> None:
        self._table = {(id(each.owner), each.name): each for each in patches} | self._table

    def _add_those_of_dynamo(self) -> None:
        with self._lock:
            self._add(_of_dynamo())
            self._has_dynamo = True
            self._apply()

    def _apply(self) -> None:
        wanted = bool(self._holders)
        for patch in self.table:
            patch.put_in() if wanted else patch.take_out()
        keep_fast_path(wanted)
        if self._has_dynamo:
            call, is_ours = Module.__call__, self._table[id(Module), "__call__"].is_ours
            if is_ours(call) or getattr(call, "__code__", None) is MODULE_ENTRY:
                let_dynamo_skip_module_call(call)
