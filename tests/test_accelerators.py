"""Where an accelerator differs from the CPU. Run with `--device=simulated`, `cuda` or `mps`."""

import gc
import inspect
from contextlib import nullcontext
from functools import partial
from math import inf, nan

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import assert_identical, events, first_event, is_here, python, write_script
from torch import nn, tensor
from torch.utils.checkpoint import checkpoint

from torchseterr import NumericalError, NumericalWarning, errstate, geterr, guard, seterr
from torchseterr._torch_private import function_modes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
each_timing = pytest.mark.parametrize("deferred", [False, True], ids=["immediate", "deferred"])


def each(name, cases):
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


# Autograd's device threads


def what_checking_replaces():
    owners = torch.autograd, torch.optim.Optimizer, torch.amp.GradScaler
    functions = {
        f"{owner.__name__}.{name}": value
        for owner in owners
        for name, value in vars(owner).items()
        if inspect.isfunction(value)
    }
    return {"modes": function_modes(), **functions}


def with_no_guard_about():
    """An earlier test's guard keeps the patches in until it is collected and a scope has ended."""
    gc.collect()
    with errstate(all="raise"):
        pass
    return what_checking_replaces()


@pytest.fixture
def without_the_collector():
    """What is switched off only by a garbage collection is not switched off."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()
    gc.collect()


def leaf():
    return torch.ones(4, requires_grad=True)


BACKWARD_PASSES = {
    "backward": lambda x: x.tanh().sum().backward(),
    "grad": lambda x: torch.autograd.grad(x.exp().sum(), x),
    "reentrant": lambda x: checkpoint(torch.sin, x * 2, use_reentrant=True).sum().backward(),
    "through_the_cpu": lambda x: x.cpu().tanh().to(x.device).sum().backward(),
}


@each("backward", BACKWARD_PASSES)
def test_nothing_stays_on_after_a_scope_that_ends_in_backward(
    backward, device, without_the_collector
):
    before = with_no_guard_about()
    for _ in range(100):  # it is a race with autograd's thread
        with errstate(all="raise"):
            backward(leaf())
        assert what_checking_replaces() == before


def test_nothing_stays_on_while_autograd_still_holds_its_copy_of_the_context(
    device, without_the_collector
):
    """The same race, with autograd's thread made to lose it."""
    copies, before, x = [], with_no_guard_about(), leaf()

    def keep_the_copy(grad):
        if torch._C._is_key_in_tls("context"):
            copies.append(torch._C._get_obj_in_tls("context"))

    x.register_hook(keep_the_copy)
    with errstate(all="raise"):
        x.tanh().sum().backward()
    if not copies:
        pytest.skip("this torch hands no context to autograd's threads")
    after = what_checking_replaces()
    copies.clear()
    assert after == before


def test_nothing_stays_on_after_seterr_is_undone(device, without_the_collector):
    before = with_no_guard_about()
    for _ in range(100):
        old = seterr(all="raise")
        try:
            leaf().tanh().sum().backward()
        finally:
            seterr(**old)
        assert what_checking_replaces() == before


def in_a_tensor_hook(function):
    y = leaf() * 2
    y.register_hook(function)
    y.sum().backward()


def in_a_node_hook(function):
    y = leaf() * 2
    y.grad_fn.register_prehook(lambda grads: (function(grads[0]),))
    y.sum().backward()


def in_a_custom_backward(function):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: function(grad))

    Custom.apply(leaf() * 2).sum().backward()


each_place_in_backward = pytest.mark.parametrize(
    "run", [in_a_tensor_hook, in_a_node_hook, in_a_custom_backward]
)


@each_place_in_backward
def test_errstate_in_backward_adds_to_the_callers_policy(run, device):
    seen = []

    def look(grad):
        seen.append(geterr())
        with errstate(invalid="ignore"):
            seen.append(geterr())
        seen.append(geterr())
        return grad

    with errstate(all="raise", over="warn"):
        callers = geterr()
        run(look)
    assert seen == [callers, callers | {"invalid": "ignore"}, callers]


