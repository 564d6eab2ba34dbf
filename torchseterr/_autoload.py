"""Turns checking on at the start of a process, importing nothing until that is asked for."""

import os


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
