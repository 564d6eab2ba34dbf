"""Reports a held fault that the outermost module returns.

A hook on every module would slow every call. Instead Python's profile function is borrowed, and
only while a fault is held.
"""

import sys
from types import FrameType
from typing import Any
from weakref import WeakSet

from torch import Tensor

from .._actions import report
from .._event import NumericalError
from .._judge import holds
from .._judge.fault import Origin, Until
from .._site.tracebacks import end_at_the_call
from .._torch_private import MODULE_CALL, keep_from_dynamo, tree_leaves, unobserved


class _Watch:
    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self.origins: WeakSet[Origin] = WeakSet()

    def __call__(self, frame: FrameType, event: str, returned: Any) -> None:
        if event != "return":
            return
        if frame is not self.frame:
            if not any(origin.held for origin in self.origins):
                sys.setprofile(None)
            return
        sys.setprofile(None)
        with unobserved():
            due = holds.held_in(leaf for leaf in tree_leaves(returned) if isinstance(leaf, Tensor))
        try:
            report(due)
        except NumericalError as error:
            end_at_the_call(error)
            raise


keep_from_dynamo(_Watch.__call__)


def watch_return(origins: list[Origin]) -> None:
    origins = [origin for origin in origins if origin.until is Until.USE]
    watch: object = sys.getprofile()
    if origins and watch is None:  # under a profiler, the value's next use reports it
        outermost, frame = None, sys._getframe().f_back
        while frame:
            outermost = frame if frame.f_code is MODULE_CALL else outermost
            frame = frame.f_back
        watch = outermost and _Watch(outermost)
    if isinstance(watch, _Watch):
        watch.origins.update(origins)
        sys.setprofile(watch)
