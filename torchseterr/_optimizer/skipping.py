"""The decision before an update: whether `skip` withholds it, or a guard stops the step."""

import logging
from functools import cache, partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._actions import act, contained, report
from .._core import holds, marks, steps
from .._core.births import Details, arrived_as, event_at, located, originate
from .._core.contents import contents
from .._core.origins import KNOWN, NOTED, RECEIVED, SENTINEL, Origin, Until
from .._core.steps import Count, on_any_rank, ranks_that_train, trained_by
from .._core.value import Value
from .._event import Event
from .._explain.arrivals import explain_bad_operand
from .._policy.settings import Policy
from .._site.modules import owner_of_parameter
from .._site.site import Site, here
from .._torch_private import no_torch_function, unobserved
from .verdict import name_of_step

MAX_SKIPS_IN_A_ROW = 10


def decide(optimizer: Optimizer, policy: Policy, *, scaler_skips: bool = False) -> bool:
    """Whether the update is withheld."""
    if not (policy.skip or policy.guarded):
        return False
    now = steps.progress()
    # A fused optimizer is lent the scaler's verdict, and skips a routine overflow by itself.
    scaler_decides = scaler_skips or getattr(optimizer, "found_inf", None) is not None
    gradients = None if scaler_decides else cache(partial(_origins_in_gradients, optimizer, policy))
    for guard in now.guards[:]:
        guard.before_update(optimizer, gradients)
    if now.guards or not policy.skip:
        return False
    is_here = bool(gradients and gradients()) or any(origin.is_reported for origin in now.harm)
    spoiled, parameters, count = is_here, trained_by(optimizer), steps.count_of(optimizer)
    if groups := ranks_that_train(now.wrappers, parameters):
        (spoiled,) = on_any_rank(groups, parameters[0].device, is_here)
    if not spoiled:
        count.skipped_in_a_row = count.skipped_in_a_row if scaler_decides else 0
        return False
    now.harm.append(KNOWN[NOTED])  # for the optimizers that this one steps, and those after it
    _clear_gradients(parameters, count, hide=not scaler_skips)
    if count.last_skipped != count.updates + 1:  # or else a closure has been evaluated again
        _announce_skip(optimizer, now.last_event if is_here else None)
    return True


def _clear_gradients(parameters: list[Tensor], count: Count, *, hide: bool) -> None:
    """They become zeros, since the loop may read them. With `hide`, the update finds none."""
    with unobserved(), torch.no_grad():
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                gradient.zero_()
                if (values := contents(gradient)) is not None:
                    marks.write(values, {})
                    marks.blanket([values], None)
                if hide:
                    count.hidden.append((parameter, gradient))
                    parameter.grad = None


def show_gradients(count: Count) -> None:
    with no_torch_function():
        while count.hidden:
            parameter, gradient = count.hidden.pop()
            parameter.grad = gradient


def _announce_skip(optimizer: Optimizer, event: Event | None) -> None:
    count, now = steps.count_of(optimizer), steps.progress()
    count.last_skipped, count.skipped_in_a_row = count.updates + 1, count.skipped_in_a_row + 1
    if count.skipped_in_a_row > MAX_SKIPS_IN_A_ROW:
        event = event or event_at(
            here(), "nan", {"op": name_of_step(optimizer), "phase": "optimizer"}
        )
        notes = (
            f"the {MAX_SKIPS_IN_A_ROW} updates before this one were all skipped",
            "look for a bad value that outlives its step, as in a parameter or a hidden state",
        )
        act("raise", event.with_notes(*notes))
    if not now.updated or (last := now.last()) is None or last.last_skipped != count.last_skipped:
        logging.getLogger("torchseterr").warning(
            "torchseterr: update %s is skipped", f"{count.last_skipped:,}"
        )


def _origins_in_gradients(optimizer: Optimizer, policy: Policy) -> list[Origin]:
    """Those of the bad values that the update would take in. What has none is reported here."""
    origins: list[Origin] = []
    with contained("the gradients of an update"):
        with unobserved():
            pairs = [(p, grad) for p in trained_by(optimizer) if (grad := p.grad) is not None]
            bad = steps.progress().bad_among([grad for _, grad in pairs])
            spoiled = [(parameter, grad) for parameter, grad in pairs if id(grad) in bad]
            origins = [
                o
                for o in marks.origins_on(grad for _, grad in spoiled)
                if o is not SENTINEL and o is not RECEIVED
            ]
            if spoiled and not origins:
                origins = _unreported(optimizer, *spoiled[0], policy)
        report(holds.release(origins))
    return origins


def _unreported(
    optimizer: Optimizer, parameter: Tensor, gradient: Tensor, policy: Policy
) -> list[Origin]:
    if not (value := Value.of(gradient, "grad")):
        return []
    site = here()
    chain, name = owner_of_parameter(parameter) or (site.chain, None)
    details: Details = {
        "op": name_of_step(optimizer),
        "phase": "optimizer",
        "note": name and f"the parameter is {name}",
    }
    details |= located(value, value.bad) | explain_bad_operand(value)
    return [
        originate(
            arrived_as(value), "step", Site(site.frames, chain), policy, Until.USE, details.copy
        )
    ]
