"""Fault bundles: one file that holds what it takes to see a fault again elsewhere."""

import dataclasses
import os
import time
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from .._atomic import writing
from .._event import Event
from .._judge.fault import Reproduction
from .._screen.contents import contents
from .._torch_private import has_own_dispatch, unobserved
from .batch import is_record
from .streams import set_random_state

FORMAT, VERSION = "torchseterr bundle", 1
_TAG = "__torchseterr__"
_CONSTANTS = {
    str(each): each
    for each in vars(torch).values()
    if isinstance(each, torch.memory_format | torch.layout)
}


class BundleError(ValueError):
    """The file is not a bundle that this version can use."""


class Fields(dict[Any, Any]):
    """Stands in for a batch whose own class cannot be loaded without running its code."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, *args: Any, **kwargs: Any) -> "Fields":
        moved = {k: v.to(*args, **kwargs) for k, v in self.items() if isinstance(v, Tensor)}
        return Fields(self | moved)


@dataclass(frozen=True)
class Bundle:
    event: Event
    step: int
    #: The failing call and its operands; `None` if no single call is to blame.
    call: Reproduction | None
    #: The step's arguments.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random: dict[str, Any]
    #: The type and the state of each object that `guard` was given, with `bundle_state=True`.
    state: list[tuple[str, Any]] | None
    #: Whether the step had already changed the parameters that `state` holds.
    updated: bool

    def restore(self, *objects: Any) -> None:
        """Puts the state into `objects`, given in `guard`'s order, and sets the random streams."""
        if objects and self.state is None:
            raise BundleError("this bundle holds no state: write it with guard(bundle_state=True)")
        saved = (self.state or [])[: len(objects)]
        if [kind for kind, _ in saved] != list(map(_kind, objects)):
            kinds = ", ".join(kind for kind, _ in self.state or [])
            raise BundleError(f"the bundle holds the state of, in this order: {kinds}")
        for each, (_, state) in zip(objects, saved, strict=True):
            if isinstance(each, torch.Generator):
                each.set_state(state)
            else:
                each.load_state_dict(state)
        set_random_state(self.random)


def write_bundle(
    folder: Path,
    keep: int,
    *,
    event: Event,
    call: Reproduction | None,
    batch: tuple[Any, Any],
    state: list[Any] | None,
    **fields: Any,
) -> Path:
    with unobserved():
        states = state and [
            (
                _kind(each),
                each.get_state() if isinstance(each, torch.Generator) else each.state_dict(),
            )
            for each in state
        ]
        fields |= {"event": asdict(event), "call": call and vars(call), "state": states}
        stored = _encode(fields | {"args": batch[0], "kwargs": batch[1]})
    folder.mkdir(parents=True, exist_ok=True)
    suffix = f"-rank{event.rank}.pt" if event.rank is not None else ".pt"
    path = folder / f"fault-{time.time_ns()}-step{fields['step']}{suffix}"
    with writing(path) as file:
        torch.save({"format": FORMAT, "version": VERSION, **stored}, file)
    for old in sorted(folder.glob(f"fault-{'[0-9]' * 19}-step*{suffix}"))[:-keep]:
        old.unlink(missing_ok=True)
    return path


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Reads a file that `guard(bundle=...)` wrote. No code from the file is run."""
    with Path(path).expanduser().open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch.load has a different error for each way of being wrong
            raise BundleError(f"{path} is truncated, or is not a torchseterr bundle") from error
    if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
        raise BundleError(f"{path} is not a torchseterr bundle")
    if (version := stored.pop("version", None)) != VERSION:
        raise BundleError(
            f"{path} has format version {version}, and this torchseterr reads up to {VERSION}: "
            "install a newer one"
        )
    try:
        fields = _decode(stored)
        call = fields["call"] and Reproduction(**fields["call"])
        return Bundle(**fields | {"event": Event.from_dict(fields["event"]), "call": call})
    except (KeyError, TypeError, AttributeError) as error:
        raise BundleError(f"{path} is a damaged bundle: {error!r}") from error


def _kind(each: object) -> str:
    kinds = {"module": torch.nn.Module, "optimizer": torch.optim.Optimizer}
    return next((name for name, cls in kinds.items() if isinstance(each, cls)), type(each).__name__)


def _encode(value: Any) -> Any:
    """Only what `weights_only=True` will load."""
    if isinstance(value, Tensor):
        plain = contents(value) if has_own_dispatch(value) else value.detach()
        return (
            None
            if plain is None
            else plain.to("cpu", copy=True).requires_grad_(value.requires_grad)
        )
    if isinstance(value, numpy.generic):
        return _encode(value.item())
    if value is None or type(value) in (bool, int, float, complex, str, bytes, Counter):
        return value
    if isinstance(value, torch.dtype | torch.device):
        return value
    if type(value) not in (dict, OrderedDict) and (fields := _fields_of(value)) is not None:
        return {_TAG: "tuple" if isinstance(value, tuple) else "record", "value": _encode(fields)}
    if isinstance(value, Mapping):
        return {_encode(key): _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_encode, value))
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        return {_TAG: "array", "value": torch.from_numpy(value.copy())}
    if isinstance(value, slice):
        return {_TAG: "slice", "value": _encode((value.start, value.stop, value.step))}
    if value is Ellipsis or isinstance(value, torch.memory_format | torch.layout):
        return {_TAG: "constant", "value": str(value)}
    return None if isinstance(value, torch.Generator) else f"<{type(value).__name__}, not saved>"


def _fields_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, tuple):
        return dict(zip(value._fields, value, strict=True)) if hasattr(value, "_fields") else None
    if isinstance(value, Mapping) or (is_record(value) and hasattr(value, "keys")):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return vars(value) if is_record(value) else None


def _decode(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_decode, value))
    if type(value) is not dict:
        return value
    if value.get(_TAG) == "array":
        return value["value"].numpy()
    if value.get(_TAG) == "record":
        return Fields(_decode(value["value"]))
    if value.get(_TAG) == "tuple":
        return namedtuple("Fields", value["value"], rename=True)(*_decode(value["value"]).values())
    if value.get(_TAG) == "slice":
        return slice(*value["value"])
    if value.get(_TAG) == "constant":
        return _CONSTANTS.get(value["value"], Ellipsis)
    return {key: _decode(item) for key, item in value.items()}
