"""Which of an optimizer's tensors need a screen after an update. Use under `unobserved`."""

from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor

from .._torch_private import version
from .immediate import all_finite

# A bad value in a numerator shows in the parameter. One in a denominator may not.
_NUMERATORS = ("state_steps", "exp_avgs", "momentum_buffer_list", "muon_momentum_bufs")

#: By a group's first tensor: the identities and versions that its last sound update left.
_sound: dict[int, tuple[ReferenceType[Tensor], list[int]]] = {}


class UpdateScreen:
    """Make it before the update, and ask it after."""

    def __init__(self, arguments: dict[str, Any], lists: list[str]) -> None:
        self.arguments = arguments
        self.names = [name for name in lists if name not in _NUMERATORS]
        self.tame = _is_tame_adam(arguments)
        if self.tame and _sound.get(id(self._anchor), (None, None))[1] == self._stamp():
            # They were sound, nobody has touched them, and a finite second moment bounds the step.
            self.names.remove("params")

    def passes(self, *, one_read: bool) -> bool:
        tensors = (tensor for name in self.names for tensor in self.arguments.get(name) or ())
        sound = all_finite([each for each in tensors if each is not None], one_read=one_read)
        if self.tame:
            key = id(self._anchor)
            _sound[key] = ref(self._anchor, lambda _: _sound.pop(key, None)), self._stamp() * sound
        return sound

    @property
    def _anchor(self) -> Tensor:
        return self.arguments["exp_avgs"][0]

    def _stamp(self) -> list[int]:
        tensors = self.arguments["params"] + self.arguments["exp_avgs"]
        return [*map(id, tensors), *map(version, tensors)]


def _is_tame_adam(arguments: dict[str, Any]) -> bool:
    lr, eps, decay = (arguments.get(name) for name in ("lr", "eps", "weight_decay"))
    if "amsgrad" not in arguments or not arguments["params"] or arguments["fused"]:
        return False  # a fused kernel leaves the versions as they were
    if not (type(lr) is float and type(eps) is float and isinstance(decay, int | float)):
        return False
    half = any(each.dtype is torch.float16 for each in arguments["params"])
    return not half and eps >= 1e-15 and 0 <= lr <= 1 and lr * decay <= 1
