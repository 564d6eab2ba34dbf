"""Under a `GradScaler`, a bad gradient is routine for as long as a smaller scale may cure it."""

import itertools
from collections.abc import Callable
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .._actions import contained, paused, report
from .._core import marks, steps
from .._core.graph import Graph, metadata_of
from .._core.origins import ALLOWED, KNOWN, Fault
from .._core.screens import non_finite
from .._core.steps import is_distributed, trained_by
from .._forward.mode import unchecked
from .._ops.arguments import tensors_in
from .._policy.scopes import current
from .._site.tracebacks import entry_point
from .._torch_private import Function, no_torch_function, unobserved
from .loss import check_loss

#: The metadata key under which a scaled loss's node keeps its `Scaling`.
_SCALED = "torchseterr scaler"


class Scaling:
    """One scaler's state."""

    def __init__(self, scaler: GradScaler) -> None:
        self.scaler = ref(scaler)
        #: Backward faults that wait for `update`, which tells whether any scale is left to try.
        self.waiting: list[Fault] = []

    def can_back_off(self) -> bool:
        scaler = self.scaler()
        with no_torch_function():
            return scaler is not None and scaler.get_scale() * scaler.get_backoff_factor() >= 1


_scalings: WeakKeyDictionary[GradScaler, Scaling] = WeakKeyDictionary()


def scaling_of(graph: Graph) -> Scaling | None:
    nodes = itertools.chain(graph.roots, graph.nodes)
    return next((node.metadata[_SCALED] for node in nodes if _SCALED in node.metadata), None)


def is_watched(scaler: GradScaler) -> bool:
    return scaler.is_enabled() and current().checking and not paused.active


def checked_scale(original: Callable[..., object]) -> Callable[..., object]:
    @entry_point
    def scale(scaler: GradScaler, outputs: object) -> object:
        if is_dynamo_compiling() or not is_watched(scaler):
            return original(scaler, outputs)
        now = steps.progress()
        with contained("a scaled loss"):
            for guard in now.guards:
                guard.include(scaler)
            for loss in tensors_in(outputs):
                check_loss(loss, current())
        scaled = unchecked(original, scaler, outputs)  # its overflows are the scaler's business
        with contained("a scaled loss"), no_torch_function():
            now.scaled, scaling = (
                True,
                _scalings.get(scaler) or _scalings.setdefault(scaler, Scaling(scaler)),
            )
            for tensor in tensors_in(scaled):
                if tensor.grad_fn:
                    metadata_of(tensor.grad_fn)[_SCALED] = scaling
        return scaled

    return scale


def checked_unscale(original: Callable[..., object]) -> Callable[..., object]:
    """With several ranks, the optimizer may hold shards of the gradients that backward has seen."""

    def unscale_(scaler: GradScaler, optimizer: Optimizer) -> None:
        original(scaler, optimizer)
        if not is_dynamo_compiling() and is_watched(scaler) and is_distributed():
            with contained("scaled gradients"), unobserved():
                gradients = [p.grad for p in trained_by(optimizer) if p.grad is not None]
                marks.blanket(non_finite(gradients), KNOWN[ALLOWED])

    return unscale_


def checked_scaler_update(original: Function) -> Function:
    @entry_point
    def update(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if is_dynamo_compiling() or not (scaling := _scalings.get(scaler)) or not scaling.waiting:
            return
        faults, scaling.waiting[:] = sorted(scaling.waiting, key=attrgetter("serial")), []
        by_site = {(f.event.location, f.event.category): f for f in reversed(faults)}
        if scaler.get_scale() < 1:
            report(sorted(by_site.values(), key=attrgetter("serial")))

    return update
