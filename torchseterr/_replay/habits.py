"""What trials have shown of a module: whether it makes a good unit, and what its calls change.

A trial is a call that is checked in full, with a `Watch` on. A module's first call is one, and so
are each Nth and the one after a hit. There is one for each mode: training or not, recording or not.
"""

from enum import Enum, auto
from functools import partial
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Module

from .._core import marks
from .._core.contents import is_ordinary, storage_of
from .._core.screens import non_finite
from .._core.streams import Streams
from .._ops.arguments import Args, Kwargs
from .._ops.limits import is_inexact
from .._policy.settings import Policy
from .._torch_private import has_tensor_hooks, version
from .saved import SMALL_STATE, Buffers, Deep, modules_under, state_of
from .structures import Copy, tensors_inside
from .watch import Watch

#: With fewer calls than this, saving a unit's state costs more than checking the calls.
_FEW_CALLS = 12


class Way(Enum):
    """How a module's calls are checked."""

    AS_A_UNIT = auto()
    #: Its own code call by call, and each of its children in that child's own way.
    BY_CHILDREN = auto()
    IN_FULL = auto()


class Habits:
    def __init__(self, module: Module) -> None:
        self.has_parameters = next(module.parameters(), None) is not None
        self.calls = 0
        #: For each mode. With no entry, the next call in that mode is a trial.
        self.ways: dict[tuple[bool, bool], Way] = {}
        #: What backward or a later call has shown, which no trial can undo.
        self.demoted: Way | None = None
        #: The tensors that outlive a call and that it writes to, by their storages.
        self.written: dict[int, ref[Tensor]] = {}
        #: The ids of the modules whose calls change a list, a cache or the like that they hold.
        self.stateful: set[int] = set()
        self.generators: list[torch.Generator] = []
        self.only_torch_draws = True
        #: The bytes of replaced cache that a unit inside this model may keep for a replay.
        self.allowance = 0

    def demote(self, children_too: bool) -> None:
        self.demoted = Way.IN_FULL if children_too else self.demoted or Way.BY_CHILDREN

    def is_stateful(self, module: Module) -> bool:
        return id(module) in self.stateful

    def keep_buffers(self, modules: list[Module], policy: Policy) -> Buffers:
        """Those that calls are known to write to, and in training all small ones."""
        written, is_trained = self.written, self.has_parameters and torch.is_grad_enabled()

        def wanted(module: Module, tensor: Tensor) -> bool:
            return (module.training and tensor.numel() <= SMALL_STATE) or (
                bool(written) and storage_of(tensor) in written
            )

        buffers = Buffers(modules, wanted, attributes=is_trained and policy.skip)
        if written:
            others = (
                t
                for link in list(written.values())
                if (t := link()) is not None and id(t) not in buffers.homes
            )
            buffers.saved.add(each for each in others if each.numel() <= SMALL_STATE)
        return buffers


class Trial:
    """Make one before the call and ask for its `verdict` after it, both under `unobserved`."""

    def __init__(
        self, model: Module, args: Args, kwargs: Kwargs, habits: Habits, buffers: Buffers | None
    ) -> None:
        self.model, self.habits, self.buffers = model, habits, buffers
        self.inputs = Copy((args, kwargs))
        in_objects = set(map(id, self.inputs.in_objects))
        self.arguments = [(t, version(t)) for t in self.inputs.tensors if id(t) not in in_objects]
        modules = modules_under(model)
        self.deep = {id(module): Deep(module) for module in modules}
        #: By storage: the tensors that the model keeps.
        self.kept = {storage_of(t): t for t in (*state_of(model, (), {}), *model.parameters())}
        self.streams = Streams(())
        self.watch, self.written = Watch(self._before_write), set[int]()

    def _before_write(self, tensor: Tensor, region: object) -> None:
        key = storage_of(tensor)
        self.written.add(key)
        if (kept := self.kept.get(key)) is not None and key not in self.habits.written:
            self.habits.written[key] = ref(kept, partial(self.habits.written.pop, key))
            if self.buffers and id(kept) in self.buffers.homes:
                self.buffers.saved.add([kept])

    def verdict(self, returned: object) -> Way | None:
        """`None` if a fault has spoiled the call, so that the next is a trial too."""
        habits, watch = self.habits, self.watch
        habits.stateful.update(key for key, deep in self.deep.items() if deep.has_changed())
        habits.only_torch_draws &= self.streams.only_torch_has_drawn()
        habits.generators = list(watch.generators)
        habits.allowance = (
            sum(each.nbytes for each in self.kept.values() if is_ordinary(each)) // 50
        )
        if watch.calls < _FEW_CALLS and not watch.is_unfit:
            return Way.IN_FULL
        outputs = [t for t in tensors_inside(returned, self.inputs.copies) if is_inexact(t.dtype)]
        if bad := non_finite(outputs):
            is_meant = not any(origin.is_reported for origin in marks.origins_on(bad))
            return Way.BY_CHILDREN if is_meant else None
        overwrites = any(
            version(t) != old or storage_of(t) in self.written for t, old in self.arguments
        )
        # What it keeps with a history, such as an auxiliary loss, leads backward past its outputs.
        stashes = any(
            t.grad_fn and self.kept.get(storage_of(t)) is not t
            for t in state_of(self.model, (), {})
        )
        stashes = stashes or any(map(has_tensor_hooks, outputs))  # which a replay would run twice
        is_unwieldy = self.inputs.has_iterator or len(self.inputs.copies) > 8 * watch.calls
        unfit = watch.is_unfit or overwrites or stashes or is_unwieldy or not outputs
        return Way.BY_CHILDREN if unfit else Way.AS_A_UNIT
