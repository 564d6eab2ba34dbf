"""Explains a fault in a call. Each detective returns what it can prove, or nothing."""

import cmath
import inspect
import linecache
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._cached import cached
from .._core.births import Details
from .._core.call import Call, Finding
from .._core.contents import widen
from .._core.graph import NOTE
from .._core.microscope import Inner, vanishes
from .._core.origins import SENTINEL, UNREPORTED
from .._core.parts import first_index, some
from .._core.screens import extremes
from .._core.streams import autocast_state
from .._core.value import Value, classify, symptom
from .._event import number
from .._ops import rows
from .._ops.limits import FLOATS, INTEGERS, WIDER, name_of
from .._ops.names import key_of_node
from .._ops.poles import derivative_has_poles
from .._ops.table import Kind
from .arrivals import explain_bad_operand, explain_loss
from .wording import (
    UNMOVED,
    because,
    best_effort,
    element,
    explain_inner,
    explain_unmoved,
    expression,
    margin_advice,
    more_range,
    range_of,
    spacing,
    told_apart,
    vanished_epsilon,
)

#: Ops whose zeros are underflows, and what to use in their place before a logarithm.
_IN_LOG_SPACE = {"exp": "stay in log space", "softmax": "log_softmax", "sigmoid": "logsigmoid"}


@dataclass
class Scene:
    call: Call
    finding: Finding
    #: The first element at fault, in the part of the result that the call has.
    index: tuple[int, ...]

    @property
    def category(self) -> str:
        return self.finding.category

    @property
    def dtype(self) -> torch.dtype:
        return self.finding.result.dtype

    @property
    def inner(self) -> Inner | None:
        evidence = self.finding.evidence
        return evidence if isinstance(evidence, Inner) else None

    @cached
    def numbers(self) -> list[complex] | None:
        """An elementwise call's operands at the first bad element."""
        call = self.call
        if not call.aligned or call.is_tangent:
            return None
        if any(value.stand_in for value in call.operands):
            return None
        shape = self.finding.result.raw.shape
        return [
            element(x.data, shape, self.index) if isinstance(x, Value) else x
            for x in call.inputs
            if not isinstance(x, bool)
        ]

    @property
    def step(self) -> str:
        return expression(self.call.op.key, self.numbers or [])


def explain_call(call: Call, finding: Finding) -> Details:
    scene = Scene(call, finding, first_index(finding.mask))
    found = (best_effort(detective)(scene) for detective in _DETECTIVES[finding.category])
    return {**_values(scene), **next(filter(None, found), Details()), **_masked_afterwards(scene)}


@best_effort
def _values(scene: Scene) -> Details | None:
    if scene.call.is_tangent:
        return {"note": "this is the forward-mode tangent of the result"}
    if not scene.numbers:
        return None
    inputs = (x for x in scene.call.inputs if not isinstance(x, bool))
    named = [
        (x.name, n) for x, n in zip(inputs, scene.numbers, strict=True) if isinstance(x, Value)
    ]
    return {"values": ", ".join(f"{name} is {number(n)}" for name, n in named) or None}


def _bad_operand(scene: Scene) -> Details | None:
    call, is_nan = scene.call, scene.category == "nan"
    for value in call.operands:
        if any(o is UNREPORTED and nan == is_nan for o, nan, _ in classify(value)):
            return explain_bad_operand(value, call.site)
    for x in call.inputs:
        if isinstance(x, float) and (cmath.isnan(x) if is_nan else x == cmath.inf):
            return because(
                f"the call was given the number {x}", "write it with masked_fill or full"
            )
    if call.communicated:
        return because(
            "the value came from a collective inside this call, or was born right after it",
            "look at the other ranks' reports: if none names a birth, it is this call",
        )
    if any(o is SENTINEL for value in call.operands for o, _, _ in classify(value)):
        if call.op.factors:
            return because("an infinite mask value is a factor of the product", "mask after it")
        if call.kwargs.get("label_smoothing"):
            return because(
                "label smoothing gives every class a share of the target, the masked ones too",
                "label_smoothing=0, or smooth by hand over the classes that are not masked",
            )
        return explain_loss(from_sentinel=True)
    return None


