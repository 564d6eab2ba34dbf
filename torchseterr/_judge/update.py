"""Verdicts on an optimizer's update. It ran unwatched, so a step on a copy finds the category."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._policy.settings import Policy
from .._site.modules import owner_of_parameter
from .._site.site import Site
from . import holds
from .birth import located, originate
from .call import traceless
from .fault import SENTINEL, UNREPORTED, Fault, Origin, Reproduction, Until, strictness
from .masks import some
from .microscope import Microscope
from .sources import classify
from .value import Value
from .why.sources import explain_bad_operand
from .why.updates import explain_update


@dataclass
class Update:
    """One call of an optimizer's functional form, such as `torch.optim.adam.adam`."""

    function: Callable[..., Any]
    name: str
    arguments: dict[str, Any]
    #: The arguments that hold a tensor for each parameter, apart from `grads`.
    lists: list[str]
    grads: str
    #: What was marked in them before the call, by the tensor's id.
    marked: dict[int, list[Origin]]


def judge_update(update: Update, policy: Policy, site: Site) -> list[Fault]:
    born: dict[str, Origin] = {}  # one event for each category, however many parameters it hit
    pending: list[tuple[Value, list[Origin]]] = []
    for index in range(len(update.arguments["params"])):
        tensors = {name: update.arguments[name][index] for name in update.lists}
        values = [Value.of(tensor, _singular(name)) for name, tensor in tensors.items()]
        if spoiled := [value for value in values if value and not value.finite]:
            old = [o for tensor in tensors.values() for o in update.marked.get(id(tensor), ())]
            origins = _origins(update, index, spoiled, old, born, policy, site)
            pending += [(value, origins) for value in spoiled]
    due = holds.release(origin for _, origins in pending for origin in origins)
    for value, origins in pending:
        value.mark_bad(origins)
    return due


def _origins(
    update: Update,
    index: int,
    spoiled: list[Value],
    old: list[Origin],
    born: dict[str, Origin],
    policy: Policy,
    site: Site,
) -> list[Origin]:
    parameter = update.arguments["params"][index]
    grad = Value.of(update.arguments[update.grads][index], "grad")

    def new(category: str, explain: Callable[[], dict[str, Any]], repeats: bool = True) -> Origin:
        if category not in born or not born[category].held:
            chain, name = owner_of_parameter(parameter) or (site.chain, None)
            # An infinite second moment only freezes its parameter, so it is the one to show.
            result = next((value for value in spoiled if some(value.inf)), spoiled[0])

            def details() -> dict[str, Any]:
                shown = (Value.of(parameter, "param") if result.name != "param" else None, grad)
                return {
                    "op": update.name,
                    "phase": "optimizer",
                    "operands": tuple(value.summary() for value in shown if value),
                    "note": name and f"the parameter is {name}",
                    "reproduction": _reproduction(update, index, repeats)
                    if policy.keep_calls
                    else None,
                    **located(result, result.bad),
                    **explain(),
                }

            where = Site(site.frames, chain)
            born[category] = originate(category, "step", where, policy, Until.USE, details)
        return born[category]

    origins = [origin for origin in old if origin is not SENTINEL]
    made_nan = any(some(value.nan) for value in spoiled)
    for origin, is_nan, _ in classify(grad) if grad else ():
        if origin is UNREPORTED or origin is SENTINEL:
            assert grad
            origin = new("nan" if is_nan else "inf", lambda: explain_bad_operand(grad), False)
        origins.append(origin)
        if made_nan and not is_nan and origin.level < strictness(policy.actions["invalid"]):
            origins.append(new("invalid", lambda: {"why": "the gradient is infinite"}, False))
    if origins:
        return origins

    copy = _sound_copy(update, index)
    microscope = Microscope(masks=False)
    with traceless(parameter.device), microscope:
        update.function(**copy)
    if inner := microscope.birth():
        category = "over" if inner.overflowed else inner.category
        origins = [new(category, lambda: explain_update(inner, update.arguments))]
        if (
            made_nan
            and category != "invalid"
            and origins[0].level < strictness(policy.actions["invalid"])
        ):
            origins.append(new("invalid", lambda: explain_update(inner, update.arguments)))
        return origins
    if SENTINEL in old or not any(some(value.bad & ~value.neginf) for value in spoiled):
        return [SENTINEL]
    return [new("nan" if made_nan else "inf", lambda: explain_bad_operand(spoiled[0]), False)]


def _sound_copy(update: Update, index: int, *, clean: bool = True) -> dict[str, Any]:
    """The arguments for one parameter, with the worst finite values in place of bad ones.

    An overflow grows with its operands, so one that happened also happens from the largest value.
    """

    def copy(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or (value := Value.of(tensor, name)) is None:
            return None
        if tensor.is_sparse:
            return tensor.detach().clone()
        if value.finite or not clean:
            return value.raw.clone()
        return value.raw.nan_to_num(nan=1.0 if name == "params" else 0.0)

    arguments = dict(update.arguments)
    for name in (*update.lists, update.grads):
        arguments[name] = [copy(name, arguments[name][index])]
    plain = {"foreach": False, "fused": False, "capturable": False, "differentiable": False}
    plain_scale: dict[str, Any] = {"grad_scale": None, "found_inf": None}
    return arguments | {k: v for k, v in (plain | plain_scale).items() if k in arguments}


def _reproduction(update: Update, index: int, clean: bool) -> Reproduction:
    function = f"{update.function.__module__}.{update.function.__name__}"
    return Reproduction(function, [], _sound_copy(update, index, clean=clean))


def _singular(name: str) -> str:
    return name.removesuffix("_list") if name.endswith("_list") else name.removesuffix("s")
