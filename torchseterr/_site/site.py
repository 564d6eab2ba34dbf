"""A call's stack and modules: cheap to capture, and read only after a hit."""

import os
import sys
from contextvars import ContextVar
from functools import cached_property
from typing import NamedTuple

from torch.nn import Module

from .._torch_private import gather_traceback, symbolize_tracebacks
from .modules import Chain, paths_in, running_modules
from .owners import Owner, is_ours, owner_of


class Frame(NamedTuple):
    filename: str
    lineno: int
    function: str

    @property
    def location(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.lineno}"

    @property
    def owner(self) -> Owner:
        if self.function == "__torch_function__":  # another mode, passing the user's call on
            return Owner.PLUMBING
        if self.function == "_no_grad_trunc_normal_":  # which clamps the infinities that it draws
            return Owner.TORCH_LIBRARY
        return owner_of(self.filename)


class Site:
    def __init__(self, stack: object, chain: Chain) -> None:
        """`stack` is torch's captured traceback, or a list of frames, innermost first."""
        self._stack, self.chain = stack, chain

    @cached_property
    def frames(self) -> list[Frame]:
        if isinstance(self._stack, list):
            return self._stack
        (frames,) = symbolize_tracebacks([self._stack])
        return [
            Frame(f["filename"], f["line"], f["name"]) for f in frames if not is_ours(f["filename"])
        ]

    @cached_property
    def line(self) -> Frame:
        """The innermost frame outside torch."""
        outside = (f for f in self.frames if f.owner in (Owner.LIBRARY, Owner.USER))
        return next(outside, self.frames[0] if self.frames else Frame("<unknown>", 0, ""))

    @cached_property
    def users_line(self) -> Frame | None:
        return next((frame for frame in self.frames if frame.owner is Owner.USER), None)

    @cached_property
    def in_library(self) -> bool:
        owners = (frame.owner for frame in self.frames if frame.owner is not Owner.PLUMBING)
        return next(owners, Owner.LIBRARY) is not Owner.USER

    @property
    def responsible_frames(self) -> list[Frame]:
        """The frames up to the user's own: a trainer does not answer for the model that it runs."""
        if self.users_line is None:
            return self.frames
        return self.frames[: self.frames.index(self.users_line) + 1]

    @property
    def modules(self) -> list[Module]:
        return [module for link in self.chain if (module := link()) is not None]

    @cached_property
    def module(self) -> tuple[str, str] | None:
        """The path and type of the innermost module that the outermost one holds."""
        if not (modules := self.modules):
            return None
        paths = paths_in(modules[-1])
        return next((paths[id(m)], type(m).__name__) for m in modules if id(m) in paths)

    @cached_property
    def enclosing_paths(self) -> list[str]:
        parts = self.module[0].split(".") if self.module else []
        return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


#: Stands in for the real stack while a compiled graph is run again node by node.
PINNED: ContextVar[Site | None] = ContextVar("torchseterr site", default=None)


def here(skip: int = 0) -> Site:
    """`skip`: how many frames above the caller's are known to be ours."""
    return PINNED.get() or Site(
        gather_traceback(True, False, False), running_modules(sys._getframe(skip + 1))
    )