@each_place_in_backward
def test_errstate_in_backward_excuses_only_what_it_names(run, device):
    def spoil(grad):
        with errstate(invalid="ignore"):
            grad = grad + (-grad).sqrt().nan_to_num()
            return grad / torch.zeros_like(grad)  # here

    event = first_event(lambda: run(spoil))
    assert (event.category, is_here(event)) == ("divide", True), event


@each_place_in_backward
@pytest.mark.parametrize("outer", [nullcontext, partial(errstate, all="warn")], ids=["off", "on"])
def test_errstate_in_backward_leaves_nothing_behind(run, outer, device, without_the_collector):
    before = with_no_guard_about()
    for _ in range(20):
        with outer():
            run(errstate(all="raise")(lambda grad: grad * 2))
        assert what_checking_replaces() == before
    run(lambda grad: grad / 0)  # nor on autograd's thread


@each_place_in_backward
def test_errstate_in_backward_checks_although_its_caller_does_not(run, device):
    with pytest.raises(NumericalError, match="divide by zero"):
        run(errstate(all="raise")(lambda grad: grad / 0))


# No float64. The programs of tests/judge/test_programs.py also run without it.


def stepped(optimizer_class, gradient, dtype=torch.float32, **options):
    weight = nn.Parameter(torch.ones(3, dtype=dtype))
    weight.grad = tensor([1.0, gradient, 1.0], dtype=dtype)
    optimizer_class([weight], **options).step()


def causal_mask(size=3):
    return torch.full((size, size), -inf).triu(1)


FAULTS_THAT_NEED_A_WIDER_DTYPE = {
    "to_half": lambda: tensor([1.0, -7e4]).half(),
    "to_bfloat16": lambda: tensor([3.4e38]).bfloat16(),
    "to_half_beside_a_mask": lambda: tensor([-inf, 7e4]).half(),
    "to_int32": lambda: tensor([2.0**31]).int(),
    "to_int64": lambda: tensor([2.0**63]).long(),
    "integer_to_half": lambda: tensor([2**24 + 1]).half(),
    "int8_negation": lambda: -tensor([-128], dtype=torch.int8),
    "uint8_difference": lambda: tensor([1], dtype=torch.uint8) - 2,
    "int32_sum_by_one": lambda: tensor([2**31 - 1], dtype=torch.int32) + 1,
    "int32_square": lambda: tensor([46341], dtype=torch.int32).square(),
    "int64_sum_by_one": lambda: tensor([2**63 - 1]) + 1,
    "int64_product": lambda: tensor([2**32]) * tensor([2**31]),
    "int64_power": lambda: tensor([10]) ** 19,
    "float32_product": lambda: tensor([1e30]) * tensor([1e30]),
    "float32_exp": lambda: tensor([100.0]).exp(),
    "bfloat16_matmul": lambda: (x := torch.full((2, 2), 1e20).bfloat16()) @ x,
    "complex_product": lambda: tensor([1e30 + 1j]) * tensor([1e30 + 1j]),
    "pole": lambda: tensor([-1.0]).log1p(),
    "gradient": lambda: ((leaf() * 1e-30 * 1e30) * 1e30).sum().backward(),
    "adam": partial(stepped, torch.optim.Adam, 1e30),
    "adagrad": partial(stepped, torch.optim.Adagrad, 1e30),
    "rmsprop_in_half": partial(stepped, torch.optim.RMSprop, 6e4, torch.float16),
    "sgd": partial(stepped, torch.optim.SGD, 1e30, lr=1e10),
    "sgd_given_nan": partial(stepped, torch.optim.SGD, nan),
}


@each("program", FAULTS_THAT_NEED_A_WIDER_DTYPE)
def test_a_report_is_the_cpus_without_float64(program, simulated):
    def report():
        event = first_event(program)
        return event.category, event.op, event.phase, event.index, event.why

    with torch.device("cpu"):
        expected = report()
    with simulated.no_float64():
        assert report() == expected


