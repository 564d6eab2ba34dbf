"""Where an op has an exact infinity. This is what tells `divide` from `over`."""

from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from .._torch_private import Function

_Rule = Function


def _always(*inputs: object) -> bool:
    return True


def _gamma_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


def _power_pole(base: Tensor, exponent: Tensor) -> Tensor:
    return (base == 0) & (exponent.real < 0)


_RULES: dict[str, _Rule] = {
    "div": lambda x, y, *rest: y == 0,
    "floor_divide": lambda x, y: y == 0,
    "addcdiv": lambda base, x, y, *rest: y == 0,
    "reciprocal": lambda x: x == 0,
    "pow": _power_pole,
    "float_power": _power_pole,
    "xlogy": lambda x, y: y == 0,
    "xlog1py": lambda x, y: y == -1,
    "lgamma": _gamma_pole,
    "digamma": _gamma_pole,
    "polygamma": lambda first, second: _gamma_pole(second if second.dim() else first),
    "zeta": lambda x, q: (x == 1) | _gamma_pole(q),
    "entr": lambda x: x < 0,
}
# These cannot overflow, so each of their infinities is exact.
_RULES |= dict.fromkeys(
    """
    log log2 log10 log1p rsqrt atanh logit erfinv ndtri logdet slogdet ctc_loss bessel_y0
    bessel_y1 modified_bessel_k0 scaled_modified_bessel_k0 logsumexp cond
    """.split(),
    _always,
)
_RULES |= dict.fromkeys(("modified_bessel_k1", "scaled_modified_bessel_k1"), _RULES["reciprocal"])

#: Ops whose derivative has a pole where the op itself is finite, or where it has one too.
_STEEP = frozenset("sqrt asin acos acosh std norm vector_norm angle atan2 eigh svd".split())


#: These divide by a pivot or a count, so an infinity that no wider dtype cures is exact.
SINGULAR = frozenset(
    """
    solve_triangular triangular_solve inv_ex solve_ex cholesky_solve cholesky_inverse lu_solve
    ldl_solve var std var_mean std_mean native_batch_norm
    """.split()
)


def has_poles(key: str) -> bool:
    return key in _RULES


def derivative_has_poles(key: str) -> bool:
    return key in _STEEP or key in _RULES


def at_pole(key: str, inputs: Sequence[object]) -> Tensor:
    """Which elements are at a pole, broadcastable to the result."""
    numbers = [
        x if isinstance(x, Tensor) else torch.as_tensor(numpy.asarray(x))  # not rounded to float32
        for x in inputs
        if isinstance(x, Tensor | int | float | complex)
    ]
    return torch.as_tensor(key in _RULES and _RULES[key](*numbers))


def needs_operand(key: str) -> bool:
    """Whether it takes the operands' values to tell if an infinity is at a pole."""
    return _RULES.get(key, _always) is not _always
