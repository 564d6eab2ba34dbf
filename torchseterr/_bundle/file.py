"""Writes and reads a bundle."""

import os
import time
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils.serialization import config as serialization

from .._atomic import writing
from .._core.origins import Reproduction
from .._core.steps import Batch
from .._core.streams import restore_stored
from .._event import Event
from .._torch_private import unobserved
from .encoding import Decoder, Encoder, load_safely

FORMAT, VERSION = "torchseterr bundle", 1
_ZIP_FOLDER_ATTRIBUTE = 0x10


class BundleError(ValueError):
    """The file is not a bundle that this version can use."""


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
        restore_stored(self.random)


def save_bundle(
    folder: Path,
    event: Event,
    call: Reproduction | None,
    batch: Batch,
    *,
    updated: bool,
    step: int | None = None,
    state: list[Any] | None = None,
    keep: int = 10,
) -> str:
    """Returns the note for the event. A full disk must not hide the fault, so it raises nothing."""
    fields = {"event": asdict(event), "step": step or event.step or 0, "updated": updated}
    try:
        with unobserved():
            fields |= {"call": call and vars(call), "state": state and list(map(_state_of, state))}
            fields |= {"args": batch.args, "kwargs": batch.kwargs, "random": batch.streams.stored()}
            stored = {name: Encoder().encode(value) for name, value in fields.items()}
            folder.mkdir(parents=True, exist_ok=True)
            suffix = f"-rank{event.rank}.pt" if event.rank is not None else ".pt"
            path = folder / f"fault-{time.time_ns()}-step{fields['step']}{suffix}"
            with writing(path) as file, serialization.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
                torch.save({"format": FORMAT, "version": VERSION, **stored}, file)
        for old in sorted(folder.glob(f"fault-{'[0-9]' * 19}-step*{suffix}"))[:-keep]:
            old.unlink(missing_ok=True)
    except Exception as error:
        return f"no bundle could be written: {error}"
    return f"saved as {path}"


def _state_of(each: Any) -> tuple[str, object]:
    return _kind(each), each.get_state() if isinstance(each, torch.Generator) else each.state_dict()


def bundle_folder(bundle: str | os.PathLike[str]) -> Path:
    if not isinstance(bundle, str | os.PathLike) or not os.fspath(bundle).strip():
        raise TypeError(f"bundle must be the path of a folder, not {bundle!r}")
    folder = Path(bundle).expanduser().absolute()
    if folder.is_file():
        raise ValueError(f"bundle must be a folder, and {folder} is a file")
    return folder


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Read a file that `bundle=` has written. No code from the file is run.

    Parameters
    ----------
    path : str or path
        A file in the folder that was given as `bundle`.

    Returns
    -------
    Bundle
        It has the `event`, the failing `call`, and the batch as `args` and `kwargs`. Its
        `restore(*objects)` sets the random streams, and any state that a guard has saved.

    Raises
    ------
    ValueError
        If the file is damaged, is no bundle, or is from a newer version.

    See Also
    --------
    errstate, guard
    """
    with Path(path).expanduser().open("rb") as file:
        try:
            damaged = _damaged_member(file)
            stored = None if damaged else load_safely(file)
        except MemoryError:
            raise
        except Exception as error:  # the readers have a different error for each way of being wrong
            raise BundleError(
                f"{path} is truncated or damaged, or is not a torchseterr bundle"
            ) from error
    if damaged:
        raise BundleError(f"{path} is damaged: its part {damaged!r} is not as it was written")
    if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
        raise BundleError(f"{path} is not a torchseterr bundle")
    if (version := stored.pop("version", None)) != VERSION:
        raise BundleError(
            f"{path} has format version {version}, and this torchseterr reads up to {VERSION}: "
            "install a newer one"
        )
    try:
        fields = Decoder().decode(stored)
        call = fields["call"] and Reproduction(**fields["call"])
        return Bundle(**fields | {"event": Event.from_dict(fields["event"]), "call": call})
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise BundleError(f"{path} is a damaged bundle: {error!r}") from error


def _kind(each: object) -> str:
    kinds = {"module": torch.nn.Module, "optimizer": torch.optim.Optimizer}
    return next((name for name, cls in kinds.items() if isinstance(each, cls)), type(each).__name__)


def _damaged_member(file: BinaryIO) -> str | None:
    """`torch.load` ignores the archive's checksums, so they are compared here."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        for member in members:
            # No checksum covers this flag, and with it torch gives a tensor unwritten memory.
            if member.external_attr & _ZIP_FOLDER_ATTRIBUTE:
                return member.filename
        # torchseterr 0.1 wrote no checksums in a program that had called set_crc32_options(False).
        return archive.testzip() if any(member.CRC for member in members) else None
