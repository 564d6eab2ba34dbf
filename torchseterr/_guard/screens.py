"""The few screens at a step's boundary. They wait on the device until a read is due."""

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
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
from .._screen.glance import glance
from .._screen.immediate import digests, read
from .._site.modules import paths_in
from .._torch_private import (
    buffers_of,
    count_step_hooks,
    foreach_norm,
    tree_leaves,
    unobserved,
    version,
)
from .adjacent import Point, are_adjacent, calling_point
from .state import Snapshot, State, trained_by

#: Below this norm, no square or sum in torch's optimizers can overflow float32.
_MODEST = 1e15
_BUILT_IN = {module.__name__ for module, _ in functional_forms()}
_first = itemgetter(0)


class Screens:
    def __init__(self, state: State, snapshot: Snapshot) -> None:
        self.state, self.snapshot = state, snapshot
        self.losses: list[Tensor] = []
        #: Parameters, and the norms of their gradients.
        self.owners: list[Tensor] = []
        self.norms: list[Tensor] = []
        self.overflowed: list[Summary] = []
        self.scaled = self.buffers_seen = False
        #: A gradient is float16, huge or open to a hook, so an update from it could fail.
        self.risky = False
        #: The last backward pass, and how many parameters were known then.
        self.backward_at: Point | None = None
        self.screened = 0
        #: The last loss that was found finite, and its version: steps tend to return it.
        self.passed: tuple[Any, int] = None, 0

    def on_scale(self, scaler: Any, outputs: Any) -> None:
        self.snapshot.include(scaler)
        self.scaled = True
        self._add_losses(tensors_in(outputs))

    def after_backward(self, roots: Sequence[Any]) -> None:
        """Now, because clipping can hide a bad gradient."""
        if not self.scaled:
            self._add_losses(roots)
        self.screened, self.backward_at = len(self.snapshot.parameters), calling_point(1)
        self._screen_gradients(map(_first, self.snapshot.parameters))

    def before_update(self, optimizer: Optimizer, point: Point | None) -> list[Summary]:
        """What is bad, if anything."""
        before, self.backward_at = self.backward_at, None
        hooked = count_step_hooks(optimizer) > 1  # others than ours can change the gradients
        self.risky |= hooked
        known = self.screened == len(self.snapshot.parameters)  # or the optimizer brought more
        if hooked or not (known and before and point and are_adjacent(before, point)):
            self._screen_gradients(trained_by([optimizer]))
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
        if self.risky or type(optimizer).__module__ not in _BUILT_IN:
            return False
        for group in optimizer.param_groups:
            eps, lr = group.get("eps", 1.0), group["lr"]
            if not (isinstance(lr, (float, int)) and isinstance(eps, float) and eps >= 1e-30):
                return False
            if not (-2 <= lr <= 2 and -2 <= lr * group.get("weight_decay", 0) <= 2):
                return False
        return True

    def _add_losses(self, roots: Sequence[Any]) -> None:
        for root in roots:
            if isinstance(root, Tensor) and root.numel() == 1:
                self.losses.append(root)

    def _screen_gradients(self, parameters: Iterable[Tensor]) -> None:
        rest = []
        for parameter in parameters:
            if (grad := parameter.grad) is not None and not glance(grad, True) < _MODEST:
                rest.append((parameter, grad))
        if rest:
            with unobserved():
                self._take_norms(rest)

    def _take_norms(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        groups: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}
        for owner, grad in pairs:
            if not (grad.dtype in FLOATS and is_ordinary(grad)):
                if (values := contents(grad)) is None or not values.numel():
                    continue
                grad = computable(values)
            group = groups.setdefault(grad.dtype is torch.float16, ([], []))
            group[0].append(owner)
            group[1].append(grad)
        for half, (owners, grads) in groups.items():
            self.risky |= half  # whose norm is taken in float32, so that it does not overflow
            self.owners += owners
            self.norms += foreach_norm(grads, 2, torch.float32 if half else None)

    def _read(self, outputs: list[Tensor], *, buffers: bool) -> list[Summary]:
        owners, norms, losses = self.owners, self.norms, self.losses
        self.owners, self.norms, self.losses = [], [], []
        self.buffers_seen |= buffers
        tensors, current = losses + outputs, []
        for module, name, _, _ in self.snapshot.buffers if buffers else ():
            table = buffers_of(module)
            current.append(buffer := table[name] if name in table else None)  # noqa: SIM401
            if buffer is not None:
                tensors.append(buffer)
        if norms or not all(map(math.isfinite, map(glance, tensors))):
            with unobserved():
                numbers = read(norms + digests(tensors))
                self.risky |= not sum(numbers[: len(norms)]) < _MODEST
                if not math.isfinite(sum(numbers)):
                    return self._find_bad(
                        zip(owners, numbers, strict=False), losses, outputs, current
                    )
        self.passed = (losses[-1], version(losses[-1])) if losses else self.passed
        return []

    def _find_bad(
        self,
        norms: Iterable[tuple[Tensor, float]],
        losses: list[Tensor],
        outputs: list[Tensor],
        buffers: list[Tensor | None],
    ) -> list[Summary]:
        gradients = [
            self._gradient_summary(p, norm) for p, norm in norms if not math.isfinite(norm)
        ]
        self.overflowed += gradients if self.scaled else []
        named = (("loss", losses), ("output", outputs))
        values = [Value.of(tensor, name) for name, each in named for tensor in each]
        bad = [value.summary() for value in values if value and _is_bad(value)]
        return bad + self._spoiled_buffers(buffers) + ([] if self.scaled else gradients)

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


def _is_bad(value: Value) -> bool:
    """A -inf among other values is a mask."""
    return bool((value.bad if value.raw.numel() == 1 else value.bad & ~value.neginf).any())
