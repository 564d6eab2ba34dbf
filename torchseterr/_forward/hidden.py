"""Faults whose results look healthy, so that only the operands can give them away."""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from .._actions import contained, paused, report
from .._core import unwritten
from .._core.births import Details, located, originate
from .._core.call import Call, Verdict, pick
from .._core.contents import PLAIN, is_ordinary, storage_of, widen
from .._core.glance import glance
from .._core.holds import release
from .._core.microscope import could_overflow
from .._core.origins import Fault, Origin, Until
from .._core.parts import some
from .._core.screens import extremes, magnitudes, non_finite, total_of
from .._core.unwritten import Unwritten
from .._core.value import Value
from .._explain.wording import because
from .._ops import rows
from .._ops.arguments import Args, Kwargs, operands_of
from .._ops.limits import FLOATS, INTEGERS, limits, more_range_than
from .._ops.table import Op
from .._policy.scopes import current
from .._policy.settings import Policy
from .._site.modules import is_in_a_module_call, without_wrappers
from .._site.site import here
from .._site.tracebacks import entry_point
from .._torch_private import (
    Function,
    dispatch_mode_count,
    is_jit_tracing,
    no_torch_function,
    unobserved,
)


def has_unfit_number(args: Args, kwargs: Kwargs) -> bool:
    """Whether a whole number among the arguments is beyond the dtype of the integer tensor."""
    for number in (*args, *kwargs.values()) if kwargs else args:
        if type(number) is int and not 0 <= number < 128 and args and isinstance(args[0], Tensor):
            if (dtype := args[0].dtype) in INTEGERS and not limits(dtype)[0] <= number <= limits(
                dtype
            )[1]:
                return True
    return False


