"""Forward-mode AD: a call's tangent is judged as a result of the operands and their tangents."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from .._core import holds, marks
from .._core.origins import Fault
from .._core.screens import is_finite
from .._nansafe.tangents import tangent_of
from .._ops import rows
from .._ops.arguments import Args, Kwargs, map_leaves, operands_of
from .._ops.table import Kind, Op
from .._policy.settings import Policy
from .._site.site import here
from .._torch_private import unobserved
from .following import used_by
from .prepare import prepare
from .saving import Overwritten
from .verdict import judge


class Duals:
    def __init__(self, op: Op, args: Args, kwargs: Kwargs, written: list[Tensor]) -> None:
        def preserved(leaf: Any) -> Any:
            overwritten = op.kind is Kind.ARITHMETIC and any(leaf is each for each in written)
            return leaf.clone() if overwritten else leaf

        self.op, self.kwargs = op, kwargs
        self.args = [map_leaves(preserved, arg) for arg in args]

    def judge(self, results: list[Tensor], policy: Policy) -> list[Fault]:
        primals = operands_of(self.args, self.kwargs)
        given = [each for each in map(tangent_of, primals) if each is not None]
        marked = bool(marks.MARKED) and marks.any_marked(given)
        due: list[Fault] = []
        if marked:
            with unobserved():
                if self.op.key in rows.GIVING_TANGENTS or not policy.nansafe:
                    due += holds.release(used_by(self.op, given, {}, policy, here()))
        if self.op.kind not in (Kind.ARITHMETIC, Kind.MOVE, Kind.FILL, Kind.CAST, Kind.VIEW):
            return due
        op = replace(self.op, repeatable=False, writes=(), foreach=False)
        op = replace(op, kind=Kind.MOVE) if op.kind in (Kind.CAST, Kind.FILL) else op
        for result in results:
            tangent = tangent_of(result)
            if tangent is None or (not marked and is_finite(tangent)):
                continue
            site, operands = here(), {"input": primals, "tangent": given}
            if op.elementwise and not is_finite(result):  # whose own fault explains its tangent
                operands["input"] = [*primals, result]
            with unobserved():
                call = prepare(op, (), operands, [tangent], Overwritten(op, (), {}), policy, site)
                call.is_tangent = True
                due += judge(call, {}).due
        return due