CLOSE_CALLS = {
    "mask_to_half": lambda: causal_mask().half(),
    "mask_to_bfloat16": lambda: causal_mask().bfloat16(),
    "mask_copied_into_half": lambda: torch.zeros(3, 3).half().copy_(causal_mask()),
    "lowest_to_half": lambda: torch.full((2,), torch.finfo(torch.float32).min).half(),
    # float32 cannot tell these from their neighbours that overflow.
    "int32_at_its_limit": lambda: tensor([2**31 - 2, 0]).int() + tensor([1, 9]).int(),
    "int32_square": lambda: tensor([46340, 1]).int() * tensor([46340, 99999]).int(),
    "int64_at_its_limit": lambda: tensor([2**63 - 2, 0]) + tensor([1, 9]),
    "int64_to_int32": lambda: tensor([2**31 - 1, -(2**31)]).int(),
}


@each("program", CLOSE_CALLS)
def test_a_close_call_is_silent_without_float64(program, simulated):
    with simulated.no_float64():
        assert_identical(errstate(all="raise")(program)(), program())


class ScaledTraining:
    def __init__(self, device, scale, depth=2, clips=True, **options):
        torch.manual_seed(0)
        blocks = (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(depth))
        self.model, self.x = nn.Sequential(*blocks, nn.Linear(8, 1)), torch.randn(2, 4, 8)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **options)
        self.scaler, self.clips = torch.amp.GradScaler(device, scale), clips

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast(self.x.device.type, torch.float16):
            loss = self.model(self.x).float().square().mean()
        self.scaler.scale(loss).backward()
        if self.clips:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()


@each_timing
@pytest.mark.parametrize("clips", [False, True], ids=["plain", "clipped"])
def test_a_scaler_finds_its_scale_without_float64(clips, deferred, simulated):
    def train():
        run = ScaledTraining("gpu", 2.0**19, depth=1, clips=clips)
        for _ in range(6):
            run.step()
        assert run.optimizer.state and run.scaler.get_scale() < 2.0**19
        return list(run.model.parameters())

    with simulated.no_float64():
        expected = train()
        assert_identical(errstate(all="raise", deferred=deferred)(train)(), expected)


# nn.DataParallel


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()  # here


@pytest.fixture
def replicated(device):
    """A model that takes the root of its input, with a replica on each of two devices."""
    if device == "cpu" or torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    return nn.DataParallel(nn.Sequential(nn.PReLU(), Root()), device_ids=[0, 1])


def batch_with(value, row):
    batch = torch.ones(4, 2)
    batch[row] = value
    return batch


@each_timing
@pytest.mark.parametrize("row", [0, 3], ids=["first_replica", "second_replica"])
@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_fault_in_a_replica_is_named(replicated, value, phase, row, deferred, device):
    def step():
        replicated(batch_with(value, row)).sum().backward()

    event = first_event(step, all="raise", deferred=deferred)
    assert (event.op, event.phase, is_here(event)) == ("torch.Tensor.sqrt", phase, True), event


def test_replicas_follow_seterr(replicated, device):
    old = seterr(all="raise")
    try:
        with pytest.raises(NumericalError, match="torch.Tensor.sqrt"):
            replicated(batch_with(-1.0, 3))
    finally:
        seterr(**old)
    assert replicated(batch_with(-1.0, 3)).isnan().any()


def test_a_replicas_fault_is_reported_once_and_with_its_module(replicated, device):
    with events() as found:
        replicated(batch_with(-1.0, 3)).sum()
    assert [event.op for event in found] == ["torch.Tensor.sqrt"]
    assert found[0].module in ("1", "module.1")


def test_replicas_follow_the_allowlist(replicated, device):
    with errstate(all="raise", allow=[Root]):
        replicated(batch_with(-1.0, 3)).sum()


def test_healthy_replicas_are_silent_and_unchanged(replicated, device):
    def gradients():
        loss = replicated(batch_with(2.0, 1)).sum()
        return torch.autograd.grad(loss, list(replicated.parameters()))

    assert_identical(errstate(all="raise")(gradients)(), gradients())


# Random streams


@pytest.fixture(params=[0, 1], ids=["first_device", "second_device"])
def place(request, device):
    if request.param and (device == "cpu" or torch.accelerator.device_count() < 2):
        pytest.skip("needs two devices")
    torch.compiler.reset()
    return torch.device(device, request.param)


