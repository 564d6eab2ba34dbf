"""Turns checking on at the start of a process, importing nothing until that is asked for."""

import os
from typing import Any


def load() -> None:
    """torch calls this at the end of `import torch`."""
    text = os.environ.get("TORCHSETERR", "")
    if not text.strip():
        return
    from ._policy.grammar import parse

    try:
        if settings := parse(text, "TORCHSETERR"):
            from ._api import set_default

            set_default(**settings)
    except ValueError as error:  # which torch would bury under advice to turn us off
        raise SystemExit(error) from None


def inherit(
    actions: dict[str, Any],
    handler: bytes | None,
    allow: list[tuple[bytes, frozenset[str]]],
    deferred: bool,
) -> object:
    """Runs in a spawned process, as it unpickles what its parent sent."""
    import pickle

    from . import set_default
    from ._intercept.processes import Inheritance

    set_default(
        call=pickle.loads(handler) if handler else None,
        allow={pickle.loads(entry): categories for entry, categories in allow},
        deferred=deferred,
        **actions,
    )
    return Inheritance()
