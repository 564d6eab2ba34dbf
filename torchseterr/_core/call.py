"""A finished call, as the judge sees it, and how to run it again without a trace."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._cached import cached
from .._ops.arguments import Args, Kwargs, given, map_arguments, map_leaves, results_of, written_by
from .._ops.limits import WIDER
from .._ops.table import Op
from .._policy.settings import Policy
from .._site.site import Site
from . import parts
from .contents import device_for, widen
from .marks import Marks
from .microscope import Inner, Microscope, PrivateDraws, traceless
from .origins import Fault, Origin
from .parts import some
from .value import Value


class Backward(Protocol):
    """What a call that is made during backward needs of the pass."""

    @property
    def origin_of_bad_gradients(self) -> Origin | None: ...
    def adopt_thread(self) -> None: ...
    def follow(self, origins: list[Origin]) -> None: ...
    def deliver(self, origins: Sequence[Origin]) -> list[Fault]: ...


@dataclass
class Call:
    op: Op
    #: With a `Value` for each tensor that has contents.
    args: Args
    kwargs: Kwargs
    #: Each one's `position` is its place among all the call's results.
    results: list[Value]
    policy: Policy
    site: Site
    #: Operands and results line up element by element.
    aligned: bool = False
    repeatable: bool = False
    #: Results that only view an operand. They were not computed, and get no marks of their own.
    views: list[Value] = field(default_factory=list)
    in_backward: bool = False
    #: Backward may be following a bad gradient, which this call then meets with no mark.
    origin_of_bad_gradients: Origin | None = None
    #: Autograd was recording, as it does when a checkpoint is recomputed.
    recorded: bool = False
    updates_parameter: bool = False
    #: The autograd nodes that made the operands, as evidence for `why`.
    makers: dict[Value, Any] = field(default_factory=dict)
    #: A collective ran inside the call, so its result can hold another rank's values.
    communicated: bool = False
    is_tangent: bool = False
    #: Its operands suggest a fault that leaves the results finite.
    hides_a_fault: bool = False
    #: For a part of a large call: that call. See `_forward/splitting.py`.
    whole: "Call | None" = None

    @cached
    def inputs(self) -> list[Any]:
        """Tensors and numbers in the order of the maths: `2 / x` arrives as `x.__rdiv__(2)`."""
        found = [x for x in given(self.args, self.kwargs) if self._is_input(x)]
        return found[::-1] if self.op.is_reflected else found

    @cached
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if isinstance(value, Value)]

    def _is_input(self, leaf: Any) -> bool:
        if isinstance(leaf, Value):
            return not self.op.lends_only(leaf.position, self.kwargs)
        return isinstance(leaf, int | float | complex)

    def multiplies(self, value: Value) -> bool:
        """Whether the operand is a factor of a matrix product or a convolution."""
        return len(self.operands) > 1 and value.position in self.op.factors

    def with_values(self, change: Callable[[Value], Value], results: list[Value]) -> "Call":
        """The same call, on `change(operand)` for each operand."""
        changed: dict[Value, Value] = {}

        def substitute(leaf: Any) -> Any:
            return changed.setdefault(leaf, change(leaf)) if isinstance(leaf, Value) else leaf

        args, kwargs = map_arguments(substitute, self.args, self.kwargs)
        makers = {changed[value]: node for value, node in self.makers.items()}
        return replace(self, args=args, kwargs=kwargs, results=results, makers=makers, whole=self)

    @cached
    def inner(self) -> Inner | None:
        """The op inside the call that made its bad values, if running it again shows one."""
        if not self.repeatable:
            return self.whole.inner if self.whole else None
        microscope = Microscope()
        self.rerun(around=microscope)
        return microscope.birth()

    def rerun(
        self,
        change: Callable[[Value], Tensor] | None = None,
        dtypes: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
        around: AbstractContextManager[Any] | None = None,
        device: torch.device | None = None,
        **extra: Any,
    ) -> list[Tensor] | None:
        """The results on copies of `change(operand)`; `None` if the call cannot run that way.

        `device` is where to run, if that is not where the operands are.
        """
        if not self.repeatable:
            return None

        def substitute(leaf: Any) -> Any:
            if isinstance(leaf, torch.Generator):
                return leaf.clone_state()
            if not isinstance(leaf, Value):
                return dtypes(leaf) if isinstance(leaf, torch.dtype) else leaf
            numbers = change(leaf) if change else leaf.raw
            if leaf.region is not None:  # the call reads no other element, so none is written
                table = numbers.new_empty(leaf.home.shape)
                table[map_leaves(partial(_moved, numbers.device), leaf.region)] = numbers
                return table
            numbers = _moved(device, numbers)
            return numbers.clone() if self.op.mutates(self.kwargs) else numbers

        if device and "device" in self.kwargs:
            extra["device"] = device
        try:
            with traceless(), PrivateDraws() if self.op.may_draw else nullcontext():
                args, kwargs = map_arguments(substitute, self.args, self.kwargs)
                kwargs |= extra
                with around or nullcontext():
                    returned = self.op.func(*args, **kwargs)
                return results_of(returned, written_by(self.op, args, kwargs))
        except Exception:  # the op refuses these values or dtypes, so the rerun proves nothing
            return None

    def rerun_wide(
        self,
        result: Value,
        dtype: torch.dtype,
        change: Callable[[Value], Tensor],
        dtypes: Callable[[torch.dtype], torch.dtype],
        /,
        **extra: Any,
    ) -> Tensor | None:
        """`result` again, with operands and arguments that `change` and `dtypes` have widened."""
        own = result.raw.device
        device = device_for(dtype, own)
        plain = torch.autocast(device.type, enabled=False)
        again = self.rerun(change, dtypes, plain, None if device == own else device, **extra)
        return pick(again, result)

    def widened(
        self, result: Value, change: Callable[[Value, Tensor], Tensor] = lambda _, wide: wide
    ) -> Tensor | None:
        """`result` again, computed in the next wider dtype. It may be on the host."""
        wide = WIDER.get(result.dtype)
        if wide is None:
            return None

        def wider(dtype: torch.dtype) -> torch.dtype:
            return torch.promote_types(dtype, wide.to_real()) if dtype in WIDER else dtype

        found = self.rerun_wide(
            result, wide, lambda v: change(v, widen(v.raw, wider(v.dtype))), wider
        )
        return found if found is not None and found.dtype is not result.dtype else None

    @property
    def has_room_to_widen(self) -> bool:
        """Whether wider copies of the operands are modest, or no more than the largest tensor."""
        whole = self.whole or self
        largest = max(value.raw.nbytes for value in (*whole.operands, *whole.results))
        return 2 * sum(value.raw.nbytes for value in self.operands) <= max(
            largest, 64 * parts.LARGE
        )


def _moved(device: torch.device | None, leaf: Any) -> Any:
    return leaf.to(device) if device and isinstance(leaf, Tensor) else leaf


Evidence = Inner | Tensor | complex | None


class Finding(NamedTuple):
    category: str
    result: Value
    mask: Tensor
    #: What the elements hold, if that is not just NaN or inf.
    symptom: str | None = None
    #: What the explanation will need and the rule already has: the inner op that failed, the
    #: result in a wider dtype, or the number that did not fit.
    evidence: Evidence = None


@dataclass
class Verdict:
    """What the rules have found in a call."""

    findings: list[Finding] = field(default_factory=list)
    #: What each result takes over from the operands.
    inherited: dict[Value, Marks] = field(default_factory=dict)

    def find(
        self,
        category: str,
        result: Value,
        mask: Tensor,
        symptom: str | None = None,
        evidence: Evidence = None,
    ) -> None:
        if some(mask):
            mask = mask.to(result.raw.device).expand_as(result.raw)
            self.findings.append(Finding(category, result, mask, symptom, evidence))

    def marks_on(self, result: Value) -> Marks:
        return self.inherited.setdefault(result, {})


def pick(results: list[Tensor] | None, result: Value) -> Tensor | None:
    """The counterpart of `result` among the results of a rerun."""
    if results is None or not isinstance(result.position, int) or result.position >= len(results):
        return None
    again = results[result.position]
    if result.region is not None and again.shape == result.home.shape:
        again = again[map_leaves(partial(_moved, again.device), result.region)]
    return again if again.layout is torch.strided and again.shape == result.raw.shape else None
