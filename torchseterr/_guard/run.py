"""One run of a guarded step, which is stopped before a fault can do lasting harm."""

import itertools
import math
from collections.abc import Callable, Container

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from .._actions import report
from .._core import holds, marks, steps
from .._core.origins import KNOWN, NOTED, Fault, Origin
from .._core.screens import extremes
from .._core.steps import is_distributed, on_any_rank, ranks_that_train
from .._core.value import Value, classify
from .._replay.model_call import release_returned
from .._replay.structures import tensors_inside
from .._torch_private import keep_from_dynamo, tree_leaves, unobserved
from .state import Snapshot


class Stop(BaseException):
    """Not an `Exception`, so that the step's own handlers let it through."""


class Run:
    def __init__(self, snapshot: Snapshot, acts_on_any: Container[str]) -> None:
        """Any fault of a category in `acts_on_any` stops the step, whatever it has reached."""
        self.snapshot, self.acts_on_any = snapshot, acts_on_any
        #: Every fault of the step, and the origins of the bad values that have done harm.
        self.faults: list[Fault] = []
        self.harm: list[Origin] = []
        self.written: set[int] = set()
        self.updates = 0
        self.ranks = (
            ranks_that_train(snapshot.modules, [p for p, _, _ in snapshot.parameters])
            if is_distributed()
            else []
        )
        #: The optimizers whose closures have been evaluated in the update that is running.
        self._deciding: set[int] = set()
        self._updated: set[int] = set()

    def begin(self) -> None:
        for optimizer, _, _ in itertools.islice(self.snapshot.optimizers.values(), 1):
            steps.count_of(optimizer)

    def count_as_skipped(self) -> None:
        """The updates that the step has not come to."""
        for key, (optimizer, _, _) in self.snapshot.optimizers.items():
            if key not in self._updated:
                steps.end_update(steps.begin_update(optimizer))

    def include(self, scaler: GradScaler) -> None:
        with unobserved():
            self.snapshot.include(scaler)

    def before_loss_or_sampler(self, operands: list[Tensor]) -> None:
        """On a device, a NaN there would trip an assertion, which ends the process's context."""
        with unobserved():
            self.harm += _origins_of_bad(
                [each for each in operands if not extremes(each)[1] < math.inf]
            )
        if not self.ranks:  # which must all stop at the same point
            self._decide()

    def before_update(
        self, optimizer: Optimizer, gradients: Callable[[], list[Origin]] | None
    ) -> None:
        """`gradients` gives the origins of their bad values. It is `None` if a scaler decides."""
        with unobserved():
            if not self.snapshot.adopt(optimizer):
                return
        self.updates += id(optimizer) in self._deciding  # the parameters have moved since then
        self.harm += gradients() if gradients else []
        self._decide()
        if gradients:
            self._deciding.add(id(optimizer))

    def after_update(self, optimizer: Optimizer) -> None:
        self._deciding.discard(id(optimizer))
        self._updated.add(id(optimizer))
        self.updates += id(optimizer) in self.snapshot.optimizers

    def at_end(self, returned: object) -> None:
        if self.faults or holds.HELD or marks.MARKED:
            outputs = tensors_inside(returned)
            release_returned(outputs)
            with unobserved():
                self.harm += _origins_of_bad(outputs)
            numbers = (leaf for leaf in tree_leaves(returned) if isinstance(leaf, float))
            if self.faults and not all(map(math.isfinite, numbers)):  # a number carries no mark
                self.harm.append(KNOWN[NOTED])
        self._decide(at_end=True)

    def _decide(self, *, at_end: bool = False) -> None:
        """With several ranks, all come here at the same points, and stop or go on together."""
        if self.faults or holds.HELD:
            with unobserved():
                parameters = [p for p, _, _ in self.snapshot.parameters] if at_end else []
                self.harm += marks.origins_on(self.snapshot.buffers.spoiled())
                self.harm += [origin for origin in _origins_of_bad(parameters) if origin.fault]
        if self.harm:
            report(holds.release(self.harm))
        stops = self.is_harmed
        if self.ranks:
            (stops,) = on_any_rank(self.ranks, self.snapshot.parameters[0][0].device, stops)
        if stops:
            raise Stop(self)

    @property
    def is_harmed(self) -> bool:
        return any(origin.is_reported for origin in self.harm) or any(
            map(self._counts_at_once, self.faults)
        )

    def _counts_at_once(self, fault: Fault) -> bool:
        event = fault.event
        reached_a_gradient = event.phase == "backward" and event.category in fault.policy.guarded
        return reached_a_gradient or event.category in self.acts_on_any

    def culprit(self) -> Fault | None:
        """The first fault that has done harm, or else the first of all."""
        harmful = {origin.fault for origin in self.harm}
        guilty = [fault for fault in self.faults if fault in harmful or self._counts_at_once(fault)]
        return next(iter(guilty or self.faults), None)


def _origins_of_bad(tensors: list[Tensor]) -> list[Origin]:
    marked = (Value.of(each) for each in tensors if marks.origins_on([each]))
    return [origin for value in marked if value for origin, _, _ in classify(value)]


# Inside a compiled step, Dynamo would take each of these for a function to compile.
keep_from_dynamo(Run.__init__, Run.begin, Run.at_end)
