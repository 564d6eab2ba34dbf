"""What is known of a fault, as plain data, and the report that is printed from it."""

import linecache
import os
from dataclasses import dataclass, replace
from typing import Any, Literal

from ._categories import KINDS

Phase = Literal["forward", "backward", "optimizer"]


@dataclass(frozen=True)
class Summary:
    """A tensor in a few numbers. The counts are `None` where only its range was kept."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: str
    nan: int | None = None
    posinf: int | None = None
    neginf: int | None = None
    #: The range of the finite elements, if there are any and it is known.
    min: float | None = None
    max: float | None = None

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def non_finite(self) -> str:
        counts = {"NaN": self.nan, "+inf": self.posinf, "-inf": self.neginf}
        return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)

    def __str__(self) -> str:
        parts = [self.type]
        if 0 in self.shape:
            parts.append("empty")
        elif self.nan is not None:
            parts.append(self.non_finite or "finite")
        if self.min is not None and self.max is not None:
            ends = dict.fromkeys(map(number, (self.min, self.max)))
            parts.append(("the rest " if self.non_finite else "") + " to ".join(ends))
        return ", ".join(parts)


@dataclass(frozen=True)
class Event:
    """One fault: what it is, where it was born, and the evidence. `str(event)` is the report."""

    __module__ = "torchseterr"

    category: str
    op: str
    phase: Phase
    filename: str
    lineno: int
    module: str | None = None
    #: How many elements of the result are at fault, and where the first is.
    count: int | None = None
    index: tuple[int, ...] | None = None
    result: Summary | None = None
    operands: tuple[Summary, ...] = ()
    rank: int | None = None
    why: str | None = None
    advice: str | None = None
    #: What the faulty elements hold, such as "NaN", "-inf" or "wrapped around".
    symptom: str | None = None
    module_type: str | None = None
    #: The autograd node, in backward.
    node: str | None = None
    #: The user's own line that led here, when the site is in a library.
    caller: tuple[str, int] | None = None
    #: The operands at `index`, as text.
    values: str | None = None
    #: A caveat about the finding itself.
    note: str | None = None
    #: The optimizer update that this work leads to or is, from 1; `None` before any is seen.
    step: int | None = None

    @property
    def kind(self) -> str:
        return KINDS[self.category]

    @property
    def headline(self) -> str:
        details = [f"backward, {self.node}" if self.node else self.phase] * (
            self.phase == "backward"
        )
        details += [f"rank {self.rank}"] * (self.rank is not None)
        suffix = f" ({'; '.join(details)})" if details else ""
        return f"{self.kind} encountered in {self.op}{suffix}"

    @property
    def location(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.lineno}"

    def with_notes(self, *notes: str | None) -> "Event":
        return replace(self, note="; ".join(filter(None, [self.note, *notes])))

    def __str__(self) -> str:
        lines = [(self.filename, self.lineno), *filter(None, [self.caller])]
        places = [f"{os.path.basename(name)}:{lineno}" for name, lineno in lines]
        rows: list[tuple[str, str | None]] = [
            (label, f"{place:{max(map(len, places))}}   {linecache.getline(*line).strip()}")
            for label, place, line in zip(("at", "from"), places, lines, strict=False)
        ]
        if self.module is not None:
            type_name = f" ({self.module_type})" if self.module_type else ""
            rows.append(("module", (self.module or "the outermost") + type_name))
        rows.append(("step", f"{self.step:,}" if self.step else None))
        rows.append(("result", self._result_row()))
        rows += [(operand.name, str(operand)) for operand in self.operands]
        rows += [("values", self.values), ("why", self.why), ("try", self.advice)]
        rows += [("note", self.note), ("accept", self._accept_row())]
        width = max(len(label) for label, text in rows if text)
        body = (f"  {label:{width}}  {text.rstrip()}" for label, text in rows if text)
        return "\n".join([self.headline, *body])

    def _result_row(self) -> str | None:
        if self.result is None:
            return None
        row = f"{self.result.type} on {self.result.device}"
        if self.result.name != "result":
            row = f"{self.result.name}, {row}"
        if self.count is None:
            return f"{row}: some elements are {self.symptom}" if self.symptom else row
        total = 1
        for size in self.result.shape:
            total *= size
        row += f": {self.count:,} of {total:,} {'is' if self.count == 1 else 'are'} {self.symptom}"
        return f"{row}, first at {list(self.index)}" if self.index else row

    def _accept_row(self) -> str | None:
        if not self.lineno:
            return None
        entry = self.module if self.module and self.phase != "optimizer" else self.location
        return f'errstate(allow=["{entry}"])'

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Event":
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""

        def summary(stored: dict[str, Any]) -> Summary:
            return replace(Summary(**stored), shape=tuple(stored["shape"]))

        tuples: dict[str, Any] = {
            key: tuple(fields[key]) for key in ("index", "caller") if fields[key] is not None
        }
        nested: dict[str, Any] = {
            "result": fields["result"] and summary(fields["result"]),
            "operands": tuple(map(summary, fields["operands"])),
        }
        return cls(**fields | tuples | nested)


def number(value: complex) -> str:
    """A value as reports show it: to three figures, unless that would round a whole number."""
    if (
        isinstance(value, float)
        and value.is_integer()
        and abs(value) < 1e6
        and float(f"{value:.3g}") != value
    ):
        value = int(value)
    return f"{value:,}" if isinstance(value, int) else f"{value + 0.0:.3g}"  # and -0 as 0


class _Report(Exception):
    def __init__(self, event: Event | str = "") -> None:
        """DataLoader rebuilds a worker's error from its text, which leaves no event."""
        super().__init__(str(event))
        self.event = event if isinstance(event, Event) else None


class NumericalError(_Report, FloatingPointError):
    """Raised for a fault whose action is `raise`. `.event` holds the details."""

    __module__ = "torchseterr"


class NumericalWarning(_Report, RuntimeWarning):
    """Issued for a fault whose action is `warn`. `.event` holds the details."""

    __module__ = "torchseterr"