def may_hide_a_fault(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """For the mode's short path. When in doubt it says yes, and the long path asks again."""
    if op.against_a_number:
        return has_unfit_number(args, kwargs)
    if (
        op.variable
        or not args
        or type(args[0]) not in PLAIN
        or is_jit_tracing()
        or dispatch_mode_count()
    ):
        return True
    try:
        with no_torch_function():
            return hides_a_fault(op, args, kwargs, [])
    except Exception:
        return True


def hides_a_fault(op: Op, args: Args, kwargs: Kwargs, written: list[Tensor]) -> bool:
    """The screen for these. A wrong yes costs only time."""
    if op.against_a_number:
        return has_unfit_number(args, kwargs)
    if op.foreach or (written and op.key in rows.RUNNING_STATISTICS):
        return False  # an overflow would show in the running variance
    operands = [each for each in operands_of(args, kwargs) if each.dtype in FLOATS]
    if op.key in rows.RANKING:
        return any(map(_may_hold_nan, operands[:1]))
    is_wide = rows.NORMALISATIONS[op.key]
    if op.key in rows.RUNNING_STATISTICS and len(operands) > 3:
        return False  # it takes the running variance, and adds up no squares
    operands = [
        t for t in operands[: 1 if is_wide else 2] if not (is_wide and t.dtype is torch.float16)
    ]
    for tensor, size in zip(operands, magnitudes(operands), strict=True):
        terms = tensor.numel() if is_wide else max(tensor.shape, default=1)
        if size * size * terms >= limits(tensor.dtype)[1] / 4 and size < math.inf:
            return True
    return False


def _may_hold_nan(tensor: Tensor) -> bool:
    """Scores often hold a mask, which a sum leaves infinite."""
    if glance(tensor) < math.inf:
        return False
    return math.isnan(total_of(tensor).item() if is_ordinary(tensor) else extremes(tensor)[1])


def judge_hidden(call: Call, result: Value, verdict: Verdict) -> None:
    if call.op.against_a_number:
        _judge_number(call, result, verdict)
    elif call.op.key in rows.RANKING:
        _judge_ranking(call, result, verdict)
    elif call.op.key in rows.NORMALISATIONS and result.position == 0:
        _judge_normalisation(call, result, verdict)


def _judge_number(call: Call, result: Value, verdict: Verdict) -> None:
    """torch has wrapped the number around. That is a fault where it changes the result."""
    if len(call.operands) != 1 or (dtype := call.operands[0].dtype) not in INTEGERS:
        return
    lowest, highest = limits(dtype)
    unfit = [x for x in call.inputs if type(x) is int and not lowest <= x <= highest]
    if (
        unfit
        and (
            exact := call.rerun_wide(
                result, torch.float64, lambda v: widen(v.raw, torch.float64), lambda d: d
            )
        )
        is not None
    ):
        verdict.find("over", result, exact != result.data.to(exact.device), "wrong", unfit[0])


def _judge_ranking(call: Call, result: Value, verdict: Verdict) -> None:
    """A NaN counts as both the largest and the smallest value, so it takes the place."""
    operand = call.operands[0]
    if not some(unreported := operand.unmarked & operand.nan):
        return
    if result.dtype in FLOATS:  # topk's values. Its smallest may do without the NaNs.
        verdict.find("nan", result, result.nan)
    elif result.position == 0:  # the places that move when the NaNs are given a value
        runs = (
            pick(call.rerun(partial(_filled, unreported, x)), result) for x in (-math.inf, math.inf)
        )
        moved = reduce(
            torch.logical_or,
            (each != result.raw for each in runs if each is not None),
            result.nowhere,
        )
        verdict.find("nan", result, moved if some(moved) else ~result.nowhere, "the place of a NaN")


def _filled(mask: Tensor, number: float, value: Value) -> Tensor:
    return value.raw.masked_fill(mask, number)


def _judge_normalisation(call: Call, result: Value, verdict: Verdict) -> None:
    """An infinite sum of squares turns a row into zeros. A dtype with more range tells."""
    wide = more_range_than(result.dtype)
    if wide is None or not all(value.finite for value in call.operands):
        return

    def wider(dtype: torch.dtype) -> torch.dtype:
        return wide if dtype in FLOATS else dtype

    true = call.rerun_wide(result, wide, lambda value: widen(value.raw, wider(value.dtype)), wider)
    if true is not None and true.numel():
        wrong = (true - result.data.to(true.device)).abs() > 0.1 * true.abs().amax()
        if some(wrong := wrong.to(result.raw.device) & ~result.bad) and could_overflow(
            [v.raw for v in call.operands], result.dtype
        ):
            verdict.find("over", result, wrong, "finite and wrong", true)


def judge_unwritten_use(
    op: Op, found: list[Unwritten], operands: list[Tensor], policy: Policy
) -> list[Fault]:
    """Arithmetic on unwritten memory is a fault only if that is a model's parameter or buffer."""
    site, storages = here(), frozenset().union(*(each.storages for each in found))
    named: list[tuple[str, Tensor]] = []
    if is_in_a_module_call():
        named = [*site.modules[-1].named_parameters(), *site.modules[-1].named_buffers()]
    elif len(operands) > len(found):  # it is applied to data, and not being prepared for loading
        named = [("a parameter", each) for each in operands if isinstance(each, Parameter)]
    name, tensor = next(((n, t) for n, t in named if storage_of(t) in storages), ("", None))
    if tensor is None:
        return []
    allocated = next(each.site for each in found if storage_of(tensor) in each.storages)
    lines = dict.fromkeys(each.location for each in (allocated.line, allocated.users_line) if each)
    details: Details = {"op": op.name, "phase": "forward"}
    details |= because(
        f"{without_wrappers(name)} was allocated at {', from '.join(lines)}, "
        "and nothing has written to it",
        "initialise it or load it first; to_empty leaves unwritten all that the checkpoint lacks",
    )
    due = release([originate("invalid", op.key, site, policy, Until.USE, details.copy)])
    unwritten.forget([tensor, *operands])  # so that it is reported once
    return due


def checked_loading(original: Function) -> Function:
    """A NaN in a checkpoint may lie unused for long, as in an expert that no token is sent to."""

    @entry_point
    def load_state_dict(module: Module, *args: Any, **kwargs: Any) -> Any:
        returned = original(module, *args, **kwargs)
        if not is_dynamo_compiling() and current().checking and not paused.active:
            with contained("load_state_dict"):
                with unobserved():
                    due = _judge_loaded(module, set(getattr(returned, "missing_keys", ())))
                report(due)
        return returned

    return load_state_dict


def _judge_loaded(module: Module, missing: set[str]) -> list[Fault]:
    loaded = {
        key: each
        for key, each in module.named_parameters()
        if key not in missing and not is_lazy(each)
    }
    bad = set(map(id, non_finite(list(loaded.values()))))
    origins: list[Origin] = []
    due: list[Fault] = []
    for key, parameter in loaded.items():
        value = Value.of(parameter, key) if id(parameter) in bad else None
        if value and some(mask := value.unmarked & value.nan):
            if not origins:
                details: Details = {
                    "op": "torch.nn.Module.load_state_dict",
                    "phase": "forward",
                    **located(value, mask),
                }
                details |= because(
                    f"the checkpoint holds nan in {key}{list(value.first(mask))}",
                    "load an earlier checkpoint",
                )
                origins.append(
                    originate("nan", "load_state_dict", here(), current(), Until.USE, details.copy)
                )
                due = release(origins)
            value.mark_bad(origins)
    return due
