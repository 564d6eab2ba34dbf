"""The tensors and numbers in a call's arguments and results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import coo_parts, storage_key
from . import rows
from .table import Op, Position

Args = Sequence[Any]
Kwargs = Mapping[str, Any]


_SEQUENCES, _NUMERIC = (list, tuple), (int, float, list)


def may_hold_tensors(value: object) -> bool:
    # A long list of numbers is data or a shape, and not worth a walk.
    return isinstance(value, _SEQUENCES) and (len(value) <= 8 or not isinstance(value[0], _NUMERIC))


def leaves(value: Any) -> list[Any]:
    return _flattened(value) if may_hold_tensors(value) else [value]


def _flattened(items: Iterable[object]) -> list[object]:
    found = []
    for item in items:
        if isinstance(item, _SEQUENCES):
            found += leaves(item)
        else:
            found.append(item)
    return found


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def given(args: Args, kwargs: Kwargs) -> list[Any]:
    """The leaves of all arguments but `out=`."""
    if "out" in kwargs:
        kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    return _flattened((*args, *kwargs.values()) if kwargs else args)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in _SEQUENCES and may_hold_tensors(value):
        return type(value)(map_leaves(change, item) for item in value)
    return change(value)


def map_arguments(
    change: Callable[[Any], Any], args: Args, kwargs: Kwargs
) -> tuple[list[Any], dict[str, Any]]:
    return (
        [map_leaves(change, value) for value in args],
        {key: map_leaves(change, value) for key, value in kwargs.items()},
    )


def places(args: Args, kwargs: Kwargs) -> Iterator[tuple[Position, object]]:
    """Each argument but `out=`, with its position or keyword."""
    yield from enumerate(args)
    yield from (item for item in kwargs.items() if item[0] != "out")


def operands_of(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return [leaf for leaf in given(args, kwargs) if isinstance(leaf, Tensor)]


def written_by(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    where = (0,) if kwargs.get("inplace") is True else op.writes
    written = tensors_in(kwargs["out"]) if "out" in kwargs else []
    for place in where:
        if isinstance(place, str):
            written += tensors_in(kwargs[place]) if place in kwargs else ()
        elif place < len(args):
            written += tensors_in(args[place])
    return written


def results_of(returned: Any, written: list[Tensor]) -> list[Tensor]:
    results = tensors_in(returned)
    if not written:
        return results
    seen = set(map(id, results))
    return results + [tensor for tensor in written if id(tensor) not in seen]


def cast_source(op: Op, args: Args, kwargs: Kwargs) -> tuple[Position, object]:
    position, keyword = rows.CASTS[op.key]
    if len(args) > position:
        return position, args[position]
    return next(((k, kwargs[k]) for k in (keyword, "src") if k in kwargs), (keyword, None))


def converted(op: Op, args: Args, kwargs: Kwargs) -> list[object]:
    """The operands and numbers that a move converts to its result's dtype."""
    if op.key in rows.CASTS:
        return leaves(cast_source(op, args, kwargs)[1])[:1]
    if op.key in rows.SPARSE_CONSTRUCTORS:
        position = 1 if op.key == "sparse_coo_tensor" else 2
        return [args[position] if len(args) > position else kwargs.get("values")]
    if op.key in rows.CONVERTING_FILLS:
        named = [kwargs[key] for key in ("value", "fill_value", "other") if key in kwargs]
        return [*args[1:], *named] if op.key == "where" else named or list(args[-1:])
    return [x for x in given(args, kwargs) if not isinstance(x, int)] if op.joins else []


def shares_of(
    op: Op, args: Args, kwargs: Kwargs, returned: object
) -> list[tuple[Args, Kwargs, object]]:
    """What gets a verdict of its own: the call, or each tensor's share of a foreach call."""
    return list(split_foreach(args, kwargs, returned)) if op.foreach else [(args, kwargs, returned)]


def split_foreach(args: Args, kwargs: Kwargs, returned: Any) -> Iterator[tuple[Args, Kwargs, Any]]:
    """A foreach call as one call for each tensor."""
    for index in range(len(args[0] if args else kwargs["self"])):

        def pick(value: object, index: int = index) -> object:
            return [value[index]] if isinstance(value, list | tuple) else value

        yield list(map(pick, args)), {k: pick(v) for k, v in kwargs.items()}, pick(returned)


def region_of(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """For a call that touches a small part of its first operand, an index that picks that part.

    `None` for any other call. With it, checking costs what the call does, however large the table.
    """
    if len(args) < 2 or not op.repeatable or op.foreach or "out" in kwargs:
        return None
    table, others = args[0], operands_of(args[1:], kwargs)
    if not (isinstance(table, Tensor) and (op.writes or op.key in rows.LOOK_UPS)):
        return None
    if op.key == "add" and others and others[0].is_sparse:
        return tuple(coo_parts(others[0])[0])
    form = rows.INDEXED.get(op.key)
    if not form or 8 * sum(each.numel() for each in others) > table.numel() or not table.dim():
        return None
    index = (
        args[1] if form in ("subscript", "flat") else args[2] if len(args) > 2 else kwargs["index"]
    )
    # A boolean index is read whole anyway, and one that views the table changes with it.
    if any(
        t.dtype in (torch.bool, torch.uint8) or storage_key(t) == storage_key(table)
        for t in tensors_in(index)
    ):
        return None
    if form == "subscript":
        is_list = op.key in ("index", "index_put")
        return (
            tuple(slice(None) if each is None else each for each in index)
            if is_list
            else (index,)
            if index is None
            else index
        )
    if form == "flat":
        return torch.unravel_index(index % table.numel(), table.shape)
    dim = args[1] % table.dim()
    if form == "rows":
        return (*[slice(None)] * dim, index)
    grids = torch.meshgrid(
        [torch.arange(n, device=index.device) for n in index.shape], indexing="ij"
    )
    return (*grids[:dim], index, *grids[dim + 1 :])