def next_numbers(place):
    return torch.rand(3, device=place), torch.rand(3, device="cpu")


DRAWS_THAT_MAY_BE_ZERO = {
    "dropout": F.dropout,
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "randint": lambda x: torch.randint_like(x, 2),
}


@each("draw", DRAWS_THAT_MAY_BE_ZERO)
def test_a_compiled_graph_is_replayed_with_the_numbers_that_it_drew(draw, place, device):
    compiled = torch.compile(lambda x: 1 / draw(x), backend="aot_eager")
    for _ in range(12):
        with events() as found:
            result = compiled(torch.ones(1, device=place))
        assert [event.category for event in found] == ["divide"] * result.isinf().item()


RANDOM_PROGRAMS = {
    "compiled_mask": lambda x: torch.compile(
        lambda x: F.dropout(x).masked_fill(x > 0, -inf), backend="aot_eager"
    )(x),
    "compiled_fault": lambda x: torch.compile(lambda x: 1 / F.dropout(x), backend="aot_eager")(x),
    "overflow_in_dropout": lambda x: F.dropout(torch.full_like(x, 6e4).half()),
    "overflow_in_place": lambda x: x.half().normal_(std=6e4),
    "checkpointed_fault": lambda x: (
        checkpoint(lambda x: F.dropout(x.abs()).sqrt(), x.requires_grad_(), use_reentrant=False)
        .sum()
        .backward()
    ),
}


@each("program", RANDOM_PROGRAMS)
def test_a_second_look_leaves_the_random_streams_alone(program, place, device):
    def run(scope):
        torch.manual_seed(0)
        with scope:
            result = program(torch.randn(64, device=place))
        return result, next_numbers(place)

    assert_identical(run(events()), run(nullcontext()))


def test_guard_replays_a_step_with_the_numbers_that_it_drew(place, device):
    def step(x):
        return (1 / F.dropout(x)).sum()  # here

    for seed in range(8):
        torch.manual_seed(seed)
        if step(torch.ones(1, device=place)).isinf():
            torch.manual_seed(seed)
            with pytest.raises(NumericalError) as caught:
                guard()(step)(torch.ones(1, device=place))
            assert (caught.value.event.category, is_here(caught.value.event)) == ("divide", True)


def test_a_step_that_guard_skips_draws_nothing(place, device):
    x = torch.ones(64, device=place)
    expected = next_numbers(place)
    torch.manual_seed(0)
    with pytest.warns(NumericalWarning):
        guard(on_fault="skip")(lambda x: (1 / F.dropout(x)).sum())(x)
    assert_identical(next_numbers(place), expected)


# Memory that is not written yet


def unwritten(*shape, dtype=torch.float32):
    """As `torch.empty` may return it on any device: full of NaN that nobody computed."""
    memory = torch.empty(shape, dtype=dtype)
    memory.untyped_storage().fill_(0xFF)
    return memory


@torch.library.custom_op("accelerator_tests::store", mutates_args=["cache"])
def store(cache: torch.Tensor, slots: torch.Tensor, x: torch.Tensor) -> None:
    cache[slots] = x.to(cache.dtype)


@torch.library.custom_op("accelerator_tests::store_all", mutates_args=["caches"])
def store_all(caches: list[torch.Tensor], slots: torch.Tensor, x: torch.Tensor) -> None:
    for cache in caches:
        cache[slots] = x.to(cache.dtype)


each_way_to_store = each(
    "write",
    {
        "function": store,
        "operator": torch.ops.accelerator_tests.store,
        "list": lambda cache, slots, x: store_all(list(cache.chunk(2)), slots, x),
        "index_copy": lambda cache, slots, x: cache.index_copy_(0, slots, x.to(cache.dtype)),
    },
)


@each_way_to_store
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [8, 50_000])
def test_an_op_may_fill_part_of_an_empty_cache(write, dtype, rows, device):
    cache = unwritten(rows, 4, dtype=dtype)
    with errstate(all="raise"):
        for slot in range(3):
            write(cache, tensor([slot]), torch.ones(1, 4))
            cache[: slot + 1].sum()