def _cast(scene: Scene) -> Details | None:
    value = scene.finding.evidence
    if scene.call.op.kind is Kind.ARITHMETIC or not isinstance(value, int | float | complex):
        return None
    if not cmath.isfinite(value):
        return because(f"{value} has no integer value", "replace it first, with torch.nan_to_num")
    why = f"{number(value)} does not fit: {range_of(scene.dtype, value)}"
    return because(why, "clamp or rescale before the cast, or cast to a dtype with more range")


def _wraparound(scene: Scene) -> Details | None:
    exact = scene.finding.evidence
    if scene.dtype not in INTEGERS or not isinstance(exact, Tensor):
        return None
    true, got = exact[scene.index].item(), int(scene.finding.result.data[scene.index])
    shown = number(int(true) if abs(true) < 2**53 else true)
    why = f"the true result is {shown}, not {got:,}; {range_of(scene.dtype, true)}"
    return because(why, "convert to a wider signed or floating dtype first")


def _wider_result(scene: Scene) -> Details | None:
    call, dtype = scene.call, scene.dtype
    wide, value = WIDER.get(dtype), cmath.nan + 0j
    if call.has_room_to_widen and (again := call.widened(scene.finding.result)) is not None:
        value = again[scene.index].item()
    if not cmath.isfinite(value):
        if not scene.numbers:
            return None
        return because(f"{scene.step} is too large: {range_of(dtype)}", more_range(dtype))
    assert wide
    why = f"in {name_of(wide)} the result is {value:.4g}"
    inner = scene.inner
    if inner and (inner.of > 1 or abs(value) < torch.finfo(dtype).max):
        step = "the cast of an operand" if inner.op.kind is Kind.CAST else inner.op.key
        why += f", but {step} overflowed on the way"
    return because(f"{why}; {range_of(dtype)}", more_range(dtype))


def _too_large(scene: Scene) -> Details | None:
    """For a call whose operands are gone, or that cannot be run again."""
    if scene.dtype not in FLOATS or scene.call.is_tangent or not scene.call.op.repeatable:
        return None
    return because(f"the result is too large: {range_of(scene.dtype)}", more_range(scene.dtype))


def _inner_op(scene: Scene) -> Details | None:
    return explain_inner(scene.inner, "inside the call") if scene.inner else None


def _masked_row(scene: Scene) -> Details | None:
    inner = scene.inner
    if inner is None or "softmax" not in inner.op.key:
        return None
    scores, dim = inner.args[:2]
    row: list[int | slice] = list(inner.index)
    row[dim] = slice(None)
    if not (scores[tuple(row)] == -torch.inf).all():
        return None
    if len(row) == len(scene.index) and scene.call.repeatable:
        moved = scene.finding.result.index_in_whole(inner.index)
        row = [each if isinstance(each, slice) else at for each, at in zip(row, moved, strict=True)]
    where = ", ".join(":" if isinstance(each, slice) else str(each) for each in row)
    return because(
        f"the softmax row [{where}] is -inf throughout: every entry is masked",
        "leave one entry of each row unmasked, or zero such rows afterwards",
    )


def _empty_reduction(scene: Scene) -> Details | None:
    call, inner = scene.call, scene.inner
    if call.op.elementwise:
        return None
    if empty := next((value for value in call.operands if 0 in value.shape), None):
        return because(f"{empty.name} is empty, so this is 0 / 0", "skip empty batches, or use sum")
    if inner and inner.op.key.startswith("nll_loss") and (inner.args[1] == inner.args[4]).all():
        return because(
            f"every target is ignore_index ({inner.args[4]}), so the mean is over nothing",
            "skip such batches, or use reduction='sum' and divide by a count of at least 1",
        )
    spread = call.op.key in rows.SPREADS
    if spread and call.operands[0].raw.numel() == scene.finding.result.raw.numel():
        return because(
            "it is taken over a single element, so with Bessel's correction it is 0 / 0",
            "correction=0, or batches of more than one",
        )
    return None


