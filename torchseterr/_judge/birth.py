"""Decides what becomes of a new fault under a policy, and writes its event."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._event import Event, Phase
from .._policy.settings import Policy
from .._site.owners import Owner
from .._site.site import Site
from .fault import ALLOWED, IGNORED, KNOWN, Fault, Origin, Until, strictness
from .holds import HELD
from .masks import first_index
from .value import Value, symptom

_CAN_DISTRIBUTE = torch.distributed.is_available()
_STEP_WRAPPER = os.path.join("torch", "optim", "optimizer.py")


def originate(
    category: str,
    key: str,
    site: Site,
    policy: Policy,
    until: Until,
    details: Callable[[], dict[str, Any]],
) -> Origin:
    """The origin for a fault's values. `details` gives the event's fields, if one is needed."""
    if policy.allow and policy.allows(category, key, site):
        return KNOWN[ALLOWED]
    if policy.actions[category] == "ignore":
        return KNOWN[IGNORED]
    fields = details()
    reproduction = fields.pop("reproduction", None)
    path, type_name = site.module or (None, None)
    line, users = site.line, site.users_line
    event = Event(
        category=category,
        filename=line.filename,
        lineno=line.lineno,
        module=path,
        module_type=type_name,
        caller=(users.filename, users.lineno) if users and users != line else None,
        rank=own_rank(),
        **fields,
    )
    origin = Origin(strictness(policy.actions[category]), Fault(event, policy, reproduction), until)
    HELD.add(origin)
    return origin


def located(result: Value, mask: Tensor) -> dict[str, Any]:
    """The fields of an event that say which elements of the result are at fault."""
    return {
        "result": result.summary(),
        "count": None if result.stand_in else int(mask.count_nonzero()),
        "index": None if result.stand_in else first_index(mask),
        "symptom": symptom(result.data[mask]),
    }


def is_distributed() -> bool:
    return _CAN_DISTRIBUTE and torch.distributed.is_initialized()


def own_rank() -> int | None:
    return torch.distributed.get_rank() if is_distributed() else None


def phase_at(site: Site) -> Phase:
    """`optimizer` inside a `step`, unless that is running its closure."""
    for depth, frame in enumerate(site.frames):
        if frame.function == "wrapper" and frame.filename.endswith(_STEP_WRAPPER):
            inside = site.frames[:depth]
            steps = [f for f in inside if f.function == "step"]
            is_torchs = bool(steps) and steps[-1].owner in (Owner.PLUMBING, Owner.TORCH_LIBRARY)
            in_closure = any(
                "closure" in f.function
                or f.function == "_call_impl"
                or (is_torchs and f.owner in (Owner.USER, Owner.LIBRARY))
                for f in inside
            )
            return "forward" if in_closure else "optimizer"
    return "forward"
