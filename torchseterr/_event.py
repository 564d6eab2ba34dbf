"""What is known of a fault, as plain data, and the report that is printed from it."""

import itertools
import json
import linecache
import os
import sys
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
    """One fault: what it is, where it was born, and the evidence. `str(event)` is the report.

    It is frozen, can be pickled, and holds no tensor.

    Attributes
    ----------
    category, op, phase : str
        What happened, in which call, and whether in "forward", "backward" or the "optimizer".
    filename, lineno, module
        The innermost line outside torch, and the layer's path in the model. For a fault in
        backward, they are those of the forward call.
    step : int or None
        The optimizer update that this work leads to or is, from 1.
    count, index, symptom
        How many elements are at fault, the first of them, and what they hold.
    result, operands
        Each tensor's name, dtype, shape, device, range and counts of NaN and inf.
    why, history, advice, note, entry : str or None
        The report's rows. `advice` is the row `try`, and `entry` is what `accept` allows.

    Examples
    --------
    >>> with record() as recording:
    ...     _ = torch.tensor([1.0, 0.0]).log()
    >>> event = recording.events[0]
    >>> event.category, event.index, event.why
    ('divide', (1,), 'log(0) is exactly infinite')
    """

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
    #: What grew or jumped before the fault, and at which step.
    history: str | None = None
    #: The allowlist's entry for this fault and no other.
    entry: str | None = None
    #: For each operand that is a parameter or a view of one, its path in the model.
    paths: tuple[str | None, ...] = ()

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
        return location(self.filename, self.lineno)

    def with_notes(self, *notes: str | None) -> "Event":
        return replace(self, note="; ".join(filter(None, [self.note, *notes])))

    def __str__(self) -> str:
        lines = [(self.filename, self.lineno), *filter(None, [self.caller])]
        places = [location(*line) for line in lines]
        rows: list[tuple[str, str | None]] = [
            (label, f"{place:{max(map(len, places))}}   {linecache.getline(*line).strip()}")
            for label, place, line in zip(("at", "from"), places, lines, strict=False)
        ]
        if self.module is not None:
            type_name = f" ({self.module_type})" if self.module_type else ""
            rows.append(("module", (self.module or "the outermost") + type_name))
        rows.append(("step", f"{self.step:,}" if self.step else None))
        rows.append(("result", self._result_row()))
        for operand, path in itertools.zip_longest(self.operands, self.paths):
            rows.append((operand.name, f"{path}, {operand}" if path else str(operand)))
        rows += [
            ("values", self.values),
            ("why", self.why),
            ("history", self.history),
            ("try", self.advice),
        ]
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
        return self.entry and f"errstate(allow=[{json.dumps(self.entry, ensure_ascii=False)}])"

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
            "paths": tuple(fields.get("paths", ())),
        }
        return cls(**fields | tuples | nested)


def location(filename: str, lineno: int) -> str:
    return f"{cell_name(filename) or os.path.basename(filename)}:{lineno}"


def cell_name(filename: str) -> str | None:
    """Such as `Cell In[3]`, if the file stands for a notebook's cell."""
    shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
    return (
        " ".join(words) if shell and (words := shell.compile.format_code_name(filename)) else None
    )


def number(value: complex) -> str:
    """As reports show it: integers and thousands in full, and all else to three figures."""
    if isinstance(value, float) and 1e3 <= abs(value) < 1e6 and float(f"{value:.3g}") != value:
        value = round(value)
    return f"{value:,}" if isinstance(value, int) else f"{value + 0.0:.3g}"  # and -0 as 0


class _Report(Exception):
    def __init__(self, event: Event | str = "") -> None:
        """DataLoader rebuilds a worker's error from its text, which leaves no event."""
        super().__init__(str(event))
        self.event = event if isinstance(event, Event) else None


class NumericalError(_Report, FloatingPointError):
    """Raised for a fault whose action is "raise". Its text is the report.

    Attributes
    ----------
    event : Event or None
        The details. It is `None` only if a DataLoader has rebuilt a worker's error from its text.

    Examples
    --------
    >>> try:
    ...     with errstate(all="raise"):
    ...         torch.zeros(1) / 0
    ... except NumericalError as error:
    ...     print(error.event.category)
    invalid
    """

    __module__ = "torchseterr"


class NumericalWarning(_Report, RuntimeWarning):
    """Issued for a fault whose action is "warn". Its text is the report.

    Python shows it once for each site, unless a filter of the `warnings` module says otherwise.

    Attributes
    ----------
    event : Event
        The details.
    """

    __module__ = "torchseterr"
