"""A glance reads raw memory, so it is held against torch's own view of the same tensor."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchseterr._core.glance import glance
from torchseterr._core.screens import is_finite


def passes(tensor):
    return glance(tensor) < math.inf


VIEWS = [
    lambda x: x,
    lambda x: x.t(),
    lambda x: x[1:],
    lambda x: x[:1],
    lambda x: x[:, ::2],
    lambda x: x[1:].t(),
    lambda x: x[:1].expand_as(x),
    lambda x: x[1:].expand_as(x),
    lambda x: x[1, -1],
    lambda x: x[:0],
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [1, 1024, 1025, 4096, 4097, 16384, 16385])
@settings(max_examples=12)
@given(
    value=st.sampled_from([math.nan, -math.nan, math.inf, -math.inf, 1e25, -3.0]),
    place=st.sampled_from([0, -1]) | st.integers(0, 1 << 16),
)
def test_it_never_passes_a_bad_value(dtype, columns, value, place):
    whole = torch.ones(2, columns, dtype=dtype)
    whole.view(-1)[place % whole.numel()] = torch.tensor(value, dtype=torch.float64).to(dtype)
    for view in (make(whole) for make in VIEWS):
        expected = bool(view.isfinite().all())
        assert is_finite(view) == expected
        assert expected or not passes(view)
        if (bound := glance(view, tight=True)) < math.inf:
            assert (view.abs() <= bound).all()


def test_small_dense_tensors_pass_without_an_op():
    tensors = [torch.randn(()), torch.randn(9, 9).bfloat16(), torch.randn(50, 100).t()]
    with torch.profiler.profile() as profile:
        assert all(map(passes, tensors))
        bound = glance(tensors[2], tight=True)
    assert not profile.events()
    assert bound == pytest.approx(tensors[2].norm().item(), rel=1e-4)


def test_it_sets_off_none_of_numpys_errors():
    with np.errstate(all="raise"):
        assert glance(torch.full((4000,), 1e30)) == math.inf
        assert passes(torch.full((4000,), 1e-30))
        assert (np.ones(2) + 1).sum() == 4


def freed():
    view = torch.ones(8)[2:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        freed,
        lambda: torch._efficientzerotensor(8)[2:],
        lambda: torch.ones(8, device="meta")[2:],
        lambda: torch._to_functional_tensor(torch.ones(8))[2:],
        lambda: torch.ones(8).to_sparse(),
        lambda: torch.ones(2, 4).to_sparse_csr(),
    ],
)
def test_a_tensor_with_no_memory_of_its_own_is_not_read(make):
    tensor = make()
    assert not passes(tensor)
    assert is_finite(tensor)
