"""Which form a record is saved in. Free of torch, so the command line can check it early."""

from pathlib import Path


def format_of(path: Path) -> str:
    ending = path.suffix.lower()
    if ending not in (".html", ".htm", ".json"):
        raise ValueError(f"cannot tell the format of {path}: its name must end in .html or .json")
    return "json" if ending == ".json" else "html"
