"""Verdicts on an optimizer's update. It ran unwatched, so a step on a copy finds the category."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from .._policy.settings import Policy
from .._site.modules import owner_of_parameter
from .._site.site import Site
from . import holds
from .birth import located, originate
from .call import traceless
from .fault import SENTINEL, UNREPORTED, Fault, Origin, Reproduction, Until, strictness
from .marks import Marks
from .masks import some
from .microscope import Microscope
from .sources import classify
from .value import Value
from .why.sources import explain_bad_operand
from .why.updates import explain_infinity, explain_setting, explain_state, explain_update

_PLAIN_STEP = {"fused": False, "capturable": False, "grad_scale": None, "found_inf": None}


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
    marked: dict[int, Marks]
    policy: Policy
    site: Site
    #: One event for each category, however many parameters it has hit.
    born: dict[str, Origin] = field(default_factory=dict)


def judge_update(update: Update) -> list[Fault]:
    cases = [_Parameter(update, index) for index in range(len(update.arguments["params"]))]
    found = [(case.spoiled, case.origins()) for case in cases if case.spoiled]
    due = holds.release(origin for _, origins in found for origin in origins)
    for spoiled, origins in found:
        for value in spoiled:
            value.mark_bad(origins)
    return due


class _Parameter:
    """One parameter, with its gradient and its state."""

    def __init__(self, update: Update, index: int) -> None:
        self.update, self.policy = update, update.policy
        self.tensors = {n: update.arguments[n][index] for n in (*update.lists, update.grads)}
        state = (Value.of(self.tensors[name], _singular(name)) for name in update.lists)
        self.spoiled = [value for value in state if value and not value.finite]
        self.grad = Value.of(self.tensors[update.grads], "grad")

    def origins(self) -> list[Origin]:
        inherited, explained = self._inherited()
        if not any(some(value.bad & ~explained(value)) for value in self.spoiled):
            return inherited
        return inherited + self._born(explained)

    def _inherited(self) -> tuple[list[Origin], Callable[[Value], Tensor]]:
        """What was known to be bad before the step, and which elements that accounts for."""
        causes: list[tuple[Origin, bool, Tensor]] = []
        for name in self.update.lists:
            old = self.update.marked.get(id(self.tensors[name]), {})
            causes += [(origin, origin is not SENTINEL, mask) for origin, mask in old.items()]
        for origin, is_nan, mask in classify(self.grad) if self.grad else ():
            if origin is UNREPORTED or origin is SENTINEL:
                assert self.grad
                why = partial(explain_bad_operand, self.grad)
                origin = self._new("nan" if is_nan else "inf", why, sound=False)
            causes.append((origin, is_nan, mask))
        origins = [origin for origin, _, _ in causes]
        level = strictness(self.policy.actions["invalid"])
        for origin, covers_nan, mask in causes:
            if not covers_nan and (origin is SENTINEL or origin.level < level):
                if any(some(value.nan & _touched(value, [mask])) for value in self.spoiled):
                    origins.append(self._new("invalid", explain_infinity, sound=False))
        # Muon and Adafactor mix the elements of a parameter.
        mixes = self.update.function.__name__ in ("muon", "adafactor")
        masks = [mask.any() if mixes else mask for _, _, mask in causes]
        return origins, lambda value: _touched(value, masks)

    def _born(self, explained: Callable[[Value], Tensor]) -> list[Origin]:
        made_nan = any(some(value.nan & ~explained(value)) for value in self.spoiled)
        for name, setting in self.update.arguments.items():
            if isinstance(setting, float) and not math.isfinite(setting):
                category = "nan" if math.isnan(setting) else "inf"
                return [self._new(category, partial(explain_setting, name, setting))]
        arguments, microscope = self._copy(explained), Microscope(masks=False)
        with suppress(RuntimeError), traceless(), microscope:  # which leaves no evidence, no more
            self.update.function(**arguments)
        inner = microscope.birth()
        if inner is None:
            if not any(some(value.bad & ~value.neginf) for value in self.spoiled):
                return [SENTINEL]
            why = partial(explain_state, self.spoiled[0])
            return [self._new("nan" if made_nan else "inf", why, sound=False)]
        why = partial(explain_update, inner, self.update.arguments, self.grad)
        origins = [self._new("over" if inner.overflowed else inner.category, why)]
        if made_nan and origins[0].level < strictness(self.policy.actions["invalid"]):
            origins.append(self._new("invalid", why))
        return origins

    def _copy(self, explained: Callable[[Value], Tensor] | None) -> dict[str, Any]:
        """The arguments for this parameter alone; with `explained`, made finite.

        An overflow grows with its operands, so one that happened also happens from the largest
        finite value.
        """

        def copy(name: str, tensor: Tensor | None) -> Tensor | None:
            if tensor is None or (value := Value.of(tensor, name)) is None:
                return None
            if tensor.is_sparse:
                return tensor.detach().clone()
            if value.finite or explained is None:
                return value.raw.clone()
            new = value.raw.masked_fill(value.bad & explained(value), 1)
            return new.nan_to_num(nan=1.0 if name == "params" else 0.0)

        arguments = self.update.arguments | {n: [copy(n, t)] for n, t in self.tensors.items()}
        arguments |= {k: v.item() for k, v in arguments.items() if isinstance(v, Tensor)}
        return arguments | {k: v for k, v in _PLAIN_STEP.items() if k in arguments}

    def _new(self, category: str, why: Callable[[], dict[str, Any]], sound: bool = True) -> Origin:
        """`sound`: the fault recurs from finite values."""
        update, parameter = self.update, self.tensors["params"]
        if category in update.born and update.born[category].held:
            return update.born[category]
        chain, name = owner_of_parameter(parameter) or (update.site.chain, None)
        # An infinite second moment only freezes its parameter, so it is the one to show.
        result = next((value for value in self.spoiled if some(value.inf)), self.spoiled[0])

        def details() -> dict[str, Any]:
            shown = (Value.of(parameter, "param") if result.name != "param" else None, self.grad)
            return {
                "op": update.name,
                "phase": "optimizer",
                "operands": tuple(value.summary() for value in shown if value),
                "note": name and f"the parameter is {name}",
                "reproduction": self._reproduction(sound) if self.policy.keep_calls else None,
                **located(result, result.bad),
                **why(),
            }

        site = Site(update.site.frames, chain)
        update.born[category] = originate(category, "step", site, self.policy, Until.USE, details)
        return update.born[category]

    def _reproduction(self, sound: bool) -> Reproduction:
        function = self.update.function
        arguments = self._copy((lambda value: value.nowhere) if sound else None)
        return Reproduction(f"{function.__module__}.{function.__name__}", [], arguments)


def _touched(value: Value, masks: list[Tensor]) -> Tensor:
    touched = value.nowhere
    for mask in masks:
        touched = touched | (mask if mask.shape == touched.shape else some(mask))
    return touched


def _singular(name: str) -> str:
    return name.removesuffix("_list") if name.endswith("_list") else name.removesuffix("s")
