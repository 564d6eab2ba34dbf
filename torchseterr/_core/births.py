"""Decides what becomes of a new fault under a policy, and writes its event."""

import math
import traceback
from collections.abc import Callable, Iterable
from typing import TypedDict

import torch
from torch import Tensor

from .._event import Event, Phase, Summary
from .._ops import poles
from .._ops.limits import name_of
from .._policy.allowlist import entry_for
from .._policy.settings import Policy
from .._site.modules import path_of_parameter
from .._site.site import Site
from .._torch_private import unobserved
from . import marks, steps
from .contents import contents
from .history import told
from .holds import hold, release
from .origins import (
    ALLOWED,
    IGNORED,
    KNOWN,
    SENTINEL,
    Fault,
    Origin,
    Reproduction,
    Until,
    strictness,
)
from .parts import some
from .screens import extremes
from .steps import own_rank
from .value import Value, symptom


class Details(TypedDict, total=False):
    """The fields of an `Event` that a verdict and its explanation supply."""

    op: str
    phase: Phase
    node: str | None
    result: Summary
    count: int
    index: tuple[int, ...]
    symptom: str
    operands: tuple[Summary, ...]
    paths: tuple[str | None, ...]
    values: str | None
    why: str
    advice: str | None
    note: str | None
    history: str
    entry: str


def originate(
    category: str,
    key: str,
    site: Site,
    policy: Policy,
    until: Until,
    details: Callable[[], Details],
    reproduce: Callable[[], Reproduction | None] | None = None,
    operands: Callable[[], Iterable[Value | None]] = tuple,
) -> Origin:
    """The origin for a new fault's values. The callbacks run only if what they give is needed."""
    if policy.allows(category, key, site):
        return KNOWN[ALLOWED]
    if (action := policy.action(category)) == "ignore":
        return KNOWN[IGNORED]
    fields = details()
    if site.line.lineno:
        fields["entry"] = entry_for(category, key, site)
    fault = Fault(
        event_at(site, category, fields),
        policy,
        reproduce() if reproduce and policy.keeps_calls else None,
    )
    fault.undecided = bool(policy.guarded) and action != "raise"
    if action == "debug":
        for value in filter(None, operands()):
            is_new = value.name not in fault.operands
            fault.operands[value.name if is_new else f"{value.name} {len(fault.operands)}"] = (
                value.numbers
            )
    return hold(Origin(strictness(action), fault, until))


def event_at(site: Site, category: str, details: Details) -> Event:
    path, type_name = site.module or (None, None)
    line, users = site.line, site.users_line
    step, count = steps.current_step(site.modules), steps.progress().upcoming()
    with unobserved():
        rises = count.history.rises(step) if step and count else []
    if rises:
        details = details.copy()
        details["history"], advice = told(rises)
        details["advice"] = advice if category == "over" else details.get("advice")
    return Event(
        category=category,
        filename=line.filename,
        lineno=line.lineno,
        module=path,
        module_type=type_name,
        caller=(users.filename, users.lineno) if users and users != line else None,
        rank=own_rank(),
        step=step,
        **details,
    )


def located(result: Value, mask: Tensor) -> Details:
    """The fields of an event that say which elements of the result are at fault."""
    return {
        "result": result.summary(),
        "count": result.count(mask),
        "index": result.first(mask),
        "symptom": symptom(result.data[mask]),
    }


def described(operands: Iterable[Value | None]) -> Details:
    """The fields of an event that show the first few operands."""
    shown = list(filter(None, operands))[:6]
    return {
        "operands": tuple(each.summary() for each in shown),
        "paths": tuple(path_of_parameter(each.home) for each in shown),
    }


def arrived_as(value: Value) -> str:
    """The category of bad values that were not born where they were found."""
    return "nan" if some(value.nan) else "inf"


def brief_faults(
    error: Exception,
    key: str,
    details: Details,
    results: list[Tensor],
    operands: list[Tensor],
    site: Site,
    policy: Policy,
) -> list[Fault]:
    """What screens alone can tell, after a verdict has run out of memory. Other errors go on."""
    if not (
        isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
    ):
        raise error
    traceback.clear_frames(error.__traceback__)  # which hold what the verdict had allocated
    # A -inf may be a mask, so it takes a NaN or a +inf.
    result = next((each for each in results if not extremes(each)[1] < math.inf), None)
    if result is None or (values := contents(result)) is None:
        return []
    known = marks.origins_on(operands)
    origin = next((each for each in known if each is not SENTINEL), None)
    if origin is None:
        is_nan, arrived = (
            math.isnan(extremes(result)[1]),
            any(not extremes(t)[1] < math.inf for t in operands),
        )
        if arrived and not known:
            category = "nan" if is_nan else "inf"
        else:
            category = "invalid" if is_nan else infinity_category(poles.has_poles(key))
        details["result"] = Summary(
            "result", name_of(values.dtype), tuple(values.shape), str(values.device)
        )
        details["symptom"] = "NaN" if is_nan else "infinite"
        details["note"] = "there was not enough memory to examine this further"
        origin = originate(category, key, site, policy, Until.USE, details.copy)
    due = release([origin])
    marks.blanket(results, origin.now())
    return due


def infinity_category(exact: bool) -> str:
    """A new infinity is `divide` if the true result is infinite, and `over` if it is only large."""
    return "divide" if exact else "over"
