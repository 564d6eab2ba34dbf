"""A fault on its way to being reported, and the origin that its bad values are marked with."""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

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
    gradients: list[Any] | None = None


@dataclass(eq=False)
class Fault:
    event: Event
    policy: Policy
    reproduction: Reproduction | None = None
    reported: bool = False
    #: Selection has discarded it once, so being alive at the end of the scope is not enough.
    forgiven: bool = False
    serial: int = field(default_factory=serials.__next__)
    task: tuple[int, int] = field(default_factory=running_code)

    @property
    def action(self) -> str:
        return self.policy.actions[self.event.category]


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
    #: The same fault once it has done harm.
    sequel: Origin | None = None

    @property
    def held(self) -> bool:
        return self.fault is not None and not self.fault.reported

    def now(self) -> Origin | None:
        """What a mark with this origin means by now. After a raise, it means nothing."""
        if self.fault is None or self.held:
            return self
        return None if self.level == RAISED else KNOWN[self.level]


KNOWN = [Origin(level) for level in range(4)]
SENTINEL = Origin(IGNORED)
#: Unreported, and written by a collective.
RECEIVED = Origin(IGNORED)
#: Never in a mark: it is what the lack of one means.
UNREPORTED = Origin(IGNORED)
