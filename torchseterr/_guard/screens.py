"""The few screens at a step's boundary. They wait on the device until a read is due."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._event import Summary
from .._intercept.optimizers import functional_forms
from .._judge.value import Value
from .._ops.arguments import tensors_in
from .._ops.limits import FLOATS
from .._screen.contents import computable, contents, is_ordinary
from .._screen.immediate import digests, read
from .._site.modules import paths_in
from .._torch_private import foreach_norm, tables_of, tree_leaves, unobserved, version
from .state import Snapshot, State

#: Below this norm, no square or sum in torch's optimizers can overflow float32.
_MODEST = 1e15
_BUILT_IN = {module.__name__ for module, _ in functional_forms()}


class Screens:
    def __init__(self, state: State, snapshot: Snapshot) -> None:
        self.state, self.snapshot = state, snapshot
        self.losses: list[Tensor] = []
        self.norms: list[tuple[list[Tensor], list[Tensor]]] = []  # parameters, and their norms
        self.screened: list[tuple[int, int]] = []
        self.scaled = self.half = False
        self.buffers_seen = False
        self.total_norm = 0.0
        #: The last loss that was found finite, and its version: steps tend to return it.
        self.passed: tuple[Any, int] = None, 0
        self.overflowed: list[Summary] = []

    def on_scale(self, scaler: Any, outputs: Any) -> None:
        self.snapshot.include(scaler)
        self.scaled = True
        self._add_losses(tensors_in(outputs))

    def after_backward(self, roots: Sequence[Any]) -> None:
        """Now, because clipping can hide a bad gradient."""
        if not self.scaled:
            self._add_losses([root for root in roots if isinstance(root, Tensor)])
        self._screen_gradients()

    def before_update(self) -> list[Summary]:
        """What is bad, if anything."""
        self._screen_gradients()
        return self._read([], buffers=True)

    def at_end(self, returned: Any) -> list[Summary]:
        if self.buffers_seen and not (self.norms or self.losses or self.overflowed):
            if returned is None or (
                returned is self.passed[0] and version(returned) == self.passed[1]
            ):
                return []
        leaves = [returned] if isinstance(returned, Tensor | float) else tree_leaves(returned)
        outputs = [
            torch.tensor(x) if isinstance(x, float) and not math.isfinite(x) else x for x in leaves
        ]
        bad = self._read(
            [x for x in outputs if isinstance(x, Tensor)], buffers=not self.buffers_seen
        )
        # An overflow is the scaler's routine, until no scale is left to cure it.
        if self.overflowed and any(each.get_scale() < 1 for each in self.snapshot.scalers):
            bad += self.overflowed
        return bad

    def update_is_safe(self, optimizer: Optimizer) -> bool:
        """Whether the update cannot fail, so that it needs no check."""
        if type(optimizer).__module__ not in _BUILT_IN:
            return False
        for group in optimizer.param_groups:
            eps, lr = group.get("eps", 1.0), group["lr"]
            if not (isinstance(lr, int | float) and isinstance(eps, float)):
                return False
            if not (eps >= 1e-30 and abs(lr) * max(1.0, group.get("weight_decay", 0)) <= 2):
                return False
        return self.total_norm < _MODEST and not self.half

    def _add_losses(self, roots: list[Tensor]) -> None:
        self.losses += [root for root in roots if root.numel() == 1]

    def _screen_gradients(self) -> None:
        grads = [parameter.grad for parameter in self.snapshot.parameters]
        now = [(id(grad), version(grad)) for grad in grads if grad is not None]
        if now == self.screened:
            return
        self.screened = now
        groups: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}
        with unobserved():
            for parameter, grad in zip(self.snapshot.parameters, grads, strict=True):
                if grad is not None and not (grad.dtype in FLOATS and is_ordinary(grad)):
                    grad = _numbers(grad)
                if grad is not None:
                    parameters, values = groups.setdefault(grad.dtype is torch.float16, ([], []))
                    parameters.append(parameter)
                    values.append(grad)
            for half, (parameters, values) in groups.items():
                self.half |= half  # whose norm is taken in float32, so that it does not overflow
                self.norms.append(
                    (parameters, foreach_norm(values, 2, torch.float32 if half else None))
                )

    def _read(self, outputs: list[Tensor], *, buffers: bool) -> list[Summary]:
        parameters = [parameter for each, _ in self.norms for parameter in each]
        norms = [norm for _, each in self.norms for norm in each]
        losses, self.losses, self.norms = self.losses, [], []
        self.buffers_seen |= buffers
        current = (
            [tables_of(m)[2].get(name) for m, name, _, _ in self.snapshot.buffers]
            if buffers
            else []
        )
        with unobserved():
            numbers = read(
                norms + digests([*losses, *outputs, *(b for b in current if b is not None)])
            )
            self.total_norm = sum(numbers[: len(norms)]) if norms else self.total_norm
            if math.isfinite(sum(numbers)):
                self.passed = (losses[-1], version(losses[-1])) if losses else self.passed
                return []
            gradients = [
                self._gradient_summary(parameter, norm)
                for parameter, norm in zip(parameters, numbers, strict=False)
                if not math.isfinite(norm)
            ]
            self.overflowed += gradients if self.scaled else []
            values = [
                Value.of(t, name)
                for name, each in (("loss", losses), ("output", outputs))
                for t in each
            ]
            bad = [value.summary() for value in values if value and _is_bad(value)]
            return bad + self._spoiled_buffers(current) + ([] if self.scaled else gradients)

    def _gradient_summary(self, parameter: Tensor, norm: float) -> Summary:
        named = (each for model in self.state.models for each in model.named_parameters())
        name = next((name for name, each in named if each is parameter), "parameter") + ".grad"
        value = Value.of(parameter.grad, name)
        if value is None or value.finite:  # it has been clipped or cleared since
            value = Value.of(torch.tensor(norm), f"norm of {name}")
        assert value
        return value.summary()

    def _spoiled_buffers(self, current: list[Tensor | None]) -> list[Summary]:
        paths = {key: path for model in self.state.models for key, path in paths_in(model).items()}
        found = []
        for (module, name, _, old), buffer in zip(self.snapshot.buffers, current, strict=False):
            now, before = (
                Value.of(buffer, f"{paths[id(module)]}.{name}".lstrip(".")),
                Value.of(old, ""),
            )
            if now and before and now.bad.sum() > before.bad.sum():
                found.append(now.summary())
        return found


def _numbers(tensor: Tensor) -> Tensor | None:
    values = contents(tensor)
    return None if values is None or not values.numel() else computable(values)


def _is_bad(value: Value) -> bool:
    """A -inf among other values is a mask."""
    return bool((value.bad if value.raw.numel() == 1 else value.bad & ~value.neginf).any())