def _negative_determinant(scene: Scene) -> Details | None:
    if scene.call.op.key != "logdet":
        return None
    determinant = torch.linalg.det(widen(scene.call.operands[0].data, torch.float64))[
        scene.index
    ].item()
    if not determinant < 0:
        return None
    why = f"the determinant is {number(determinant)}, and has no logarithm"
    return because(why, "torch.linalg.slogdet, or add a small multiple of the identity")


def _vanished_epsilon(scene: Scene) -> Details | None:
    """An epsilon is added in a call of its own, so it is looked for on the line and the module."""
    if not scene.numbers or 0 not in scene.numbers or scene.dtype is not torch.float16:
        return None
    line = scene.call.site.line
    source = linecache.getline(line.filename, line.lineno).partition("#")[0]
    constants = [float(text) for text in re.findall(r"\b\d+(?:\.\d*)?e-\d+\b", source)]
    for module in scene.call.site.modules[:1]:
        attributes = (
            inspect.getattr_static(module, n, None) for n in re.findall(r"self\.(\w+)", source)
        )
        constants += [each for each in attributes if isinstance(each, float)]
    lost = next((c for c in constants if vanishes(c, scene.dtype)), None)
    return vanished_epsilon(lost, scene.dtype, f"this is {scene.step}") if lost else None


def _underflowed_zero(scene: Scene) -> Details | None:
    if not scene.numbers:
        return None
    for value, maker in scene.call.makers.items():
        key = key_of_node(maker.name()) if maker else None
        if key not in _IN_LOG_SPACE:
            continue
        if element(value.data, scene.finding.result.raw.shape, scene.index) == 0:
            note = maker.metadata.get(NOTE)
            where = f" at {note.site.line.location}" if note else ""
            why = f"this is {scene.step}, and the 0 came from {key}{where}, which gives 0 only "
            return because(why + "when it underflows or is given -inf", _IN_LOG_SPACE[key])
    return None


def _pole(scene: Scene) -> Details | None:
    if not scene.numbers:
        return None
    divides = scene.call.op.key in rows.DIVISIONS
    what = "the divisor away from zero" if divides else "the operand off the pole"
    point = 0 if divides or 0 in scene.numbers else scene.numbers[-1]
    return because(f"{scene.step} is exactly infinite", margin_advice(what, point, scene.dtype))


def _undefined(scene: Scene) -> Details | None:
    if not scene.numbers:
        return None
    if not all(map(cmath.isfinite, scene.numbers)):
        advice = "select with torch.where or masked_fill before the arithmetic, not after"
    elif scene.call.op.key in rows.DIVISIONS:
        advice = margin_advice("the divisor away from zero", 0, scene.dtype)
    else:
        advice = "clamp the operand to the function's domain"
        if any(scene.call.makers.values()) and derivative_has_poles(scene.call.op.key):
            advice += ", a little inside its edge, where the derivative is infinite"
    return because(f"{scene.step} is undefined", advice)


def _infinite_operand(scene: Scene) -> Details | None:
    for value in scene.call.operands:
        if some(value.inf) and not scene.call.is_tangent:
            held = symptom(value.data[value.inf])
            advice = "remove it before this call; a mask belongs just before a softmax, as -inf"
            return because(f"{value.name} holds {held}, of which this call makes NaN", advice)
    return None


def _steep_tangent(scene: Scene) -> Details | None:
    key = scene.call.op.key
    if not (scene.call.is_tangent and scene.call.aligned and derivative_has_poles(key)):
        return None
    return because(
        f"the derivative of {key} is not finite there",
        f"keep the operand of {key} off that point, or use torchseterr.nansafe()",
    )


