"""A finished call, as the judge sees it, and how to run it again without a trace."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import rows
from .._ops.arguments import Args, Kwargs, given, map_arguments, results_of, written_by
from .._ops.limits import WIDER
from .._ops.table import Op
from .._policy.settings import Policy
from .._site.site import Site
from .marks import Marks
from .masks import some
from .value import Value


@dataclass
class Call:
    op: Op
    #: With a `Value` for each tensor that has contents.
    args: Args
    kwargs: Kwargs
    #: Each one's `place` is its position among all the call's results.
    results: list[Value]
    policy: Policy
    site: Site
    #: Operands and results line up element by element.
    aligned: bool = False
    repeatable: bool = False
    #: Results that only view an operand. They were not computed, and get no marks of their own.
    views: list[Value] = field(default_factory=list)
    in_backward: bool = False
    #: Backward is already following a bad gradient, which this call may have met unmarked.
    follows_gradient: bool = False
    #: Autograd was recording, as it does when a checkpoint is recomputed.
    recorded: bool = False
    updates_parameter: bool = False
    #: The autograd nodes that made the operands, as evidence for `why`.
    makers: dict[Value, Any] = field(default_factory=dict)
    #: What deferred checking worked out on the device: whether a pole or a wraparound was met.
    flags: dict[str, bool] | None = None
    #: A collective ran inside the call, so its result can hold another rank's values.
    communicated: bool = False
    is_tangent: bool = False

    @cached_property
    def inputs(self) -> list[Any]:
        """Tensors and numbers in the order of the maths: `2 / x` arrives as `x.__rdiv__(2)`."""
        found = [x for x in given(self.args, self.kwargs) if self._is_input(x)]
        return found[::-1] if self.op.is_reflected else found

    @cached_property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if isinstance(value, Value)]

    def _is_input(self, leaf: Any) -> bool:
        if isinstance(leaf, Value):
            return not self.op.lends_only(leaf.place, self.kwargs)
        return isinstance(leaf, int | float | complex)

    def multiplies(self, value: Value) -> bool:
        """Whether the operand is a factor of a matrix product or a convolution."""
        return len(self.operands) > 1 and value.place in rows.PRODUCTS.get(self.op.key, ())

    def rerun(
        self,
        change: Callable[[Any], Any] = lambda value: value.raw,
        dtypes: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
        around: AbstractContextManager[Any] | None = None,
        **extra: Any,
    ) -> list[Tensor] | None:
        """The results on copies of `change(operand)`; `None` if the call cannot run that way."""
        if not self.repeatable:
            return None

        def substitute(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return change(leaf).clone() if self.mutates else change(leaf)
            if isinstance(leaf, torch.Generator):
                return leaf.clone_state()
            return dtypes(leaf) if isinstance(leaf, torch.dtype) else leaf

        try:
            with traceless(self.results[0].raw.device if self.op.may_draw else None):
                args, kwargs = map_arguments(substitute, self.args, self.kwargs)
                kwargs |= extra
                with around or nullcontext():
                    returned = self.op.func(*args, **kwargs)
                return results_of(returned, written_by(self.op, args, kwargs))
        except Exception:  # the op refuses these values or dtypes: there is no evidence, no more
            return None

    @property
    def mutates(self) -> bool:
        # Also those that write unasked, as `embedding` does with `max_norm`.
        return bool(self.op.writes or self.kwargs.get("inplace") or self.kwargs.get("max_norm"))

    def widened(
        self, result: Value, change: Callable[[Value, Tensor], Tensor] = lambda _, wide: wide
    ) -> Tensor | None:
        """`result` again, computed in the next wider dtype."""
        wide = WIDER.get(result.dtype)
        if wide is None:
            return None

        def widen(dtype: torch.dtype) -> torch.dtype:
            if dtype not in WIDER:
                return dtype
            return torch.promote_types(dtype, wide.to_real())

        again = self.rerun(
            lambda value: change(value, value.raw.to(widen(value.dtype))),
            widen,
            torch.autocast(result.raw.device.type, enabled=False),
        )
        found = pick(again, result)
        return found if found is not None and found.dtype is not result.dtype else None


class Finding(NamedTuple):
    category: str
    result: Value
    mask: Tensor
    #: What the elements hold, if that is not just NaN or inf.
    symptom: str | None = None
    #: What the explanation will need and the rule already has.
    evidence: Any = None


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    #: What each result takes over from the operands.
    inherited: dict[Value, Marks] = field(default_factory=dict)

    def find(self, category: str, result: Value, mask: Tensor, *details: Any) -> None:
        if some(mask):
            self.findings.append(Finding(category, result, mask.expand_as(result.raw), *details))

    def marks_on(self, result: Value) -> Marks:
        return self.inherited.setdefault(result, {})


def pick(results: list[Tensor] | None, result: Value) -> Tensor | None:
    """The counterpart of `result` among the results of a rerun."""
    if results is None or not isinstance(result.place, int) or result.place >= len(results):
        return None
    again = results[result.place]
    return again if again.layout is torch.strided and again.shape == result.raw.shape else None


_SILENCE = ("ignore", None, Warning, re.compile(r"torch(seterr)?\b"), 0)


@contextmanager
def traceless(drawing_on: torch.device | None = None) -> Iterator[None]:
    """Repeats none of torch's warnings, and leaves a device's random stream as it was.

    Rewinding a stream would also rewind other threads' draws, so it is done only if need be.
    """
    # `catch_warnings` would make Python forget which warnings it has already shown.
    filters: Any = warnings.filters
    filters.insert(0, _SILENCE)
    try:
        with ExitStack() as stack:
            if drawing_on:
                devices = [] if drawing_on.type == "cpu" else [drawing_on]
                stack.enter_context(torch.random.fork_rng(devices, device_type=drawing_on.type))
            stack.enter_context(torch.inference_mode(False))  # or composites hide their parts
            stack.enter_context(torch.no_grad())
            yield
    finally:
        filters.remove(_SILENCE)
