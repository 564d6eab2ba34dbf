"""A call's stack and modules: cheap to capture, and read only after a hit."""

import sys
from contextvars import ContextVar
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.nn import Module
from torch.optim import Optimizer

from .._cached import cached
from .._event import location
from .._torch_private import MODULE_CALL, OPTIMIZER_STEP, gather_traceback, read_traceback
from .modules import START_OF_REPLAY, Chain, paths_in, running_modules
from .owners import Owner, is_ours, owner_of


class Frame(NamedTuple):
    filename: str
    lineno: int
    function: str

    @property
    def location(self) -> str:
        return location(self.filename, self.lineno)

    @property
    def owner(self) -> Owner:
        if self.function == "__torch_function__":  # another mode, passing the user's call on
            return Owner.PLUMBING
        if self.function == "_no_grad_trunc_normal_":  # which clamps the infinities that it draws
            return Owner.TORCH_LIBRARY
        return owner_of(self.filename)


class Site:
    def __init__(self, stack: object, chain: Chain, outside: "Site | None" = None) -> None:
        """`stack` is torch's captured traceback, or a list of frames, innermost first.

        In a replay, `outside` is the site of the first run, which stands in for the outer frames.
        """
        self._stack, self.chain, self._outside = stack, chain, outside

    @cached
    def frames(self) -> list[Frame]:
        if isinstance(self._stack, list):
            return self._stack
        frames = []
        for each in read_traceback(self._stack):
            if not is_ours(each["filename"]):
                frames.append(Frame(each["filename"], each["line"], each["name"]))
            elif self._outside and each["name"] == START_OF_REPLAY.co_name:
                return frames + self._outside.frames
        return frames

    @cached
    def line(self) -> Frame:
        """The innermost frame outside torch."""
        outside = (f for f in self.frames if f.owner in (Owner.LIBRARY, Owner.USER))
        return next(outside, self.frames[0] if self.frames else Frame("<unknown>", 0, ""))

    @cached
    def users_line(self) -> Frame | None:
        return next((frame for frame in self.frames if frame.owner is Owner.USER), None)

    @cached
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

    @cached
    def module(self) -> tuple[str, str] | None:
        """The path and type of the innermost module that the outermost one holds."""
        if not (modules := self.modules):
            return None
        paths = paths_in(modules[-1])
        return next((paths[id(m)], type(m).__name__) for m in modules if id(m) in paths)

    @cached
    def enclosing_paths(self) -> list[str]:
        parts = self.module[0].split(".") if self.module else []
        return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


class Displaced(NamedTuple):
    """Where a replayed unit was first called from."""

    site: Site
    #: The site is the whole of it, since a compiled graph's nodes have no frames of their own.
    whole: bool


DISPLACED: ContextVar[Displaced | None] = ContextVar("torchseterr site", default=None)


def here(skip: int = 0) -> Site:
    """`skip`: how many frames above the caller's are known to be ours."""
    displaced = DISPLACED.get()
    if displaced and displaced.whole:
        return displaced.site
    stack, chain = gather_traceback(True, False, False), running_modules(sys._getframe(skip + 1))
    if displaced:
        return Site(stack, (*chain, *displaced.site.chain), displaced.site)
    return Site(stack, chain)


def running_optimizer() -> Optimizer | None:
    """The optimizer whose update is running; `None` while it calls its closure or a module."""
    frame: FrameType | None = sys._getframe()
    inside = set()
    while frame and frame.f_code is not OPTIMIZER_STEP:
        inside.add(frame.f_code)
        frame = frame.f_back
    if frame is None or MODULE_CALL in inside:
        return None
    (optimizer, *args), kwargs = frame.f_locals["args"], frame.f_locals["kwargs"]
    closures = (_code_of(each) for each in (*args, *kwargs.values()) if callable(each))
    return optimizer if inside.isdisjoint(closures) else None


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
