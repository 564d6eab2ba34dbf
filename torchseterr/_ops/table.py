"""One `Op` per torch function, filled from schemas, tags and `rows`, and cached."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch

from .._cached import cached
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


Position = int | str  # an argument's position or keyword


@dataclass(frozen=True, eq=False)
class Op:
    func: Any
    key: str
    kind: Kind
    #: The arguments that the call changes, besides `out=`.
    writes: tuple[Position, ...] = ()
    elementwise: bool = False
    foreach: bool = False
    #: torch's own, so running it again runs no user code.
    repeatable: bool = False
    #: Its arguments decide what it is: see `resolve`.
    variable: bool = False

    # What the mode's short path asks of every call, worked out once.
    #: It never looks at a value.
    inert: bool = field(init=False)
    #: It makes no value, so it matters only if it meets a mark.
    idle: bool = field(init=False)
    #: Something must be looked at before it runs, or it has a verdict of its own kind.
    special: bool = field(init=False)
    #: Its result holds only elements of its operands, unconverted, and needs no screen.
    only_copies: bool = field(init=False)
    #: It gives all its operands one dtype.
    joins: bool = field(init=False)
    #: It is a cast of its first operand, which it returns if there is nothing to do.
    converts: bool = field(init=False)
    #: Its backward cannot spoil a gradient, so nothing will ask for its site.
    quiet: bool = field(init=False)

    #: It may turn a Python number into its integer tensor's dtype.
    against_a_number: bool = field(init=False)
    #: It can have a fault that only its operands give away.
    can_hide: bool = field(init=False)

    def __post_init__(self) -> None:
        kind, key = self.kind, self.key
        idle = kind in (Kind.INERT, Kind.FRESH, Kind.VIEW, Kind.TEST, Kind.READ)
        idle = idle or (kind is Kind.BACKWARD and key == "backward")  # the engine's patch sees it
        plain = kind in (Kind.MOVE, Kind.PICK, Kind.FILL, Kind.CAST, Kind.ARITHMETIC)
        facts = {
            "inert": kind is Kind.INERT and key not in rows.EXPOSING,
            "can_hide": any(
                key in row for row in (rows.NORMALISATIONS, rows.RANKING, rows.AGAINST_A_NUMBER)
            ),
            "against_a_number": key in rows.AGAINST_A_NUMBER and not self.foreach,
            "idle": idle and not self.foreach,
            "special": not plain or self.foreach or bool(self.writes),
            "only_copies": kind in (Kind.MOVE, Kind.PICK) and key not in rows.JOINS,
            "joins": key in rows.JOINS,
            "converts": kind is Kind.CAST and rows.CASTS[key] == (0, "input") and self.repeatable,
            # A negation ends many a loss, whose site a report needs.
            "quiet": (key in rows.QUIET_NODES and key != "neg") or kind is Kind.VIEW,
        }
        for name, fact in facts.items():
            object.__setattr__(self, name, fact)

    @cached
    def name(self) -> str:
        return display_name(self.func)

    @cached
    def may_draw(self) -> bool:
        """False only if torch knows the op, and says that it draws no random numbers."""
        overloads = _overloads(raw_name(self.func).strip("_")) or _overloads(self.key)
        seeded = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
        return seeded or not overloads or self.key.startswith("fractional_max_pool")

    @property
    def is_reflected(self) -> bool:
        return raw_name(self.func) in _REFLECTED

    def lends_only(self, place: Position, kwargs: Mapping[str, Any]) -> bool:
        """Whether an operand lends just its shape or dtype, so that its values do not matter."""
        if self.key == "to" or self.key.endswith("_as"):
            return place in (1, "other", "tensor")
        ignored = self.key in rows.PRODUCTS and kwargs.get("beta") == 0
        template = self.key.endswith("_like") or self.key.partition("_")[0] == "new"
        return (ignored or template) and place in (0, "input")

    @property
    def is_loss(self) -> bool:
        return self.key.endswith("_loss") or self.key in rows.LOSSES

    @property
    def is_sampler(self) -> bool:
        return self.key in rows.SAMPLERS

    @property
    def keeps_places(self) -> bool:
        """Whether each element of the result comes from the operands' elements in its place."""
        return self.elementwise or (self.kind is Kind.CAST and not self.writes)

    @property
    def takes_bounds(self) -> bool:
        return self.key in rows.BOUNDED

    @property
    def skips_nan(self) -> bool:
        return self.key in rows.NAN_AWARE

    @property
    def draws_in_place(self) -> bool:
        """Whether it overwrites its first operand with random numbers."""
        return self.key in rows.DRAWS and bool(self.writes)

    @property
    def is_logarithm(self) -> bool:
        """Whether a -inf from it is a log-probability of zero."""
        return self.key in rows.LOGARITHMS

    @property
    def quantizes(self) -> bool:
        return self.kind is Kind.CAST and self.key.startswith("quantize")

    @property
    def factors(self) -> tuple[Position, ...]:
        """The operands that a matrix product or a convolution multiplies."""
        return rows.PRODUCTS.get(self.key, ())

    @property
    def index_position(self) -> tuple[Position, ...]:
        """Where an op that computes with an index takes it. An index is known by nothing else."""
        forms: dict[str, tuple[Position, ...]] = {"rows": (2, "index"), "elements": (2, "index")}
        return (
            forms.get(form, (1, "indices", "index")) if (form := rows.INDEXED.get(self.key)) else ()
        )

    def mutates(self, kwargs: Mapping[str, Any]) -> bool:
        # Also those that write unasked, as `embedding` does with `max_norm`.
        return bool(self.writes or kwargs.get("inplace") or kwargs.get("max_norm"))

    def meaningful(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        return results[:1] if self.key in rows.WITH_WORKSPACE else results

    def can_wrap(self, dtypes: Iterable[torch.dtype], kwargs: Mapping[str, Any]) -> bool:
        """Whether an integer result comes from integer arithmetic, and is not an index."""
        if self.key in rows.NEVER_WRAP or self.key in rows.DRAWS or not self.repeatable:
            return False
        return kwargs.get("dtype") is not None or not any(map(is_inexact, dtypes))

    def resolve(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Op":
        """The op that a `variable` function is in this call."""
        if self.key in rows.RUNNING_STATISTICS:
            functional = len(args) < 6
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
            computes = kwargs.get("accumulate", len(args) > 3 and args[3]) is True
        return _variant(self, kind=Kind.ARITHMETIC) if computes else _variant(self)


_VARIABLE = {"max", "min", "scatter", "index_put", "put", "interpolate", "upsample"}
_VARIABLE |= rows.RUNNING_STATISTICS
_AUGMENTED = {f"__i{op}__" for op in "add sub mul div truediv floordiv mod pow".split()}
_AUGMENTED |= {f"__i{op}__" for op in "and or xor lshift rshift".split()} | {"__setitem__"}
_REFLECTED = {f"__r{op}__" for op in "sub div truediv floordiv mod pow".split()} | {"rsub"}
_MAX_CACHED = 20_000  # libraries can pass a new closure with every call

OPS: dict[object, Op] = {}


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


def _describe(func: object) -> Op:
    raw, library = raw_name(func), namespace(func)
    key = canonical(raw)
    if raw in ("__get__", "__set__", "__delete__"):
        return Op(func, "attribute", Kind.INERT)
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


def _written(operator: object) -> tuple[Position, ...]:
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
