"""The decision before an update: whether `skip` withholds it, or a guard stops the step."""

import logging
from functools import cache, partial

from torch import Tensor
from torch.optim import Optimizer

from .._actions import act, contained, report
from .._core import holds, marks, steps
from .._core.births import Details, arrived_as, event_at, located, originate
from .._core.origins import RECEIVED, SENTINEL, Origin, Until
from .._core.steps import Progress, on_any_rank, ranks_that_train, trained_by
from .._core.value import Value
from .._explain.arrivals import explain_bad_operand, explain_received
from .._policy.settings import Policy
from .._site.modules import owner_of_parameter
from .._site.site import Site, here
from .._torch_private import no_torch_function, unobserved
from .verdict import name_of_step

MAX_SKIPS_IN_A_ROW = 10


def decide(optimizer: Optimizer, policy: Policy, *, scaler_skips: bool = False) -> None:
    if not (policy.skip or policy.guarded):
        return
    now = steps.progress()
    # A fused optimizer is lent the scaler's verdict, and skips a routine overflow by itself.
    scaler_decides = scaler_skips or getattr(optimizer, "found_inf", None) is not None
    gradients = list if scaler_decides else cache(partial(_origins_in_gradients, optimizer, policy))
    for guard in now.guards[:]:
        guard.before_update(optimizer, gradients)
    if policy.skip and not now.guards:
        _skip_if_spoiled(optimizer, now, gradients(), routine=scaler_decides)


def _skip_if_spoiled(
    optimizer: Optimizer, now: Progress, in_gradients: list[Origin], *, routine: bool
) -> None:
    parameters, count = trained_by(optimizer), steps.count_of(optimizer)
    spoiled = is_here = bool(in_gradients) or any(origin.is_reported for origin in now.harm)
    if groups := ranks_that_train(now.wrappers, parameters):
        (spoiled,) = on_any_rank(groups, parameters[0].device, spoiled)
    if not spoiled:
        count.skipped_in_a_row *= routine
        return
    with no_torch_function():
        for parameter in parameters:  # an optimizer passes over a parameter that has no gradient
            parameter.grad = None
    if count.last_skipped == (step := count.updates + 1):  # a closure is evaluated again
        return
    count.last_skipped, count.skipped_in_a_row = step, count.skipped_in_a_row + 1
    if count.skipped_in_a_row > MAX_SKIPS_IN_A_ROW:
        details: Details = {"op": name_of_step(optimizer), "phase": "optimizer"}
        event = (is_here and now.last_event) or event_at(
            here(), "nan", details | ({} if is_here else explain_received())
        )
        act(
            "raise",
            event.with_notes(f"the {MAX_SKIPS_IN_A_ROW} updates before this one were all skipped"),
        )
    logging.getLogger("torchseterr").warning("torchseterr: update %s is skipped", f"{step:,}")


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
