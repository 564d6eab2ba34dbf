"""The gate for CI: a file of the faults that are accepted, and the entries that went unused."""

import re
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

from ._atomic import writing
from ._event import Event

_HEADER = "# Faults that are accepted. Read this with allow=@FILE."


def seeing_every_fault(settings: dict[str, Any], action: str) -> dict[str, Any]:
    """To accept them all, the run must get past each one. `action` is what is done instead."""
    settings = settings or {"all": action}
    return {key: action if value in ("raise", "warn") else value for key, value in settings.items()}


def start_file(path: Path) -> Path:
    """Raises now if it cannot be written, and not after the run."""
    path = path.expanduser().absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (text := path.read_bytes() if path.exists() else b"").endswith(b"\n"):
        append(path, "" if text else _HEADER + "\n")
    path.open("a").close()
    return path


def append(path: Path, line: str) -> None:
    """At once, so that ranks and forked workers can share the file, and a crash loses nothing."""
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def listener_for(path: Path) -> Callable[[Event], None]:
    seen: set[str] = set()

    def accept(event: Event) -> None:
        if event.entry and event.entry not in seen:
            seen.add(event.entry)
            append(path, event.entry)

    return accept


def tidy(path: Path) -> int:
    """Sorts the file by place, and drops repeats. A comment stays with the entry below it.

    Returns how many entries it has.
    """
    head: list[str] = []
    blocks: dict[str, list[str]] = {}
    pending: list[str] = []
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        if entry := re.sub(r"(^|\s)#.*", "", line).strip():
            is_bare_repeat = entry in blocks and line.strip() == entry
            blocks[entry] = [*pending, *blocks.get(entry, ()), *([] if is_bare_repeat else [line])]
            pending = []
        elif line.strip():
            pending.append(line)
        elif not blocks:  # comments at the top, with a blank line after them, stay at the top
            head, pending = head + pending, []
    ordered = sorted(
        blocks, key=lambda entry: (entry.partition(" in ")[2].partition(" [")[0], entry)
    )
    lines = [
        *head,
        *[""] * bool(head),
        *(line for entry in ordered for line in blocks[entry]),
        *pending,
    ]
    with writing(path) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())
    return len(blocks)


def unused(texts: Iterable[str], used: Container[str]) -> list[str]:
    """The lines that list the entries which allowed nothing."""
    found = [f"  {text}" for text in dict.fromkeys(texts) if text not in used]
    return ["torchseterr: these entries of the allowlist allowed nothing:", *found] if found else []
