"""Over torch's own op database. By default a seeded slice; `--whole-op-db` runs it all."""

import itertools
import random
import warnings

import pytest
import torch
from support import assert_identical, events
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from torchseterr import errstate

UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_", "nn.functional.max_unpool")
NEEDS_CUDA = ("jiterator", "torch._scaled_mm", "torch.ops.aten._flash", "torch.ops.aten._efficient")

# Written out here, apart from the package's own table, so that each checks the other.
ONLY_MOVE_OR_TEST = set(
    """
    H T mH mT __getitem__ _unsafe_masked_index alias_copy all allclose any argwhere as_strided
    as_strided_copy as_strided_scatter atleast_1d atleast_2d atleast_3d bfloat16 block_diag bool
    broadcast_tensors broadcast_to cartesian_prod cat cdouble cfloat chalf chunk clone column_stack
    combinations complex conj conj_physical contiguous diag diag_embed diagflat diagonal
    diagonal_copy diagonal_scatter double dsplit dstack expand expand_as expand_copy fft.fftshift
    fft.ifftshift fill flatten flip fliplr flipud float gather half hsplit hstack index_copy
    index_fill index_select item linalg.diagonal lu_unpack masked_fill masked_scatter masked_select
    meshgrid movedim narrow narrow_copy nn.functional.channel_shuffle nn.functional.pad
    nn.functional.pixel_shuffle nn.functional.pixel_unshuffle nn.functional.unfold
    nn.functional.upsample_nearest permute permute_copy positive ravel real repeat
    repeat_interleave reshape reshape_as resolve_conj resolve_neg roll rot90 scatter select
    select_scatter slice slice_scatter split split_with_sizes split_with_sizes_copy squeeze
    squeeze_copy stack t t_copy take take_along_dim tensor_split tile to to_sparse transpose
    transpose_copy tril triu unbind unbind_copy unflatten unfold unfold_copy unsafe_chunk
    unsafe_split unsqueeze unsqueeze_copy view view_as view_as_complex view_copy vsplit vstack where
    amax amin aminmax cummax cummin kthvalue median mode msort sort topk unique unique_consecutive
    _chunk_cat constant_pad_nd nanmean nanmedian nanquantile nansum nan_to_num fmax fmin
    """.split()
)
#: Their arguments decide whether they move or compute.
EITHER = {"max", "min", "index_put", "put", "nn.functional.interpolate", "nn.functional.embedding"}
EITHER |= {"histogram", "histogramdd", "masked.amax", "masked.amin", "masked.median"}


def pytest_generate_tests(metafunc):
    ops = [op for op in op_db if not op.name.startswith(UNINITIALISED + NEEDS_CUDA)]
    if not metafunc.config.getoption("--whole-op-db"):
        ops = random.Random(0).sample(ops, 90)
    metafunc.parametrize("op", ops, ids=[op.full_name for op in ops])


@pytest.fixture(autouse=True)
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def samples(op, dtype, differentiable=False):
    if op.supports_dtype(dtype, "cpu"):
        backward = (
            differentiable and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        )
        yield from itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=backward), 8)


def copy(tensor):
    if tensor.layout is not torch.strided or not tensor.is_contiguous() or tensor.storage_offset():
        return tensor.detach().requires_grad_(tensor.requires_grad)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def dense(tree):
    return [
        t.detach().to_dense() if t.layout is not torch.strided else t.detach()
        for t in tensors_in(tree)
    ]


def run(op, sample, scope):
    inputs = tree_map_only(torch.Tensor, copy, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    with scope() as found:
        outputs = op(inputs[0], *inputs[1], **inputs[2])
        roots = [t for t in tensors_in(outputs) if t.requires_grad and t.layout is torch.strided]
        leaves = [t for t in tensors_in(inputs) if t.requires_grad]
        gradients = ()
        if roots and leaves:
            gradients = torch.autograd.grad(
                roots, leaves, list(map(torch.ones_like, roots)), allow_unused=True
            )
    return dense((inputs, outputs, gradients)), torch.get_rng_state(), found


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.complex64, torch.int64], ids=str
)
def test_checking_changes_nothing_and_is_silent_on_healthy_samples(op, dtype):
    tried = 0
    for sample in samples(op, dtype, differentiable=True):
        try:
            expected, expected_random, _ = run(op, sample, errstate)
        except (RuntimeError, ValueError, TypeError):  # torch itself refuses
            continue
        actual, actual_random, found = run(op, sample, events)
        tried += 1
        if op.name not in ("linalg.lstsq", "linalg.ldl_solve"):  # whose LAPACK calls do not repeat
            assert_identical(actual, expected)
        assert torch.equal(actual_random, expected_random)
        if all(t.to(torch.complex128).isfinite().all() for t in expected):
            assert [str(e) for e in found if not is_truly_out_of_range(e, op, sample)] == []
    if not tried:
        pytest.skip("torch runs no sample of this op in this dtype")


def is_truly_out_of_range(event, op, sample):
    """The database's integer samples do wrap around, and its casts do go out of range."""
    if event.category != "over" or not event.result.dtype.startswith(("int", "uint")):
        return False
    if op.name in ("byte", "char", "short"):
        info = torch.iinfo(getattr(torch, event.result.dtype))
        values = sample.input.detach().to(torch.complex128).real.trunc()
        return values.min() < info.min or values.max() > info.max
    return "the true result is" in event.why and op.name.rpartition(".")[2] in (
        "prod",
        "cumprod",
        "vander",
    )


def test_a_planted_nan_is_reported_by_arithmetic_and_by_no_move(op):
    tried = 0
    for sample in samples(op, torch.float32):
        operand = next(iter(tensors_in(sample.input)), None)
        if operand is None or operand.layout is not torch.strided or not operand.numel():
            continue
        if not operand.is_floating_point() or op.name in ("linalg.eig", "linalg.eigvals"):
            continue  # LAPACK's eig can crash on NaN
        try:
            if not all(
                t.to(torch.complex128).isfinite().all() for t in run(op, sample, errstate)[0]
            ):
                continue
            operand[(0,) * operand.dim()] = torch.nan
            outputs = dense(op(sample.input, *sample.args, **sample.kwargs))
        except (RuntimeError, ValueError, TypeError):
            continue
        _, random_state, found = run(op, sample, events)
        tried += 1
        assert torch.equal(random_state, run(op, sample, errstate)[1])
        if op.name in ONLY_MOVE_OR_TEST:
            assert found == []
        elif op.name not in EITHER and any(t.isnan().any() for t in outputs):
            is_view = all(t.untyped_storage() is operand.untyped_storage() for t in outputs)
            assert is_view or [event.category for event in found][:1] == ["nan"]
    if not tried:
        pytest.skip("no sample of this op takes a NaN")
