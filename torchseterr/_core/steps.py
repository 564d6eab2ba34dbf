"""The training step in progress: its number, its batch, and whether a fault has spoiled it."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._event import Event
from .._policy.scopes import current
from .._torch_private import is_fsdp1, is_joining, unobserved
from .history import History
from .origins import Fault, Origin
from .screens import bounds, non_finite
from .spans import Span
from .streams import Streams


class Batch(NamedTuple):
    """The arguments of a model's call, and the random streams at its start."""

    args: tuple[object, ...]
    kwargs: dict[str, Any]
    streams: Streams


class Guard(Protocol):
    """A guarded step, which is told what happens inside it."""

    faults: list[Fault]
    harm: list[Origin]
    #: The storages that calls have written to.
    written: set[int]

    def include(self, scaler: GradScaler) -> None: ...
    def before_loss_or_sampler(self, operands: list[Tensor]) -> None: ...
    def before_update(
        self, optimizer: Optimizer, gradients: Callable[[], list[Origin]] | None
    ) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...


class Count:
    """One optimizer's updates."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.history = ref(optimizer), History()
        self.updates = self.skipped_in_a_row = 0
        #: The last update that was withheld, and the last for which a bundle was written.
        self.last_skipped = self.last_bundled = 0
        #: While an update is withheld: the parameters, and the gradients that it must not find.
        self.hidden: list[tuple[Tensor, Tensor]] = []
        self.is_withheld = False
        #: An update has begun, and has not been counted.
        self.open = False
        #: Under `deferred`: the update in hand, or the one after a fault, is checked in full.
        self.in_full = self.is_suspect = False
        #: Its updates are worth sparing a screen.
        self.is_large = False
        #: A fingerprint of the optimizer's state as the last update left it.
        self.state: object = None
        #: With several optimizers: the one that stepped after this one last time.
        self.follower: Callable[[], Count | None] = _nobody


def _nobody() -> None:
    return None


class Progress:
    """What one thread's training loop is doing."""

    def __init__(self) -> None:
        #: The optimizer that stepped last, and the one that the work in hand leads to.
        self.last: Callable[[], Count | None] = _nobody
        self.upcoming: Callable[[], Count | None] = _nobody
        #: How many updates have begun, those of all optimizers together.
        self.begun = 0
        self.batch: Batch | None = None
        #: Backward has run for that batch, so a forward fault belongs to another one.
        self.batch_is_done = False
        #: An optimizer has been seen since this thread's checking began.
        self.has_seen_one = False
        #: The origins of the bad values that have reached a loss, a gradient or a buffer.
        self.harm: list[Origin] = []
        #: An optimizer has come to an update since the last backward pass or model call.
        self.updated = False
        #: Puts back the buffers that a checkpoint's recomputation will spoil a second time.
        self.after_backward: deque[Callable[[], None]] = deque(maxlen=_MAX_HARM)
        self.last_event: Event | None = None
        #: The DDP and FSDP wrappers that have been called.
        self.wrappers: WeakSet[Module] = WeakSet()
        #: The moment when gradients were last screened, and by id those gradients and their sizes.
        self._screened: tuple[int, dict[int, tuple[ref[Tensor], float]]] = -1, {}
        #: The calls of units that a backward pass may yet come to.
        self.spans: list[Span] = []
        #: A `GradScaler` has scaled a loss, so a backward pass may be a scaled one.
        self.scaled = False
        #: Innermost first.
        self.guards: list[Guard] = []

    def resume(self) -> None:
        """Work after an update belongs to the next step, which starts unharmed."""
        if self.updated:
            self.harm, self.updated = [], False
            self.after_backward.clear()

    def end(self) -> None:
        """This thread's checking has ended, and what it checks next may be another program."""
        self.harm, self.has_seen_one = [], False
        self.after_backward.clear()
        self.batch = self.last_event = None

    def add_harm(self, origins: Sequence[Origin]) -> None:
        self.resume()
        self.harm = list(dict.fromkeys([*self.harm, *origins]))[-_MAX_HARM:]
        for guard in self.guards[:1]:
            guard.harm += origins

    def sizes_of(self, gradients: Sequence[Tensor]) -> list[float]:
        """A bound on each one's magnitudes. None is read again until a torch call has been made."""
        moment, known = self._screened
        known = known if next(MOMENTS) == moment + 1 else {}
        new = [
            each for each in gradients if id(each) not in known or known[id(each)][0]() is not each
        ]
        known.update(
            (id(each), (ref(each), size)) for each, size in zip(new, bounds(new), strict=True)
        )
        self._screened = next(MOMENTS), known
        return [known[id(each)][1] for each in gradients]

    def bad_among(self, gradients: Sequence[Tensor]) -> set[int]:
        """The ids of those that are not finite."""
        sizes = self.sizes_of(gradients)
        return set(
            map(
                id,
                non_finite(
                    [g for g, size in zip(gradients, sizes, strict=True) if not size < math.inf]
                ),
            )
        )

    def for_replay(self) -> "Progress":
        """One that a replay may change, at the same step."""
        scratch = Progress()
        scratch.upcoming, scratch.has_seen_one = self.upcoming, self.has_seen_one
        return scratch