@each_way_to_store
def test_a_cache_is_not_cloned(write, simulated):
    cache, slots, x = torch.zeros(50_000, 4), tensor([1]), torch.ones(1, 4)
    with errstate(all="raise"), simulated.counting() as counts:
        write(cache, slots, x)
    assert counts.bytes_allocated < cache.nbytes / 10


def test_a_nan_that_is_stored_in_a_cache_is_still_reported(device):
    cache = unwritten(8, 4)

    def program():
        store(cache, tensor([0]), torch.full((1, 4), nan))
        cache[0].sum()

    assert first_event(program).category == "nan"


def copy_into_one_buffer(weights, *sizes):
    return torch.cat([weight.flatten() for weight in weights])


def flatten_like_cudnn(weights, *sizes):
    """The weights become views of the buffer. The verdict must not rest on that side effect."""
    flat = copy_into_one_buffer(weights)
    for weight, part in zip(weights, flat.split([each.numel() for each in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("kernel", [flatten_like_cudnn, copy_into_one_buffer])
def test_cudnn_may_flatten_weights_before_they_are_initialised(kernel, kind, simulated):
    class AsOnCuda(kind):
        @torch.no_grad()
        def flatten_parameters(self):  # `__init__` calls this, and then `reset_parameters`
            torch._cudnn_rnn_flatten_weight(self._flat_weights, 4, 4, 2, 4, 0, 1, False, False)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn_flatten_weight", kernel, "PrivateUse1")
        with simulated.poison(), errstate(all="raise"):
            assert AsOnCuda(4, 4).weight_hh_l0.square().sum().isfinite()


def test_a_recurrent_layer_can_be_built_in_memory_that_held_nan(device):
    freed = [unwritten(size) for size in (16, 64) for _ in range(64)]
    del freed  # a caching allocator hands these out next
    with errstate(all="raise"):
        assert nn.LSTM(4, 4).weight_hh_l0.square().sum().isfinite()


def attend_like_cuda(query, key, value, *options, **named):
    """CUDA's kernel pads each row of its logsumexp with +inf, to a multiple of 32."""
    scores, unused = query @ key.mT / query.size(-1) ** 0.5, torch.zeros((), dtype=torch.long)
    logsumexp = F.pad(scores.logsumexp(-1), (0, -query.size(-2) % 32), value=inf)
    return scores.softmax(-1) @ value, logsumexp, unused, unused.clone()


def test_efficient_attention_may_pad_its_logsumexp(device):
    if device in ("cpu", "mps"):
        pytest.skip(f"{device} has no efficient attention")
    name, x = "_scaled_dot_product_efficient_attention", torch.randn(1, 2, 5, 8)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, attend_like_cuda, "PrivateUse1")
        with errstate(all="raise"):
            output, logsumexp, *_ = getattr(torch.ops.aten, name)(x, x, x, None, True)
            assert (output.sum() + logsumexp[..., :5].sum()).isfinite()


@pytest.fixture
def one_rank():
    if not dist.is_available():
        pytest.skip("this torch has no torch.distributed")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("collective", ["all_gather_into_tensor", "reduce_scatter_tensor"])
@pytest.mark.parametrize("async_ops", [False, True], ids=["blocking", "async"])
def test_a_coalesced_collective_writes_only_when_its_group_ends(collective, async_ops, one_rank):
    outputs = [unwritten(4), unwritten(4)]
    with errstate(all="raise"):
        with dist._coalescing_manager(async_ops=async_ops) as group:
            for output in outputs:
                getattr(dist, collective)(output, torch.ones(4))
        group.wait()
        assert sum(outputs).sum() == 8


DTENSOR_WITHOUT_PEERS = """
    import sys
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torchseterr import errstate

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    mesh = init_device_mesh("cpu", (4,))
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    for action in ("ignore", "warn"):
        with errstate(all=action):
            weight = distribute_tensor(torch.ones(8, 4), mesh, [Shard(0)]).requires_grad_()
            x = DTensor.from_local(torch.ones(4, 4), mesh, [Replicate()])
            (weight @ x).tanh().full_tensor().sum().backward()
            total = DTensor.from_local(torch.ones(8, 4), mesh, [Partial()])
            total.redistribute(mesh, [Shard(0)]).exp().redistribute(mesh, [Shard(1)]) + 1
        print(action)
"""


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
def test_dtensor_runs_on_the_fake_backend(tmp_path):
    """What `full_tensor` gathers from fake peers can hold anything, so a warning is no failure."""
    result = python(write_script(tmp_path, DTENSOR_WITHOUT_PEERS))
    assert (result.returncode, result.stdout.split()) == (0, ["ignore", "warn"]), result.stderr


# Waits


def cost(simulated, function, **settings):
    with errstate(**settings):
        function()  # the first call may look at its operands, and remember them
        with simulated.counting() as counts:
            function()
    return counts


def floats(dtype=torch.float32):
    return torch.rand(300, 300).to(dtype)


def whole(dtype=torch.int64):
    return torch.randint(1, 9, (100,), dtype=dtype)


#: Each makes the operands, and returns the call.
HEALTHY_CALLS = {
    "linear": lambda: partial(nn.Linear(300, 300), floats()),
    "add_a_mask": lambda: partial(torch.add, floats(), causal_mask(300)),
    "add_a_mask_in_half": lambda: partial(torch.add, floats().half(), causal_mask(300).half()),
    "add_a_mask_in_place": lambda: partial(floats().add_, causal_mask(300)),
    "add_a_broadcast_mask": lambda: partial(torch.add, floats(), causal_mask(300)[0]),
    "scale_masked_scores": lambda: partial(torch.div, causal_mask(300), 8),
    "baddbmm_with_a_mask": lambda: partial(
        torch.baddbmm, causal_mask(300), floats()[None], floats()[None]
    ),
    "masked_fill": lambda: partial(floats().masked_fill, floats() > 0.5, -inf),
    "masked_softmax": lambda: partial(causal_mask(300).softmax, -1),
    "masked_log_softmax": lambda: partial(causal_mask(300).log_softmax, -1),
    "cast_a_mask": lambda: causal_mask(300).half,
    "cast_to_half": lambda: floats().half,
    "cast_to_integer": lambda: floats().long,
    "batch_norm": lambda: partial(nn.BatchNorm1d(300), floats()),
    "instance_norm": lambda: partial(
        nn.InstanceNorm1d(300, track_running_stats=True), floats()[None]
    ),
    "layer_norm": lambda: partial(nn.LayerNorm(300), floats()),
    "integer_sum": lambda: partial(torch.add, whole(), whole()),
    "integer_product": lambda: partial(torch.mul, whole(torch.int32), whole(torch.int32)),
    "integer_in_place": lambda: partial(whole().add_, whole()),
    "integer_cumsum": lambda: partial(whole().cumsum, 0),
    "large_half_total": lambda: (floats().half() + 1).relu,
    "large_half_in_place": lambda: partial((floats().half() + 1).mul_, 1.5),
    "several_results": lambda: partial(torch.var_mean, floats(), 0),
    "foreach": lambda: partial(torch._foreach_mul, [floats() for _ in range(8)], 2.0),
    "foreach_in_place": lambda: partial(torch._foreach_mul_, [floats() for _ in range(8)], 2.0),
}


@each("make", HEALTHY_CALLS)
@torch.no_grad()
def test_a_healthy_call_waits_twice_at_most(make, simulated):
    call = make()
    checked, unchecked = cost(simulated, call, all="raise"), cost(simulated, call)
    assert checked.waits - unchecked.waits <= 2, checked.waits_by_cause


@each_timing
@each("options", {"clipped": {}, "plain": {"clips": False}, "fused": {"fused": True}})
def test_a_step_that_a_scaler_skips_costs_about_as_much_as_a_healthy_one(
    options, deferred, simulated
):
    def waits(scale):
        run = ScaledTraining("gpu", scale, depth=3, **options)
        counts = cost(simulated, run.step, all="raise", deferred=deferred)
        return counts.waits, run.scaler.get_scale() / scale

    (healthy, kept), (skipped, lowered) = waits(64.0), waits(2.0**30)
    assert (kept, lowered) == (1, 1 / 4)
    assert skipped <= 1.2 * healthy + 4
