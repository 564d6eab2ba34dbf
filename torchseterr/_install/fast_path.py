"""Keeps the fast path of `MultiheadAttention` and `TransformerEncoder` on.

They leave it when any function mode is present, which changes their output at padded positions.
So they, and only they, get a `has_torch_function` that does not see our mode: TorchScript and
Dynamo know the real function by identity, and must go on finding it.
"""

import sys
from types import ModuleType

import torch

from .._forward.mode import with_checker

_ASKERS = ("torch.nn.modules.activation", "torch.nn.modules.transformer")
_real = torch.overrides.has_torch_function


def _without_our_mode(tensors: object) -> bool:
    return bool(with_checker(None, _real, tensors))


class _Overrides(ModuleType):
    def __getattribute__(self, name: str) -> object:
        if name == "has_torch_function" and sys._getframe(1).f_globals.get("__name__") in _ASKERS:
            return _without_our_mode
        return super().__getattribute__(name)


def keep_fast_path(wanted: bool) -> None:
    torch.overrides.__class__ = _Overrides if wanted else ModuleType
