"""The report as one self-contained page."""

import linecache
import math
from dataclasses import dataclass

import jinja2

from .._event import Event
from .ranges import HALF_MAX, ModuleRange, Ranges
from .tally import Tally

_BAR_WIDTH = 260
_SHOWN = 16
#: A module whose values have become this many times larger is diverging.
_GROWN = 10


@dataclass
class _Row:
    entry: ModuleRange
    peak: float
    #: Each bucket's number, peak, class and height.
    cells: list[tuple[int, float, str, float]]
    bar: float
    grade: str
    headroom: float


def render(tally: Tally, ranges: Ranges | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["figure"] = _figure
    entries = list(ranges.modules.values()) if ranges else []
    is_diverging = any(entry.growth >= _GROWN for entry in entries)
    entries.sort(key=(lambda entry: -entry.growth) if is_diverging else _rank)
    culprits = [e for e in entries if (e.growth >= _GROWN if is_diverging else e.leaves_float16)]
    carriers = sum(entry.peak > HALF_MAX and not entry.leaves_float16 for entry in entries)
    # What only passes a large value on is left for the long list.
    others = [entry for entry in entries if entry.peak <= HALF_MAX or is_diverging]
    first_shown = {id(entry): entry for entry in (*culprits, *others)}
    shown = min(_SHOWN, len(first_shown))
    entries = list((first_shown | {id(entry): entry for entry in entries}).values())
    decades = max([6, *(math.ceil(math.log10(e.peak)) for e in entries if 1 < e.peak < math.inf)])

    def position(value: float) -> float:
        return round(_BAR_WIDTH * min(1, math.log10(max(value, 1)) / decades), 1)

    def row(entry: ModuleRange) -> _Row:
        # A layer that was flat until a NaN reached it is not to blame.
        peak = entry.peak if entry.leaves_float16 else max(entry.healthy_peaks, default=entry.peak)
        headroom = entry.limit / peak if peak else math.inf
        return _Row(entry, peak, _cells(entry), max(1, position(peak)), _grade(peak), headroom)

    rows = list(map(row, entries))
    first = tally.events[0] if tally.events else None
    by_module: dict[str, int] = {}
    for site in tally.sites.values():
        name = site.first.module or "(no submodule)"
        by_module[name] = by_module.get(name, 0) + site.count
    return environment.get_template("page.html").render(
        total=tally.total,
        first=first,
        source=_source(first) if first else [],
        sites=list(tally.sites.values()),
        by_module=sorted(by_module.items(), key=lambda item: -item[1]),
        rows=rows,
        shown=shown,
        is_diverging=is_diverging,
        culprits=len(culprits),
        carriers=carriers,
        first_step=ranges.first_step if ranges else 1,
        buckets=1 + max((bucket for entry in entries for bucket in entry.peaks), default=0),
        steps_per_bucket=ranges.steps_per_bucket if ranges else 1,
        bar_width=_BAR_WIDTH,
        half_line=position(HALF_MAX),
        decades=decades,
    )


def _rank(entry: ModuleRange) -> float:
    """Those beyond float16 stay in the order that they ran in: the first is where it starts."""
    return -min(entry.peak, HALF_MAX + 1)


def _cells(entry: ModuleRange) -> list[tuple[int, float, str, float]]:
    """Heights are logarithmic, over the module's own range or two decades, whichever is more."""
    logs = {bucket: math.log10(max(peak, 1e-3)) for bucket, peak in sorted(entry.peaks.items())}
    finite = [each for each in logs.values() if each < math.inf] or [0.0]
    span = max(max(finite) - min(finite), 2)
    heights = {bucket: 3 + 15 * min(1, (log - min(finite)) / span) for bucket, log in logs.items()}
    return [
        (b, entry.peaks[b], _grade(entry.peaks[b]), round(height, 1))
        for b, height in heights.items()
    ]


def _source(event: Event) -> list[tuple[int, str]]:
    numbers = range(max(1, event.lineno - 3), event.lineno + 4)
    lines = ((number, linecache.getline(event.filename, number)) for number in numbers)
    return [(number, line.rstrip()) for number, line in lines if line]


def _grade(peak: float) -> str:
    return "over" if peak > HALF_MAX else "near" if peak > HALF_MAX / 16 else "safe"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"
