"""One `Op` per torch function, filled from schemas, tags and `rows`, and cached."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Any

import torch

from .._torch_private import HigherOrderOperator, schemas
from . import rows
from .limits import is_inexact
from .names import canonical, display_name, is_torch_function, namespace, raw_name


class Kind(Enum):
    INERT = auto()
    FRESH = auto()
    UNINITIALISED = auto()
    VIEW = auto()
    MOVE = auto()
    FILL = auto()
    CAST = auto()
    TEST = auto()
    PICK = auto()
    READ = auto()
    SPARSE = auto()
    COLLECTIVE = auto()
    BACKWARD = auto()
    ARITHMETIC = auto()


# How the mode treats a call when nothing is special: plain numbers, for the hot path.
# They are in order of need: from NOTE on a call gets a note, and from FILL on, a glance.
PASS, PASS_UNLESS_MARKED, NOTE, JOIN, CONVERT, FILL, SCREEN, RESOLVE, IN_FULL = range(9)

_LANES = {
    Kind.INERT: PASS,
    Kind.FRESH: PASS_UNLESS_MARKED,
    Kind.VIEW: PASS_UNLESS_MARKED,
    Kind.TEST: PASS_UNLESS_MARKED,
    Kind.READ: PASS_UNLESS_MARKED,
    Kind.MOVE: NOTE,
    Kind.PICK: NOTE,
    Kind.FILL: FILL,
    Kind.CAST: FILL,
    Kind.ARITHMETIC: SCREEN,
}

Place = int | str  # an argument's position or keyword


@dataclass(frozen=True, eq=False)
class Op:
    func: Any
    key: str
    kind: Kind
    #: The arguments that the call changes, besides `out=`.
    writes: tuple[Place, ...] = ()
    elementwise: bool = False
    foreach: bool = False
    #: torch's own, so running it again runs no user code.
    repeatable: bool = False
    #: Its arguments decide what it is: see `resolve`.
    variable: bool = False
    lane: int = field(init=False)
    joins: bool = field(init=False)
    #: Its backward cannot spoil a gradient, so nothing will ask for its site.
    quiet: bool = field(init=False)

    def __post_init__(self) -> None:
        lane = _LANES.get(self.kind, IN_FULL)
        if self.kind is Kind.CAST and rows.CASTS[self.key] == (0, "input") and self.repeatable:
            lane = CONVERT
        if self.key in rows.JOINS and lane == NOTE:
            lane = JOIN
        if self.key == "backward" and self.kind is Kind.BACKWARD:  # which the engine's patch sees
            lane = PASS_UNLESS_MARKED
        if self.foreach or (self.writes and lane > PASS_UNLESS_MARKED):
            lane = IN_FULL
        object.__setattr__(self, "lane", RESOLVE if self.variable else lane)
        object.__setattr__(self, "joins", self.key in rows.JOINS)
        quiet = self.key in rows.QUIET_NODES and self.key != "neg"  # which ends many a loss
        object.__setattr__(self, "quiet", quiet or self.kind is Kind.VIEW)

    @cached_property
    def name(self) -> str:
        return display_name(self.func)

    @cached_property
    def may_draw(self) -> bool:
        """False only if torch knows the op, and says that it draws no random numbers."""
        overloads = _overloads(raw_name(self.func).strip("_")) or _overloads(self.key)
        seeded = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
        return seeded or not overloads or self.key.startswith("fractional_max_pool")

    @property
    def is_reflected(self) -> bool:
        return raw_name(self.func) in _REFLECTED

    def lends_only(self, place: Place, kwargs: Mapping[str, Any]) -> bool:
        """Whether an operand lends just its shape or dtype, so that its values do not matter."""
        if self.key == "to" or self.key.endswith("_as"):
            return place in (1, "other", "tensor")
        ignored = self.key in rows.PRODUCTS and kwargs.get("beta") == 0
        template = self.key.endswith("_like") or self.key.partition("_")[0] == "new"
        return (ignored or template) and place in (0, "input")

    @property
    def is_loss(self) -> bool:
        return self.key.endswith("_loss") or self.key in rows.LOSSES

    def can_wrap(self, dtypes: Iterable[torch.dtype], kwargs: Mapping[str, Any]) -> bool:
        """Whether an integer result comes from integer arithmetic, and is not an index."""
        if self.key in rows.NEVER_WRAP or self.key in rows.DRAWS or not self.repeatable:
            return False
        return kwargs.get("dtype") is not None or not any(map(is_inexact, dtypes))

    def resolve(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Op":
        """The op that a `variable` function is in this call."""
        if self.key in rows.RUNNING_STATISTICS:
            functional = len(args) < 5
            flag = kwargs.get("training", kwargs.get("use_input_stats")) if functional else args[5]
            places = (1, 2, "running_mean", "running_var") if functional else (3, 4)
            return _variant(self, writes=places) if flag else _variant(self)
        if self.key in ("interpolate", "upsample"):
            nearest = str(kwargs.get("mode", "nearest")).startswith("nearest")
            return _variant(self, kind=Kind.MOVE) if nearest else _variant(self)
        if self.key in ("max", "min"):
            if not isinstance(args[1] if len(args) > 1 else kwargs.get("other"), torch.Tensor):
                return _variant(self)
            return _variant(self, key=self.key + "imum", kind=Kind.ARITHMETIC, elementwise=True)
        if self.key == "scatter":
            computes = "reduce" in kwargs
        else:
            computes = bool(kwargs.get("accumulate") or (len(args) > 3 and args[3]))
        return _variant(self, kind=Kind.ARITHMETIC) if computes else _variant(self)


_VARIABLE = {"max", "min", "scatter", "index_put", "put", "interpolate", "upsample"}
_VARIABLE |= rows.RUNNING_STATISTICS
_AUGMENTED = {f"__i{op}__" for op in "add sub mul div truediv floordiv mod pow".split()}
_AUGMENTED |= {f"__i{op}__" for op in "and or xor lshift rshift".split()} | {"__setitem__"}
_REFLECTED = {f"__r{op}__" for op in "sub div truediv floordiv mod pow".split()} | {"rsub"}
_MAX_CACHED = 20_000  # libraries can pass a new closure with every call

OPS: dict[Any, Op] = {}


def describe(func: Any) -> Op:
    try:
        return OPS[func]
    except KeyError:
        op = _describe(func)
        if len(OPS) < _MAX_CACHED:
            OPS[func] = op
        return op
    except TypeError:  # unhashable
        return _describe(func)


@lru_cache(_MAX_CACHED)
def _variant(op: Op, **changes: Any) -> Op:
    return replace(op, variable=False, **changes)


def _describe(func: Any) -> Op:
    raw, library = raw_name(func), namespace(func)
    key = canonical(raw)
    if raw in ("__get__", "__set__", "__delete__"):
        return Op(func, key, Kind.INERT)
    if "c10d" in (library or str(getattr(func, "__module__", ""))):
        return Op(func, key, Kind.COLLECTIVE)
    own = library in ("aten", "profiler", "fsdp") if library else is_torch_function(func)
    if not own or isinstance(func, HigherOrderOperator):
        return Op(func, key, Kind.ARITHMETIC, _written(func))
    kind = _kind(raw, key)
    in_place = raw in _AUGMENTED or (raw.endswith("_") and not raw.endswith("__"))
    writes = _written(func if library else getattr(torch.ops.aten, raw, None))
    writes += rows.UNDECLARED_WRITES.get(key, ())
    if in_place and kind is not Kind.VIEW:
        writes = tuple(dict.fromkeys((0, "input", "tensor", *writes)))
    home = str(getattr(func, "__module__", ""))
    foreach = raw.startswith("_foreach_") or home.startswith("torch.foreach")
    return Op(
        func,
        key,
        kind,
        writes,
        elementwise=kind is Kind.ARITHMETIC and is_elementwise(key),
        foreach=foreach,
        repeatable=library != "fsdp",
        variable=key in _VARIABLE and not foreach,
    )


def _kind(raw: str, key: str) -> Kind:
    if raw in rows.READS:
        return Kind.READ
    if raw == "__rand__":
        return Kind.TEST
    if key in ("backward", "grad"):
        return Kind.BACKWARD
    for kind, keys in (
        (Kind.TEST, rows.TESTS),
        (Kind.INERT, rows.INERT),
        (Kind.FRESH, rows.FRESH),
        (Kind.UNINITIALISED, rows.UNINITIALISED),
        (Kind.CAST, rows.CASTS),
        (Kind.FILL, rows.FILLS),
        (Kind.MOVE, rows.MOVES),
        (Kind.PICK, rows.PICKS),
        (Kind.SPARSE, rows.SPARSE_CONSTRUCTORS),
        (Kind.VIEW, rows.VIEWS),
    ):
        if key in keys:
            return kind
    if key.startswith(("is_", "sym_", "get_", "set_")):
        return Kind.INERT
    if key != "coalesce" and any(overload.is_view for overload in _overloads(key)):
        return Kind.VIEW
    if key.endswith("_copy") and _kind("", key.removesuffix("_copy")) in (Kind.VIEW, Kind.MOVE):
        return Kind.MOVE
    return Kind.ARITHMETIC


def is_elementwise(key: str) -> bool:
    overloads = _overloads(key) + _overloads(f"special_{key}")
    return key in rows.ELEMENTWISE or any(torch.Tag.pointwise in each.tags for each in overloads)


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, each) for each in packet.overloads()] if namespace(packet) else []  # type: ignore[union-attr]


def _written(operator: object) -> tuple[Place, ...]:
    """The arguments that the schema marks as written, in every overload."""
    per_schema = [
        {
            place
            for position, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write and not argument.is_out
            for place in (position, argument.name)
        }
        for schema in schemas(operator)
    ]
    return tuple(set.intersection(*per_schema)) if per_schema else ()
