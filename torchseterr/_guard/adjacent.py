"""Whether a step goes straight from `backward()` to `optimizer.step()`.

Otherwise the gradients are screened again. Their version counters cannot tell whether they have
been written, as `.data` and collectives leave those alone.
"""

import sys
from dis import opmap
from importlib import import_module
from types import CodeType

#: A function's code, and the offset of the call that it is making.
Point = tuple[CodeType, int]

#: The modules that stand between a step's own code and our hooks, by the id of their globals.
_MODULES = """
    _tensor autograd optim.optimizer optim.lr_scheduler amp.grad_scaler overrides utils._device
"""
_PASSING_ON = {id(vars(import_module(f"torch.{name}"))) for name in _MODULES.split()}
_IDLE = ("LOAD_", "POP_TOP", "PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "CACHE", "NOP")
_IDLE_OPCODES = bytes(code for name, code in opmap.items() if name.startswith(_IDLE) and code < 256)


def calling_point(skip: int) -> Point:
    """Where torch was called from. `skip`: how many frames above the caller's are ours."""
    frame = sys._getframe(skip + 2)
    while id(frame.f_globals) in _PASSING_ON and (back := frame.f_back):
        frame = back
    return frame.f_code, frame.f_lasti


def are_adjacent(first: Point, second: Point) -> bool:
    """Whether the second call is the first thing that is done after the first."""
    if first[0] is not second[0]:
        return False
    opcodes = first[0].co_code[first[1] + 2 : second[1] + 2 : 2]
    return len(opcodes.translate(None, _IDLE_OPCODES)) == 1
