"""Faults born in a library wait until something uses them, or until nothing can."""

import gc
from collections.abc import Iterable
from functools import partial
from weakref import ref

from torch import Tensor

from . import marks
from .contents import contents
from .origins import Fault, Origin, Until, running_code

#: By id. Marks keep these alive, so a fault whose tensors have all died drops out.
HELD: dict[int, "ref[Origin]"] = {}


#: What distributions, samplers, losses and solvers raise when they are given a NaN.
VALUE_CHECKS = (RuntimeError, ValueError, ArithmeticError, AssertionError)


def hold(origin: Origin) -> Origin:
    if id(origin) not in HELD:
        HELD[id(origin)] = ref(origin, partial(HELD.pop, id(origin)))
    return origin


def awaiting_use(tensors: Iterable[Tensor]) -> list[Origin]:
    found = (
        o for values in map(contents, tensors) if values is not None for o in marks.held_on(values)
    )
    return [origin for origin in dict.fromkeys(found) if origin.until is Until.USE]


def release(origins: Iterable[Origin]) -> list[Fault]:
    """The faults to report now, oldest first. Each fault is released once."""
    faults = {origin.fault for origin in origins if origin.fault and origin.held}
    for fault in faults:
        fault.reported = True
    return sorted(faults, key=lambda fault: fault.serial)


def left_over(since: int) -> list[Fault]:
    """At the end of a scope: its faults that are still in a live tensor."""

    def candidates() -> list[Origin]:
        return [
            origin
            for origin in filter(None, [link() for link in list(HELD.values())])
            if (fault := origin.fault) and origin.held and origin.until is Until.USE
            if not fault.forgiven and fault.serial > since and fault.task == running_code()
            if marks.is_in_use(origin)
        ]

    if not candidates():
        return []
    gc.collect()  # a tensor that only a cycle keeps has died unused
    return release(candidates())
