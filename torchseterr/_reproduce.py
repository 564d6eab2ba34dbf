"""Runs a bundle's failing call again, without the user's code."""

from contextlib import ExitStack, suppress
from functools import cache
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor

from ._actions import COLLECTED
from ._api import errstate
from ._bundle.file import Bundle, BundleError
from ._core.origins import Fault
from ._core.streams import restore_stored
from ._event import Event, NumericalError
from ._ops import rows
from ._ops.arguments import map_arguments, results_of, written_by
from ._ops.names import display_name, is_torch_function
from ._ops.table import Kind, describe
from ._optimizer.updates import functional_forms
from ._torch_private import Function, schemas

_COMPUTING = (Kind.ARITHMETIC, Kind.CAST, Kind.MOVE, Kind.FILL, Kind.PICK, Kind.SPARSE)


def replay(bundle: Bundle) -> Event | None:
    """The event, if the fault recurs."""
    call = bundle.call
    if call is None:
        return None
    function = _look_up(call.function)
    device = torch.device(bundle.event.result.device if bundle.event.result else "cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator if accelerator and accelerator.type == device.type else torch.device("cpu")

    def operand(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        moved = leaf.detach().to(device).requires_grad_(leaf.requires_grad)
        return moved.clone()  # a leaf could not be written to

    args, kwargs = map_arguments(operand, call.args, call.kwargs)
    restore_stored(bundle.random)
    faults: list[Fault] = []
    with ExitStack() as stack, suppress(NumericalError), errstate(all="warn"):
        stack.callback(COLLECTED.reset, COLLECTED.set(faults))
        if dtype := next(iter(call.autocast.values()), None):
            stack.enter_context(torch.autocast(device.type, dtype))
        returned = _as_patched(function)(*args, **kwargs)
        if call.gradients:
            results = results_of(returned, written_by(describe(function), args, kwargs))
            pairs = [
                (r, g.to(device))
                for r, g in zip(results, call.gradients, strict=True)
                if g is not None
            ]
            torch.autograd.backward([r for r, _ in pairs], [g for _, g in pairs])
    return next((f.event for f in faults if f.event.category == bundle.event.category), None)


def _as_patched(function: Function) -> Function:
    """An optimizer's functional form is replaced while checking is on."""
    forms = (getattr(module, name) for module, name in functional_forms())
    return next((each for each in forms if unwrap(each) is unwrap(function)), function)


def _look_up(name: str) -> Function:
    function = _functions().get(name)
    if function is None:
        raise BundleError(f"{name!r} is not one of torch's own numerical ops, so it is not run")
    return function


@cache
def _functions() -> dict[str, Function]:
    """Tensor functions that compute, and touch no file. A name is never imported or evaluated."""
    overridable = torch.overrides.get_overridable_functions().values()
    factories = "arange linspace logspace tensor as_tensor asarray full normal".split()
    candidates = [function for each in overridable for function in each]
    candidates += [
        getattr(torch, name)
        for name in dir(torch)
        if name in factories or name.startswith("_foreach_")
    ]
    # In-place forms, and kernels that have no Python override of their own.
    candidates += [getattr(torch.Tensor, name) for name in dir(torch.Tensor) if _is_aten(name)]
    candidates += [getattr(torch, name) for name in dir(torch) if _is_aten(name)]
    candidates += [
        getattr(torch.nn.functional, name) for name in dir(torch.nn.functional) if _is_aten(name)
    ]
    found = {
        display_name(function): function
        for function in candidates
        if is_torch_function(function) and describe(function).kind in _COMPUTING
        if describe(function).key not in rows.UNSAFE_TO_REPRODUCE
    }
    return found | {f"{m.__name__}.{name}": getattr(m, name) for m, name in functional_forms()}


def _is_aten(name: str) -> bool:
    """Whether this is a kernel that takes tensors and gives tensors back."""
    found = schemas(getattr(torch.ops.aten, name, None))
    return any(str(each.returns[0].type) == "Tensor" for each in found if each.returns)
