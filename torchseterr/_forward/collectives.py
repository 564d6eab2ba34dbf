"""Collectives: a bad value that one writes was born on another rank. No check adds one."""

from typing import Any

import torch
from torch import Tensor

from .._actions import COLLECTED, contained, report
from .._core import holds, marks, unwritten
from .._core.births import Details, arrived_as, located, originate
from .._core.call import Backward
from .._core.origins import RECEIVED, SENTINEL, Fault, Origin, Until
from .._core.screens import is_finite
from .._core.value import Value
from .._event import Phase
from .._explain.arrivals import IN_FLIGHT, explain_received
from .._ops import rows
from .._ops.arguments import Args, Kwargs, operands_of, places, tensors_in
from .._ops.names import namespace, raw_name
from .._ops.table import Op
from .._policy.settings import Policy
from .._site.site import here
from .._torch_private import collectives_are_put_off, unobserved


def call_collective(
    op: Op, args: Args, kwargs: Kwargs, policy: Policy, backward: Backward | None
) -> Any:
    if not policy.checking or op.key in rows.WRAPPING:
        return op.func(*args, **kwargs)
    if COLLECTED.get() is not None:  # the other ranks are not replaying, and would never answer
        raise RuntimeError(f"it calls {op.name}")
    deliver = backward.deliver if backward else holds.release
    waits = op.key in rows.WAITING
    origins: list[Origin] = []
    sound = False  # this rank sends nothing bad
    with contained(op.name):
        with unobserved():
            given = [] if waits else operands_of(args, kwargs)
            origins = marks.origins_on(given)
            unwritten.forget(given)
            due = deliver([origin for origin in origins if origin.until is not Until.HARM])
            sound = op.key in rows.RECEIVING or all(map(is_finite, given[-1:]))
        report(due)
    returned = op.func(*args, **kwargs)

    known = [now for origin in origins if (now := origin.now()) and not now.held]
    known = [origin for origin in known if origin is not RECEIVED and origin is not SENTINEL]
    with contained(op.name):
        later = namespace(op.func) or kwargs.get("async_op") or op.key in rows.ASYNCHRONOUS
        arrived = (waits or not later) and not collectives_are_put_off()
        due = []
        with unobserved():
            for value in filter(
                None, (Value.of(t, "result") for t in _outputs(op, args, kwargs, returned))
            ):
                if known:  # this rank has sent a bad value, and has already said so
                    everywhere = value.home.new_ones((), dtype=torch.bool)
                    marks.write(value.home, dict.fromkeys(known, everywhere))
                elif sound and not arrived:
                    IN_FLIGHT.add(value.home.untyped_storage())
                elif sound and not value.finite and not (waits and value.marks):
                    origin = _received(op, kwargs, value, policy, backward is not None)
                    due += deliver([origin])
                    if now := origin.now():
                        value.mark(
                            {now: value.bad & ~value.neginf if now is RECEIVED else value.bad}
                        )
        report(_first_of_each(due))
    return returned


def _outputs(op: Op, args: Args, kwargs: Kwargs, returned: object) -> list[Tensor]:
    if op.key in rows.SENDING:
        return []
    if namespace(op.func) and not raw_name(op.func).endswith("_"):
        return tensors_in(returned)
    if name := rows.WRITTEN_BY_COLLECTIVE.get(op.key):
        return tensors_in(kwargs.get(name))
    return tensors_in(next(places(args, kwargs))[1])


def _received(op: Op, kwargs: Kwargs, value: Value, policy: Policy, in_backward: bool) -> Origin:
    """A sum is arithmetic, and is reported. All else moves data, which is only marked."""
    reduction = torch.distributed.ReduceOp
    adds = op.key in rows.REDUCING and kwargs.get("op") not in (reduction.MIN, reduction.MAX)
    if not adds or not (in_backward or (value.bad & ~value.neginf).any()):
        return RECEIVED
    phase: Phase = "backward" if in_backward else "forward"
    fields: Details = {
        "op": op.name,
        "phase": phase,
        **located(value, value.bad),
        **explain_received(),
    }
    return originate(arrived_as(value), op.key, here(), policy, Until.USE, fields.copy)


def _first_of_each(faults: list[Fault]) -> list[Fault]:
    return list({fault.event.category: fault for fault in reversed(faults)}.values())
