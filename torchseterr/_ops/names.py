"""One key for all spellings of an op: function, method, operator, in-place and foreach."""

import re
from typing import Any

import torch
from torch.overrides import resolve_name

from .._torch_private import OpOverload, OpOverloadPacket

_ALIASES = {
    "add": "radd iadd",
    "sub": "subtract rsub isub",
    "mul": "multiply rmul imul",
    "div": "divide true_divide truediv rtruediv itruediv rdiv idiv",
    "floor_divide": "floordiv rfloordiv ifloordiv",
    "remainder": "mod rmod imod",
    "pow": "rpow ipow",
    "matmul": "rmatmul",
    "neg": "negative",
    "abs": "absolute",
    "clamp": "clip clamp_min clamp_max",
    "trunc": "fix",
    "sigmoid": "expit",
    "lgamma": "gammaln",
    "mvlgamma": "multigammaln",
    "digamma": "psi",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "log_sigmoid": "logsigmoid",
    "cat": "concat concatenate",
    "inv": "inverse",
    "outer": "ger",
} | {f"a{name}": f"arc{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()}
_KEYS = {alias: key for key, aliases in _ALIASES.items() for alias in aliases.split()}


def raw_name(func: object) -> str:
    if isinstance(func, torch.library.CustomOpDef):
        return repr(func).rpartition("::")[2].rstrip(")>")
    return str(getattr(func, "__name__", type(func).__name__)).partition(".")[0]


def canonical(name: str) -> str:
    name = re.sub(r"^(foreach|special|linalg|fft)_", "", name.strip("_"))
    return _KEYS.get(name, name)


def key_of(func: object) -> str:
    return canonical(raw_name(func))


def key_of_node(name: str) -> str:
    """`LogSoftmaxBackward0` gives `log_softmax`."""
    stem = re.sub(r"(Backward)+\d*$", "", name.rpartition("::")[2])
    return canonical(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", stem).lower())


def is_built_in_node(name: str) -> bool:
    """torch numbers its own, which tells them from a `Function` that is called `Exp`."""
    return name[-1].isdigit()


def namespace(func: object) -> str | None:
    """The library of a `torch.ops` operator."""
    if isinstance(func, OpOverload | OpOverloadPacket):
        return str(func).partition(".")[0]
    return None


def is_torch_function(func: object) -> bool:
    """Whether `func` is torch's, or an operator registered with it."""
    if namespace(func) or isinstance(func, torch.library.CustomOpDef):
        return True
    home = getattr(func, "__objclass__", func)
    is_function = callable(func) and not isinstance(func, type)
    return is_function and str(getattr(home, "__module__", "")).partition(".")[0] == "torch"


def display_name(func: Any) -> str:
    if namespace(func):
        return f"torch.ops.{func}"
    if name := resolve_name(func):
        return str(name).replace("torch.functional.", "torch.")
    module = getattr(func, "__module__", None) or "torch.Tensor"
    return f"{module.replace('.distributed_c10d', '')}.{raw_name(func)}"
