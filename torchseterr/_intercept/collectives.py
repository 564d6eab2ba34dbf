"""Collectives: a bad value that one writes was born on another rank. No check adds one."""

from typing import Any

import torch
from torch import Tensor

from .._actions import report
from .._judge import holds, marks
from .._judge.birth import located, originate
from .._judge.fault import RECEIVED, SENTINEL, Fault, Origin, Until
from .._judge.value import Value
from .._judge.why.sources import IN_FLIGHT, explain_received
from .._ops.arguments import Args, Kwargs, operands_of, places, tensors_in
from .._ops.names import namespace, raw_name
from .._ops.table import Op
from .._policy.settings import Policy
from .._screen.contents import contents
from .._screen.immediate import is_finite
from .._site.site import here
from .._torch_private import no_torch_function, unobserved
from .passes import Pass


def call(op: Op, args: Args, kwargs: Kwargs, policy: Policy, backward: Pass | None) -> Any:
    if not policy.checking or op.key.startswith("wrap_tensor"):
        return op.func(*args, **kwargs)
    deliver = backward.flow.deliver if backward else holds.release
    waits = op.key == "wait_tensor"
    with unobserved():
        given = [] if waits else operands_of(args, kwargs)
        origins = [
            o for each in map(contents, given) if each is not None for o in marks.origins_in(each)
        ]
        due = deliver([origin for origin in origins if origin.until is not Until.HARM])
        sent = given if len(given) == 1 else given[-1:]
        sound = (
            policy.deferred or op.key in ("recv", "irecv", "broadcast") or all(map(is_finite, sent))
        )
    report(due)
    returned = op.func(*args, **kwargs)

    with no_torch_function():
        outputs = _outputs(op, args, kwargs, returned)
    arrived = waits or not (namespace(op.func) or kwargs.get("async_op") or op.key == "irecv")
    known = [now for origin in origins if (now := origin.now()) and not now.held]
    known = [origin for origin in known if origin is not RECEIVED and origin is not SENTINEL]
    with unobserved():
        due = []
        for value in filter(None, (Value.of(tensor, "result") for tensor in outputs)):
            if known:  # this rank has sent a bad value, and has already said so
                marks.write(value.home, dict.fromkeys(known, ~value.nowhere))
            elif sound and (policy.deferred or not arrived):
                IN_FLIGHT.add(value.home.untyped_storage())
            elif sound and not value.finite and not (waits and value.marks):
                origin = _received(op, kwargs, value, policy, backward is not None)
                due += deliver([origin])
                if now := origin.now():
                    value.mark({now: value.bad & ~value.neginf if now is RECEIVED else value.bad})
    report(_first_of_each(due))
    return returned


def _outputs(op: Op, args: Args, kwargs: Kwargs, returned: Any) -> list[Tensor]:
    if op.key in ("send", "isend"):
        return []
    if namespace(op.func) and not raw_name(op.func).endswith("_"):
        return tensors_in(returned)
    if op.key == "gather":
        return tensors_in(kwargs.get("gather_list"))
    return tensors_in(next(places(args, kwargs))[1])


def _received(op: Op, kwargs: Kwargs, value: Value, policy: Policy, in_backward: bool) -> Origin:
    """A sum is arithmetic, and is reported. All else moves data, which is only marked."""
    reduction = torch.distributed.ReduceOp
    adds = "reduce" in op.key and kwargs.get("op") not in (reduction.MIN, reduction.MAX)
    if not adds or not (in_backward or (value.bad & ~value.neginf).any()):
        return RECEIVED
    fields = {"op": op.name, "phase": "backward" if in_backward else "forward"}
    fields |= located(value, value.bad) | explain_received()
    category = "nan" if value.nan.any() else "inf"
    return originate(category, op.key, here(), policy, Until.USE, fields.copy)


def _first_of_each(faults: list[Fault]) -> list[Fault]:
    return list({fault.event.category: fault for fault in reversed(faults)}.values())
