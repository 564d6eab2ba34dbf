"""Events counted by site, in bounded memory."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

from .._event import Event

MAX_EVENTS = MAX_SITES = 1000


@dataclass
class SiteTally:
    first: Event
    first_step: int
    last_step: int
    count: int = 0


class Table(str):
    """Text that a notebook shows as a table."""

    rows: Sequence[Sequence[str]] = ()

    def _repr_html_(self) -> str:
        cells = (
            "".join(f"<t{'d' if n else 'h'}>{html.escape(cell)}" for cell in row)
            for n, row in enumerate(self.rows)
        )
        return f"<table><tr>{'<tr>'.join(cells)}</table>" if self.rows else html.escape(self)


class Tally:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.sites: dict[tuple[object, ...], SiteTally] = {}
        self.total = 0

    def add(self, event: Event, step: int) -> None:
        self.total += 1
        if len(self.events) < MAX_EVENTS:
            self.events.append(event)
        key = (event.filename, event.lineno, event.module, event.op, event.category, event.phase)
        if key in self.sites or len(self.sites) < MAX_SITES:
            site = self.sites.setdefault(key, SiteTally(event, step, step))
            site.count, site.last_step = site.count + 1, step

    def table(self) -> str:
        if not self.total:
            return Table("no events")
        rows = [("count", "first step", "category", "phase", "op", "site", "module")]
        for site in self.sites.values():
            event = site.first
            where = (event.category, event.phase, event.op, event.location, event.module or "")
            rows.append((f"{site.count:,}", f"{site.first_step:,}", *where))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if others := self.total - sum(site.count for site in self.sites.values()):
            lines.append(f"and {others:,} events at further sites")
        table = Table("\n".join(lines))
        table.rows = [*rows, *([line] for line in lines[len(rows) :])]
        return table
