"""A fault on its way to being reported, its origin, and the rule for when a NaN is news."""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import Tensor

from .._event import Event
from .._policy.settings import Policy
from .._tasks import running_task

#: How strictly a value was dealt with. A NaN made from an infinity is news only if `invalid`
#: ranks above what the infinity got.
IGNORED, NOTED, RAISED, ALLOWED = range(4)

serials = itertools.count()


def strictness(action: str) -> int:
    return {"ignore": IGNORED, "raise": RAISED}.get(action, NOTED)


def running_code() -> tuple[int, int]:
    return threading.get_ident(), id(running_task())


@dataclass(frozen=True)
class Reproduction:
    """A call that shows the fault again. With `gradients`, its backward does."""

    function: str
    args: Any
    kwargs: dict[str, Any]
    autocast: dict[str, Any] = field(default_factory=dict)
    gradients: list[Tensor | None] | None = None


@dataclass(eq=False)
class Fault:
    event: Event
    policy: Policy
    reproduction: Reproduction | None = None
    reported: bool = False
    #: Selection has discarded it once, so being alive at the end of the scope is not enough.
    forgiven: bool = False
    #: A `guard` has yet to decide on it, and must be able to tell its values from others.
    undecided: bool = False
    #: A `guard` has closed its case. As after a raise, its values are news if they are met again.
    closed: bool = False
    #: For the action `debug`: the call's tensors, by name.
    operands: dict[str, Tensor] = field(default_factory=dict)
    serial: int = field(default_factory=serials.__next__)
    task: tuple[int, int] = field(default_factory=running_code)

    @property
    def action(self) -> str:
        return self.policy.action(self.event.category)


class Until(Enum):
    """What a held fault waits for."""

    USE = auto()
    #: A log(0) in a library: it must first make a NaN, a +inf or an infinite loss.
    HARM = auto()
    #: Born in backward: it must reach a gradient that is delivered.
    DELIVERY = auto()


@dataclass(eq=False)
class Origin:
    """What a mark says of an element."""

    level: int
    fault: Fault | None = None
    until: Until | None = None
    #: For one that waits for harm: the same fault once it has done some.
    harmed: Origin | None = None

    @property
    def held(self) -> bool:
        return self.fault is not None and not self.fault.reported

    @property
    def is_reported(self) -> bool:
        """Whether the fault has been or will be acted on: it was neither ignored nor allowed."""
        return NOTED <= self.level <= RAISED

    def now(self) -> Origin | None:
        """What a mark with this origin means by now. After a raise, it means nothing."""
        if self.fault is None or self.held or self.fault.undecided:
            return self
        return None if self.level == RAISED or self.fault.closed else KNOWN[self.level]

    def explains_nan(self, policy: Policy, *, is_nan: bool = False) -> bool:
        """Whether a NaN that is made from a value of this origin is old news.

        A NaN always explains a NaN. An infinity does if it was itself dealt with at least as
        strictly as the policy would deal with `invalid`. A mask or unreported data never does.
        """
        dealt_with = self is not SENTINEL and self is not UNREPORTED
        return is_nan or (dealt_with and self.level >= strictness(policy.action("invalid")))


#: Faults that have been reported, ignored or allowed, of which only the strictness matters now.
KNOWN = [Origin(level) for level in range(4)]
#: An infinity that is meant: any -inf, and a +inf that a fill wrote.
SENTINEL = Origin(IGNORED)
#: Unreported, and written by a collective.
RECEIVED = Origin(IGNORED)
#: A bad gradient out of a unit, which a replay will explain when backward has ended.
FROM_UNIT = Origin(ALLOWED)
#: Never in a mark: it is what the lack of one means.
UNREPORTED = Origin(IGNORED)


def harmful(origin: Origin) -> Origin:
    """What a log(0) becomes once it has made a NaN, a +inf or an infinite loss."""
    if origin.until is not Until.HARM:
        return origin
    origin.harmed = origin.harmed or Origin(origin.level, origin.fault, Until.USE)
    return origin.harmed
