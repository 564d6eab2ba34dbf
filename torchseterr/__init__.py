"""numpy's `seterr` for PyTorch: names where a NaN, an infinity or an overflow was born."""

from importlib import import_module
from typing import TYPE_CHECKING

_HOMES = {
    "seterr": "_api",
    "geterr": "_api",
    "errstate": "_api",
    "seterrcall": "_api",
    "geterrcall": "_api",
    "seterrallow": "_api",
    "geterrallow": "_api",
    "set_default": "_api",
    "Event": "_event",
    "NumericalError": "_event",
    "NumericalWarning": "_event",
    "guard": "_guard.step",
    "load_bundle": "_bundle.file",
    "record": "_record.recording",
    "nansafe": "_api",
}

if TYPE_CHECKING:
    from ._api import errstate as errstate
    from ._api import geterr as geterr
    from ._api import geterrallow as geterrallow
    from ._api import geterrcall as geterrcall
    from ._api import nansafe as nansafe
    from ._api import set_default as set_default
    from ._api import seterr as seterr
    from ._api import seterrallow as seterrallow
    from ._api import seterrcall as seterrcall
    from ._bundle.file import load_bundle as load_bundle
    from ._event import Event as Event
    from ._event import NumericalError as NumericalError
    from ._event import NumericalWarning as NumericalWarning
    from ._guard.step import guard as guard
    from ._record.recording import record as record
else:
    __all__ = list(_HOMES)

    # Lazy, because `import torch` and pytest load this package whether or not it is used.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module("torch")  # first: under TORCHSETERR it imports our modules itself
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
