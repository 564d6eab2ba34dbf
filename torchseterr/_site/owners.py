"""Whose code a file is."""

import os
import sysconfig
from enum import Enum, auto
from functools import cache

import torch


class Owner(Enum):
    #: torch, Python and ourselves: such code counts as its caller.
    PLUMBING = auto()
    #: Parts of torch that make NaNs on purpose and remove them again, as libraries do.
    TORCH_LIBRARY = auto()
    LIBRARY = auto()
    USER = auto()


_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_TORCH_LIBRARIES = tuple(
    _TORCH + path.replace("/", os.sep)
    for path in (
        "distributions/",
        "nn/utils/clip_grad.py",
        "nn/attention/",
        "optim/lbfgs.py",
        "masked/",
        "ao/",
        "signal/",
        "testing/",
        "_refs/",
        "_decomp/",
    )
)


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


@cache
def owner_of(filename: str) -> Owner:
    if filename.startswith(_TORCH_LIBRARIES):
        return Owner.TORCH_LIBRARY
    if filename.startswith((_TORCH, _OURS, "<frozen ")):
        return Owner.PLUMBING
    if {"site-packages", "dist-packages"}.intersection(filename.split(os.sep)):
        return Owner.LIBRARY
    return Owner.PLUMBING if filename.startswith(_STANDARD) else Owner.USER
