"""Verdicts on an optimizer's update. It ran unwatched, so a step on a copy finds the category."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core import holds, steps
from .._core.births import Details, described, located, originate
from .._core.graph import Cause
from .._core.microscope import Microscope, traceless
from .._core.origins import SENTINEL, UNREPORTED, Fault, Origin, Reproduction, Until
from .._core.parts import Slab, slabs, some
from .._core.screens import non_finite
from .._core.value import Digest, Value, classify
from .._explain.arrivals import explain_bad_operand
from .._explain.optimizer import (
    explain_foreign_update,
    explain_infinity,
    explain_setting,
    explain_state,
    explain_update,
)
from .._explain.wording import UNMOVED, explain_unmoved
from .._ops import rows
from .._policy.settings import Policy
from .._site.modules import owner_of_parameter
from .._site.site import Site

_PLAIN_STEP = {"fused": False, "capturable": False, "grad_scale": None, "found_inf": None}


@dataclass
class Update:
    """One update, with its arguments in the form that `torch.optim.adam.adam` takes them."""

    #: The functional form. Other people's optimizers have none, and cannot be repeated.
    function: Callable[..., object] | None
    name: str
    arguments: dict[str, Any]
    #: The arguments that hold a tensor for each parameter, apart from `grads`.
    lists: list[str]
    grads: str
    policy: Policy
    site: Site
    #: One event for each category, however many parameters it has hit.
    born: dict[str, Origin] = field(default_factory=dict)

    @property
    def mixes(self) -> bool:
        """Whether one element of a gradient can reach every element of its parameter."""
        return self.function is None or self.function.__name__ in rows.MIXING_OPTIMIZERS


def name_of_step(optimizer: Optimizer) -> str:
    kind = type(optimizer)
    home = "torch.optim" if kind.__module__.startswith("torch.optim.") else kind.__module__
    return f"{home}.{kind.__name__}.step"


def judge_update(update: Update) -> list[Fault]:
    found: list[tuple[Tensor, list[Origin]]] = []
    for index in range(len(update.arguments["params"])):
        tensors = {name: update.arguments[name][index] for name in (*update.lists, update.grads)}
        state = [tensors[name] for name in update.lists if tensors[name] is not None]
        if not (spoiled := non_finite(state)):
            continue
        pieces = (
            [()] if update.mixes or tensors["params"].is_sparse else slabs(tensors["params"].shape)
        )
        origins = [o for slab in pieces for o in _Parameter(update, tensors, slab).origins()]
        found += [(tensor, list(dict.fromkeys(origins))) for tensor in spoiled]
    origins = list(dict.fromkeys(origin for _, each in found for origin in each))
    if origins and (count := steps.progress().upcoming()):
        count.is_suspect = True
    for guard in steps.progress().guards[:1]:
        guard.harm += origins
    due = holds.release(origins)
    for tensor, origins in found:
        if value := Value.of(tensor):
            value.mark_bad(origins)
    return due


def judge_unmoved(update: Update, old: dict[int, Tensor]) -> list[Fault]:
    """`precision`: the first parameter that has gradients, and that the update has mostly left."""
    for position, before in old.items():
        parameter = update.arguments["params"][position]
        value, grad = (
            Value.exactly(parameter, "param"),
            Value.exactly(update.arguments[update.grads][position], "grad"),
        )
        if not value or not grad or grad.shape != value.shape:
            continue
        lost = (value.raw == before).logical_and_(grad.raw != 0)
        if 2 * (count := value.count(lost)) > lost.numel():
            chain, name = owner_of_parameter(parameter) or (update.site.chain, None)
            details: Details = {
                "op": update.name,
                "phase": "optimizer",
                "note": name and f"the parameter is {name}",
            }
            details |= {
                "result": value.summary(),
                "count": count,
                "index": value.first(lost),
                "symptom": UNMOVED,
            }
            details |= explain_unmoved(value.raw[value.first(lost)].item(), value.dtype)
            site = Site(update.site.frames, chain)
            return holds.release(
                [originate("precision", "step", site, update.policy, Until.USE, details.copy)]
            )
    return []


class _Parameter:
    """One parameter, or one slab of a large one, with its gradient and its state."""

    def __init__(self, update: Update, tensors: dict[str, Tensor | None], slab: Slab) -> None:
        self.update, self.policy, self.tensors, self.slab = update, update.policy, tensors, slab
        state = (self._value(name, _singular(name)) for name in update.lists)
        self.spoiled = [value for value in state if value and not value.finite]
        self.grad = self._value(update.grads, "grad")

    def _value(self, argument: str, name: str) -> Value | None:
        value, parameter = Value.exactly(self.tensors[argument], name), self.tensors["params"]
        if value and self.slab and parameter is not None and value.shape == parameter.shape:
            return value.slab(self.slab)
        return value and value.condensed()

    def origins(self) -> list[Origin]:
        if not self.spoiled:
            return []
        inherited, explained = self._inherited()
        if not any(some(value.bad & ~explained(value)) for value in self.spoiled):
            return inherited
        return inherited + self._born(explained)

    def _inherited(self) -> tuple[list[Origin], Callable[[Value], Tensor]]:
        """What was known to be bad before the step, and which elements that accounts for."""
        # The update wrote unseen, so the marks on the state are still those from before it.
        causes = [
            Cause(origin, origin is not SENTINEL, mask)
            for value in self.spoiled
            for origin, mask in value.marks.items()
        ]
        if grad := self.grad:
            for origin, is_nan, mask in classify(grad):
                if origin is UNREPORTED or origin is SENTINEL:
                    origin = self._new(
                        "nan" if is_nan else "inf", partial(explain_bad_operand, grad), sound=False
                    )
                causes.append(Cause(origin, is_nan, mask))
        origins = [cause.origin for cause in causes]
        masks = [None if self.update.mixes else cause.mask for cause in causes]
        for (origin, is_nan, _), touched in zip(causes, masks, strict=True):
            if not origin.explains_nan(self.policy, is_nan=is_nan):
                if any(some(value.nan & _touched(value, [touched])) for value in self.spoiled):
                    origins.append(self._new("invalid", explain_infinity, sound=False))
        return origins, partial(_touched, masks=masks)

    def _born(self, explained: Callable[[Value], Tensor]) -> list[Origin]:
        made_nan = any(some(value.nan & ~explained(value)) for value in self.spoiled)
        for name, setting in self.update.arguments.items():
            if isinstance(setting, float) and not math.isfinite(setting):
                category = "nan" if math.isnan(setting) else "inf"
                return [self._new(category, partial(explain_setting, name, setting))]
        if self.update.function is None:
            return [self._new("invalid" if made_nan else "over", explain_foreign_update)]
        arguments, microscope = self._copy(explained), Microscope(masks=False)
        # If the step on the copy fails, the microscope has seen nothing, which is handled below.
        with suppress(RuntimeError), traceless(), microscope:
            self.update.function(**arguments)
        inner = microscope.birth()
        if inner is None:
            if not any(some(value.bad & ~value.neginf) for value in self.spoiled):
                return [SENTINEL]
            why = partial(explain_state, self.spoiled[0])
            return [self._new("nan" if made_nan else "inf", why, sound=False)]
        why = partial(explain_update, inner, self.update.arguments, self.grad)
        origins = [self._new("over" if inner.overflowed else inner.category, why)]
        if made_nan and not origins[0].explains_nan(self.policy):
            origins.append(self._new("invalid", why))
        return origins

    def _copy(self, explained: Callable[[Value], Tensor] | None) -> dict[str, Any]:
        """The arguments for this parameter alone; with `explained`, made finite.

        An overflow grows with its operands, so one that happened also happens from the largest
        finite value.
        """

        def copy(name: str, tensor: Tensor | None) -> Tensor | None:
            if tensor is None or (value := self._value(name, name)) is None:
                return None
            if tensor.is_sparse:
                return _rows(tensor.detach().clone(), self.slab)
            if value.finite or explained is None:
                return value.numbers.clone()
            known = value.bad & explained(value)
            new = (
                value.numbers.masked_fill(known, 1)
                if known.shape == value.numbers.shape
                else value.numbers
            )
            return new.nan_to_num(nan=1.0 if name == "params" else 0.0)

        arguments = self.update.arguments | {n: [copy(n, t)] for n, t in self.tensors.items()}
        arguments |= {k: v.item() for k, v in arguments.items() if isinstance(v, Tensor)}
        return arguments | {k: v for k, v in _PLAIN_STEP.items() if k in arguments}

    def _new(self, category: str, why: Callable[[], Details], sound: bool = True) -> Origin:
        """`sound`: the fault recurs from finite values."""
        update = self.update
        if category in update.born and update.born[category].held:
            return update.born[category]
        chain, name = owner_of_parameter(self.tensors["params"]) or (update.site.chain, None)
        # An infinite second moment only freezes its parameter, so it is the one to show.
        spoiled = next((value for value in self.spoiled if some(value.inf)), self.spoiled[0])
        result = (spoiled.whole or spoiled).condensed()

        def details() -> Details:
            shown = (self._value("params", "param") if result.name != "param" else None, self.grad)
            return {
                "op": update.name,
                "phase": "optimizer",
                **described(shown),
                "note": name and f"the parameter is {name}",
                **located(result, result.bad),
                **why(),
            }

        site, reproduce = Site(update.site.frames, chain), partial(self._reproduction, sound)
        update.born[category] = originate(
            category, "step", site, self.policy, Until.USE, details, reproduce, self._operands
        )
        return update.born[category]

    def _operands(self) -> list[Value | None]:
        return [Value.exactly(tensor, _singular(name)) for name, tensor in self.tensors.items()]

    def _reproduction(self, sound: bool) -> Reproduction | None:
        if (function := self.update.function) is None:
            return None
        arguments = self._copy(attrgetter("nowhere") if sound else None)
        return Reproduction(f"{function.__module__}.{function.__name__}", [], arguments)


def _rows(sparse: Tensor, slab: Slab) -> Tensor:
    for dim, cut in enumerate(slab):
        kept = torch.arange(cut.start, min(cut.stop, sparse.shape[dim]), device=sparse.device)
        sparse = sparse.index_select(dim, kept)
    return sparse


def _touched(value: Value, masks: list[Tensor | None]) -> Tensor:
    """The elements of `value` that the masks stand for. `None` stands for all."""
    touched = value.nowhere
    for mask in masks:
        exact = mask is not None and mask.shape == touched.shape and not isinstance(value, Digest)
        touched = touched | (mask if mask is not None and exact else True)
    return touched


def _singular(name: str) -> str:
    return name.removesuffix("_list") if name.endswith("_list") else name.removesuffix("s")
