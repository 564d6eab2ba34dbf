"""numpy is the oracle for floats, and Python's integers for wraparound."""

import math
import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import events

UNARY = "exp exp2 expm1 log log2 log10 log1p sqrt square reciprocal arcsin arccos arctanh arccosh sinh cosh tan".split()
BINARY = (
    "add subtract multiply divide power hypot logaddexp arctan2 fmod remainder floor_divide".split()
)
TORCH_NAMES = {"power": "pow"}
KINDS = {"divide by zero": "divide", "overflow": "over", "invalid value": "invalid"}


def floats(width):
    largest = float(np.finfo(f"float{width}").max)
    # Within 1% of the lowest value is a mask, which is the one deliberate difference here.
    special = st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, largest, -largest / 2])
    anything = st.floats(width=width, allow_nan=False, allow_infinity=False)
    return special | anything.filter(lambda x: x > -0.98 * largest)


@pytest.mark.parametrize("width", [16, 32, 64])
@pytest.mark.parametrize("name", UNARY + BINARY)
@given(data=st.data())
def test_same_category_as_numpy(name, width, data):
    arrays = [
        np.array([data.draw(floats(width))], f"float{width}") for _ in range(1 + (name in BINARY))
    ]
    expected = []
    with np.errstate(
        all="call", under="ignore", call=lambda kind, flag: expected.append(KINDS[kind])
    ):
        theirs = getattr(np, name)(*arrays)
    with events() as found:
        ours = getattr(torch, TORCH_NAMES.get(name, name))(*map(torch.from_numpy, arrays)).numpy()
    if np.isfinite(ours).all():  # numpy also flags steps on the way to a finite result
        assert found == []
    elif np.array_equal(
        ours, theirs, equal_nan=True
    ):  # or else the kernels differ, not the verdicts
        assert [event.category for event in found] == expected[:1]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_underflow_as_in_numpy(dtype):
    tiny = np.finfo(dtype).tiny
    for name, values in [
        ("exp", [-2000]),
        ("exp", [-1]),
        ("multiply", [tiny, tiny]),
        ("multiply", [tiny, 0]),
        ("divide", [tiny, 3]),
        ("subtract", [1, 1]),
    ]:
        arrays, expected = [np.array([value], dtype) for value in values], []
        with np.errstate(under="call", call=lambda kind, flag, seen=expected: seen.append("under")):
            getattr(np, name)(*arrays)
        with events(under="call") as found:
            getattr(torch, name)(*map(torch.from_numpy, arrays))
        assert [event.category for event in found] == expected, (name, values)


INTEGER_OPS = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "mul_": (lambda a, b: a.clone().mul_(b), operator.mul),
    "rsub": (lambda a, b: 5 - a, lambda a, b: 5 - a),
    "plus": (lambda a, b: a + 100, lambda a, b: a + 100),
    "minus_": (lambda a, b: a.clone().sub_(1), lambda a, b: a - 1),
    "times": (lambda a, b: 3 * a, lambda a, b: 3 * a),
    "neg": (lambda a, b: -a, lambda a, b: -a),
    "abs": (lambda a, b: a.abs(), lambda a, b: abs(a)),
    "cube": (lambda a, b: a**3, lambda a, b: a**3),
    "alpha": (lambda a, b: torch.add(a, b, alpha=3), lambda a, b: a + 3 * b),
    "addcmul": (lambda a, b: torch.addcmul(a, a, b), lambda a, b: a + a * b),
    "sum": (lambda a, b: torch.cat([a, b]).sum(dtype=a.dtype), operator.add),
    "prod": (lambda a, b: torch.cat([a, b]).prod(dtype=a.dtype), operator.mul),
    "cumsum": (lambda a, b: torch.cat([a, b]).cumsum(0, dtype=a.dtype), operator.add),
    "diff": (lambda a, b: torch.cat([b, a]).diff(), operator.sub),
    "dot": (lambda a, b: torch.cat([a, a]) @ torch.cat([b, b]), lambda a, b: 2 * a * b),
    "scatter_add": (lambda a, b: a.scatter_add(0, torch.tensor([0]), b), operator.add),
    "lcm": (lambda a, b: torch.lcm(a // 2, b // 2), lambda a, b: math.lcm(a // 2, b // 2)),
}


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
@pytest.mark.parametrize("name", INTEGER_OPS)
@given(data=st.data(), deferred=st.booleans())
def test_wraparound_as_python_sees_it(name, dtype, data, deferred):
    info = torch.iinfo(dtype)
    integers = st.sampled_from([info.min, info.max, 0, 1, info.max // 2 + 1]) | st.integers(
        info.min, info.max
    )
    a, b = data.draw(integers), data.draw(integers)
    ours, exact = INTEGER_OPS[name]
    with events(deferred=deferred) as found:
        ours(torch.tensor([a], dtype=dtype), torch.tensor([b], dtype=dtype))
    assert [event.category for event in found] == ["over"] * (
        not info.min <= exact(a, b) <= info.max
    )


@pytest.mark.parametrize("target", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
@given(
    value=st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from([2.0**63, -(2.0**63), 127.9, -1.0])
)
def test_a_cast_is_out_of_range_as_python_sees_it(target, value):
    with events() as found:
        torch.tensor([value], dtype=torch.float64).to(target)
    assert bool(found) != (torch.iinfo(target).min <= int(value) <= torch.iinfo(target).max)


def test_a_number_that_torch_refuses_gets_torchs_own_error():
    def message():
        with pytest.raises((OverflowError, RuntimeError)) as caught:
            torch.tensor(1).add_(10**400)
        return repr(caught.value)

    with events():
        checked = message()
    assert checked == message()
