"""Turns a real call's tensors into the `Value`s that a verdict works on."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy
import torch
from torch import Tensor

from .._core.call import Call
from .._core.contents import is_plain
from .._core.value import Value
from .._ops.arguments import (
    Args,
    Kwargs,
    cast_source,
    given,
    leaves,
    map_leaves,
    operands_of,
    written_by,
)
from .._ops.names import namespace, raw_name
from .._ops.table import Kind, Op, Position
from .._policy.settings import Policy
from .._site.site import Site
from .._torch_private import schemas, storage_key, unwrap_transforms, view_base
from .saving import Overwritten


def prepare(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    results: list[Tensor],
    overwritten: Overwritten,
    policy: Policy,
    site: Site,
    recorded: bool = False,
) -> Call:
    tensors, written = operands_of(args, kwargs), written_by(op, args, kwargs)
    made: dict[Value, Tensor] = {}

    def operand(leaf: Any, name: str, position: Position) -> Any:
        if not isinstance(leaf, Tensor) or not (
            value := overwritten.value_of(leaf, name, position, old=True)
        ):
            return leaf
        if op.draws_in_place and any(leaf is tensor for tensor in written):
            value.stand_in, value.raw = True, value.raw.new_ones(()).expand_as(value.raw)
            value.home = value.raw
        made[value] = leaf
        return value

    new_args, new_kwargs = with_values(op, *with_source_tensor(op, args, kwargs), operand)
    storages = {storage_key(value.home) for value in made}
    outputs, views = [], []
    for position, tensor in enumerate(results):
        is_written = any(tensor is each for each in written)
        name = next((v.name for v, t in made.items() if t is tensor and position), "result")
        value = overwritten.value_of(tensor, name, position)
        if value and (is_written or storage_key(value.home) not in storages):
            outputs.append(value)
            made[value] = tensor
        elif value:
            views.append(value)

    plain = all(map(is_plain, tensors + results))
    made = {v: t for v, t in made.items() if v in outputs or not op.lends_only(v.position, kwargs)}
    aligned = op.keeps_places and bool(outputs) and (plain or _align(made, outputs[0]))
    others = given(new_args, new_kwargs)
    repeatable = (
        op.repeatable
        and (plain or aligned)
        and not any(isinstance(x, Tensor) or (callable(x) and x is not Ellipsis) for x in others)
        and not any(value.stand_in for value in made)
    )
    call = Call(op, new_args, new_kwargs, outputs, policy, site, aligned, repeatable, views)
    if recorded:
        call.recorded, call.makers = True, {value: made[value].grad_fn for value in call.operands}
    call.updates_parameter = any(
        t.requires_grad and view_base(t) is None and t.is_leaf for t in written
    )
    return call


def with_values(
    op: Op, args: Args, kwargs: Kwargs, operand: Callable[[object, str, Position], object]
) -> tuple[Args, Kwargs]:
    """The arguments but `out=`, with each leaf passed through `operand(leaf, name, place)`."""

    def convert(place: Position, argument: object) -> object:
        name = place if isinstance(place, str) else _parameter_name(op, place)
        return map_leaves(lambda leaf: operand(leaf, name, place), argument)

    return (
        [convert(position, argument) for position, argument in enumerate(args)],
        {key: convert(key, argument) for key, argument in kwargs.items() if key != "out"},
    )


def with_source_tensor(op: Op, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Makes a tensor, with nothing rounded, of the Python data that a cast was given."""
    if op.kind is not Kind.CAST or op.foreach:
        return args, kwargs
    place, source = cast_source(op, args, kwargs)
    if isinstance(source, Tensor) or any(isinstance(leaf, Tensor) for leaf in leaves(source)):
        return args, kwargs
    try:
        tensor = torch.from_numpy(numpy.array(source))
    except (TypeError, ValueError, RuntimeError):  # not numbers that numpy and torch share
        return args, kwargs
    if isinstance(place, str):
        return args, {**kwargs, place: tensor}
    return [*args[:place], tensor, *args[place + 1 :]], kwargs


def _align(made: dict[Value, Tensor], result: Value) -> bool:
    """Lines up the contents of batched, sparse and wrapped tensors, if that can be done."""
    levels = unwrap_transforms(made[result])[1]
    if levels:
        for value, tensor in made.items():
            own = unwrap_transforms(tensor)[1]
            batch = dict(zip(own, value.raw.shape, strict=False))
            padding = [1] * (result.raw.dim() - len(levels) - tensor.dim())
            shape = [batch.get(level, 1) for level in levels] + padding
            value.raw = value.raw.reshape((*shape, *value.raw.shape[len(own) :]))
    if sum(tensor.layout not in (torch.strided, torch.jagged) for tensor in made.values()) > 2:
        return False  # two sparse operands need not have the same pattern
    try:  # numpy's, because torch's imports sympy, and a fork in the middle of an import can hang
        return numpy.broadcast_shapes(*(value.raw.shape for value in made)) == result.raw.shape
    except ValueError:
        return False


def _parameter_name(op: Op, position: int) -> str:
    names = _parameter_names(op.func) if op.repeatable or namespace(op.func) else []
    name = names[position] if position < len(names) else ("self", f"arg {position}")[position > 0]
    return "input" if name == "self" else name


@cache
def _parameter_names(func: object) -> list[str]:
    if inspect.isfunction(func) and not raw_name(func).startswith("pow"):
        parameters = inspect.signature(func).parameters.values()
        return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    operator = func if namespace(func) else getattr(torch.ops.aten, raw_name(func), None)
    with_tensors = [s for s in schemas(operator) if "Tensor" in str(s.arguments[:2] and s)]
    return [each.name for each in with_tensors[0].arguments] if with_tensors else []