class _Thread(threading.local):
    def __init__(self) -> None:
        self.progress = Progress()


class Withholding:
    """Whether `skip` or a guard is on in any thread. Dynamo can trace this, but not a policy."""

    anywhere = False


#: Numbers the moments between torch calls: two in a row mean that no call came between them.
MOMENTS = itertools.count()
_CAN_DISTRIBUTE = torch.distributed.is_available()
_MAX_HARM = 16  # a loop with no optimizer never comes to an update
_thread = _Thread()
_counts: WeakKeyDictionary[Optimizer, Count] = WeakKeyDictionary()
#: On a thread that works for another one, as autograd's do: the progress of that one.
LENT: ContextVar[Progress | None] = ContextVar("torchseterr progress", default=None)


def progress() -> Progress:
    return LENT.get() or _thread.progress


def current_step(modules: Sequence[Module]) -> int | None:
    """The update that the running code, in these modules, leads to or is, from 1."""
    now = progress()
    count = now.upcoming()
    if count is None or (optimizer := count.optimizer()) is None:
        return None
    if not now.has_seen_one:  # it is from before the scope, and may have nothing to do with it
        trained = set(map(id, trained_by(optimizer)))
        if not any(id(each) in trained for root in modules[-1:] for each in root.parameters()):
            return None
    return count.updates + 1


def count_of(optimizer: Optimizer) -> Count:
    """An optimizer that is seen for the first time is taken to be the next to step."""
    count, now = _counts.get(optimizer), progress()
    if count is None or not now.has_seen_one or now.upcoming() is None:
        count = _counts[optimizer] = count or Count(optimizer)
        now.upcoming, now.has_seen_one = ref(count), current().checking
    return count


def begin_update(optimizer: Optimizer) -> Count:
    count, now = count_of(optimizer), progress()
    count.open, now.upcoming, now.begun = True, ref(count), now.begun + 1
    if last := now.last():
        last.follower = now.upcoming
    return count


def end_update(count: Count) -> None:
    now = progress()
    if count.open:  # a subclass's `step` ends the same update again
        count.open, count.updates = False, count.updates + 1
        now.updated = True
        now.last, now.upcoming, now.batch = ref(count), ref(count.follower() or count), None


def on_any_rank(groups: list[object], device: torch.device, *flags: bool) -> list[bool]:
    """Each flag, true if it is true on any rank. Every rank must come here at the same point."""
    with unobserved():
        votes = torch.tensor(flags, dtype=torch.int32, device=device)
        for group in groups:
            torch.distributed.all_reduce(votes, group=group)
        return [bool(vote) for vote in votes.tolist()]


def ranks_that_train(modules: Iterable[Module], parameters: Sequence[Tensor]) -> list[object]:
    """The process groups across which the parameters are replicated or sharded."""
    if not is_distributed():
        return []
    wanted = set(map(id, parameters))
    for module in filter(is_wrapper_of_ranks, modules):
        if not wanted.isdisjoint(map(id, module.parameters())):
            # With uneven inputs, a rank that has run out comes to no more updates.
            return [] if is_joining(module) else [module.process_group]
    meshes = (getattr(parameter, "device_mesh", None) for parameter in parameters)
    mesh = next((each for each in meshes if each is not None), None)
    return [] if mesh is None else list(mesh.get_all_groups())


def is_wrapper_of_ranks(module: Module) -> bool:
    return isinstance(module, DistributedDataParallel) or is_fsdp1(module)


def is_distributed() -> bool:
    return _CAN_DISTRIBUTE and torch.distributed.is_initialized()


def own_rank() -> int | None:
    return torch.distributed.get_rank() if is_distributed() else None


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