def _too_far(scene: Scene) -> Details | None:
    wide = scene.finding.evidence
    if not isinstance(wide, Tensor) or not wide[scene.index]:
        return None
    true, got = wide[scene.index].item(), scene.finding.result.data[scene.index].item()
    why = "in {} the result is {}, not {}".format(name_of(wide.dtype), *told_apart(true, got))
    return because(why, f"run this call in {name_of(wide.dtype)}")


def _unfit_number(scene: Scene) -> Details | None:
    given = scene.finding.evidence
    if not scene.call.op.against_a_number or not isinstance(given, int):
        return None
    dtype = scene.call.operands[0].dtype
    why = f"{given:,} does not fit the tensor, so torch wraps it around: {range_of(dtype, given)}"
    return because(why, "convert the tensor to a wider dtype first, or use a number in its range")


def _hidden_overflow(scene: Scene) -> Details | None:
    if scene.call.op.key not in rows.NORMALISATIONS or not (found := _too_far(scene)):
        return None
    why = f"the sum of squares overflowed inside the call: {found['why']}"
    return because(why, f"scale the operand down first, or {found['advice']}")


def _rounded_whole_number(scene: Scene) -> Details | None:
    whole = scene.finding.evidence
    if not isinstance(whole, int | float):
        return None
    rounded = int(torch.tensor(whole, dtype=torch.float64).to(scene.dtype))
    wider = name_of(WIDER.get(scene.dtype, scene.dtype))
    advice = f"keep positions, ids and steps in an integer dtype or in {wider}"
    advice += ", under torch.autocast(..., enabled=False)" if autocast_state() else ""
    return because(
        f"{name_of(scene.dtype)} turns {int(whole):,} into {rounded:,}, so neighbours collide",
        advice,
    )


def _unmoved(scene: Scene) -> Details | None:
    if scene.finding.symptom != UNMOVED:
        return None
    return explain_unmoved(scene.finding.result.data[scene.index].item(), scene.dtype)


def _narrow_band(scene: Scene) -> Details | None:
    source = scene.finding.evidence
    if (
        scene.call.op.kind is not Kind.CAST
        or not isinstance(source, Tensor)
        or not scene.finding.result.data.any()
    ):
        return None
    lowest, highest = extremes(source)
    step = number(spacing(highest, scene.dtype))
    why = "the values lie between {} and {}".format(*told_apart(lowest, highest))
    return because(
        f"{why}, where {name_of(scene.dtype)} has steps of {step}",
        f"keep this tensor in {name_of(source.dtype)}, or subtract its mean first",
    )


def _masked_afterwards(scene: Scene) -> Details:
    """Advice for an overflow whose elements the next statement may be about to throw away."""
    line = scene.call.site.line
    source = "".join(linecache.getline(line.filename, line.lineno + n) for n in (0, 1))
    if scene.category != "over" or not scene.call.op.elementwise or not _MASKING.search(source):
        return {}
    return {
        "advice": "if these elements are the ones masked next, mask the operand before this call"
    }


_MASKING = re.compile(r"\b(masked_fill_?|where|tri[lu]_?)\(|\* *~?\w*mask|mask\w* *\*")
_DETECTIVES: dict[str, tuple[Callable[[Scene], Details | None], ...]] = {
    "nan": (_bad_operand,),
    "inf": (_bad_operand,),
    "over": (
        _unfit_number,
        _hidden_overflow,
        _cast,
        _wraparound,
        _wider_result,
        _inner_op,
        _too_large,
    ),
    "divide": (_steep_tangent, _vanished_epsilon, _underflowed_zero, _pole, _inner_op),
    "invalid": (
        _cast,
        _steep_tangent,
        _masked_row,
        _empty_reduction,
        _negative_determinant,
        _vanished_epsilon,
        _underflowed_zero,
        _undefined,
        _infinite_operand,
        _inner_op,
    ),
    "under": (_too_far,),
    "precision": (_rounded_whole_number, _unmoved, _narrow_band, _too_far),
}
