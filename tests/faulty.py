"""A program for each kind of fault. It is born on the line marked `here`. Model-labelled."""

from dataclasses import dataclass
from math import inf, nan

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

FAULTY = []


@dataclass
class Fault:
    program: object
    category: str
    phase: str
    #: Words that its `why` must have.
    why: str | None


def fault(category, phase="forward", why=None):
    def register(program):
        FAULTY.append(Fault(program, category, phase, why))

    return register


def leaf(*values, dtype=None):
    return tensor(values, dtype=dtype, requires_grad=True)


def half(*values):
    return tensor(values, dtype=torch.float16)


# Forms of a call


@fault("divide", why="log(0) is exactly infinite")
def function():
    return torch.log(tensor([1.0, 0.0])) * 2  # here


@fault("invalid", why="sqrt(-4) is undefined")
def method():
    return tensor([-4.0], dtype=torch.float64).sqrt() + 1  # here


@fault("divide", why="3 / 0")
def reflected_operator():
    return 3 / tensor([0.0], dtype=torch.bfloat16)  # here


@fault("divide", why="1 / 0")
def in_place():
    return tensor([2.0, 0.0]).reciprocal_()  # here


@fault("over")
def in_place_on_a_large_tensor():
    x = torch.full((20_000,), 300.0, dtype=torch.float16)
    x *= x  # here


@fault("invalid")
def out_that_aliases_an_operand():
    x = tensor([[-1.0, 4.0]])
    torch.sqrt(x[0], out=x[0])  # here


@fault("over")
def inplace_keyword():
    F.leaky_relu(half(-6e4), 3.0, inplace=True)  # here


@fault("divide")
def foreach():
    xs = [tensor([1.0]), tensor([2.0]), tensor([3.0])]
    torch._foreach_div_(xs, [tensor([1.0]), tensor([0.0]), tensor([0.0])])  # here


@fault("over", why="exp(999) is too large")
def aten_operator():
    torch.ops.aten.exp.default(tensor([999.0], dtype=torch.float64))  # here


@fault("over", why="in float32 the result is 9e+04")
def product_under_autocast():
    x = torch.full((1, 1), 300.0)
    with torch.autocast(x.device.type, torch.float16):
        return x @ x  # here


@fault("over")
def random_draw():
    nn.init.normal_(torch.zeros(64, dtype=torch.float16), std=6e4)  # here


@fault("over")
def overflow_beside_a_mask():
    return half(-inf, -6e4) + half(0, -2e4)  # here


@fault("over")
def overflow_in_one_row_beside_a_masked_one():
    return half(-inf, 1, -4e4, -4e4).view(2, 2).sum(1)  # here


@fault("over")
def overflow_upwards_beside_a_mask():
    return half(-inf, 6e4) + half(0, 2e4)  # here


@fault("over", why="float32 the result is 3.04")
def mean_loss_whose_sum_overflows():
    log_probs = torch.full((4, 21, 350, 350), 1 / 21).log().half()
    return F.nll_loss(log_probs.cpu(), torch.zeros(4, 350, 350, dtype=torch.long).cpu())  # here


# Bad data, and sentinels that are misused


@fault("nan", why="input already held nan at [1]")
def data():
    return torch.sum(tensor([1.0, nan]))  # here


@fault("nan", why="given the number nan")
def literal():
    return torch.ones(2) + torch.nan  # here


@fault("inf", why="already held inf")
def infinite_data_after_a_move():
    moved = torch.cat([tensor([1.0]), tensor([inf])]).flip(0)
    return moved * 2  # here


@fault("invalid", why="-inf - -inf is undefined")
def sentinels_cancel():
    mask = torch.full((2,), -inf)
    return mask - mask.max()  # here


@fault("invalid", why="every entry is masked")
def fully_masked_row():
    return torch.ones(2, 2).masked_fill(tensor([[False], [True]]), -inf).softmax(1)  # here


@fault("inf", why="factor of the product")
def mask_in_a_matrix_product():
    return tensor([[-inf, 1.0]]) @ torch.ones(2, 2)  # here


@fault("over")
def mask_value_in_a_matrix_product():
    return half(-65504, 1)[None] @ half(2, 1)[:, None]  # here


@fault("inf", why="infinite mask")
def target_is_masked_out():
    return F.cross_entropy(tensor([[0.0, -inf]]), tensor([1]))  # here


@fault("inf", why="infinite mask")
def hand_written_loss_is_infinite():
    log_probs = leaf(0.0, 1.0).masked_fill(tensor([False, True]), -inf).log_softmax(0)
    loss = -log_probs[1]  # here
    loss.backward()


@fault("inf")
def data_overwrites_a_sentinel():
    buffer = torch.full((2,), inf)
    buffer.copy_(tensor([inf, 1.0]))
    return buffer + 1  # here


@fault("invalid", why="is empty")
def mean_of_nothing():
    return torch.ones(0).mean()  # here


@fault("invalid", why="epsilon 1e-12 rounds to zero in float16")
def epsilon_inside_a_call():
    return F.normalize(half(0, 0), dim=0)  # here


@fault("divide", why="epsilon 1e-08 rounds to zero in float16")
def epsilon_on_the_line():
    return half(1) / (half(0) + 1e-8)  # here


@fault("divide", why="the 0 came from softmax")
def zero_from_an_underflow():
    probabilities = leaf(0.0, 200.0).softmax(0)
    return probabilities.log()  # here


# Integers and casts


@fault("over", why="the true result is 96,000")
def int16_product():
    return tensor([32000], dtype=torch.int16) * 3  # here


@fault("over")
def int64_sum_by_one():
    return tensor([2**63 - 1, 1]).sum()  # here


@fault("over")
def integer_in_place():
    counter = tensor([255], dtype=torch.uint8)
    counter += 1  # here


@fault("over")
def integer_cumprod():
    return torch.arange(1, 25).cumprod(0)  # here


@fault("over")
def integer_index_add():
    torch.zeros(1, dtype=torch.int8).index_add(0, tensor([0, 0]), tensor([100, 100]).char())  # here


@fault("over")
def integer_range():
    torch.arange(300, dtype=torch.uint8)  # here


@fault("over", why="1e+06 does not fit: float16 ends at 65,504")
def cast():
    return tensor([1e6]).half() + 1  # here


@fault("over")
def cast_between_integers():
    tensor([2**40]).int()  # here


@fault("over")
def cast_in_copy():
    torch.zeros(1, dtype=torch.uint8).copy_(tensor([-3.0]))  # here


@fault("over")
def cast_in_assignment():
    x = half(1, 2)
    x[1:] = tensor([7e4])  # here
    return x + 1


@fault("over")
def cast_in_a_constructor():
    tensor([1.0, 1e5], dtype=torch.float16)  # here


@fault("over")
def cast_from_numpy():
    torch.as_tensor(np.array([400]), dtype=torch.int8)  # here


@fault("over")
def cast_by_autocast():
    x = torch.full((1, 1), 1e5)
    with torch.autocast(x.device.type, torch.float16):
        return F.linear(x, torch.full((1, 1), 1e-3))  # here


@fault("invalid", why="nan has no integer value")
def nan_to_integer():
    tensor([nan]).long()  # here


@fault("over", why="448")
def float8_saturates():
    tensor([500.0]).to(torch.float8_e4m3fn)  # here


@fault("over", why="70,000 does not fit")
def cast_in_a_concatenation():
    return torch.cat([tensor([70_000]), half(1)]) + 1  # here


@fault("over")
def cast_of_a_fill_value():
    torch.zeros(2, dtype=torch.uint8).masked_fill(tensor([True, False]), -100)  # here


@fault("over")
def cast_of_sparse_values():
    torch.sparse_coo_tensor([[0]], tensor([1e6]), (1,), dtype=torch.float16)  # here


@fault("invalid")
def nan_summed_as_an_integer():
    tensor([nan, 1.0]).sum(dtype=torch.long)  # here


@fault("inf")
def a_sentinel_that_lends_its_dtype_excuses_nothing():
    return tensor([inf, 1.0]).double().to(torch.full((2,), inf)) + 1  # here


@fault("over")
def an_operand_that_beta_ignores_excuses_nothing():
    torch.addmm(torch.full((1, 1), nan), tensor([[1e30]]), tensor([[1e30]]), beta=0)  # here


@fault("divide")
def singular_system():
    torch.linalg.solve_triangular(tensor([[0.0]]), tensor([[1.0]]), upper=True)  # here


@fault("invalid", why="input holds +inf")
def softmax_of_a_filled_infinity():
    torch.full((2,), inf).softmax(0)  # here


# Other kinds of tensor


@fault("over")
def complex_overflow():
    return tensor([1e30 + 0j]) * tensor([1e30 + 0j]).real  # here


@fault("over")
def sparse_values():
    return tensor([[0.0, 1e30]]).to_sparse() * 1e30  # here


@fault("invalid")
def sparse_csr_values():
    return tensor([[0.0, -1.0]]).to_sparse_csr().sqrt()  # here


@fault("sparse", why="size is inconsistent with indices")
def sparse_index_past_the_size():
    torch.sparse_coo_tensor([[5]], [1.0], (2,))  # here


@fault("sparse")
def sparse_csc_pointers():
    torch.sparse_csc_tensor([0, 2, 1], [0, 1], [1.0, 2.0], (2, 2))  # here


@fault("over")
def nested():
    torch.nested.nested_tensor([tensor([1e30]), tensor([1.0, 2.0])]) * 1e30  # here


@fault("divide")
def jagged():
    torch.nested.nested_tensor(
        [tensor([0.0]), tensor([1.0, 2.0])], layout=torch.jagged
    ).log()  # here


@fault("invalid")
def quantized():
    torch.quantize_per_tensor(tensor([nan]), 0.1, 0, torch.qint8)  # here


class Tagged(torch.Tensor):
    pass


@fault("divide")
def subclass():
    tensor([0.0]).as_subclass(Tagged).log()  # here


@torch.library.custom_op("torchseterr_tests::inverse", mutates_args=())
def inverse(x: torch.Tensor) -> torch.Tensor:
    return 1 / x


@fault("divide")
def library_op():
    return inverse(tensor([0.0, 2.0])) + 1  # here


@fault("over")
def running_statistics():
    nn.BatchNorm1d(1).half()(half(-2e3, 2e3)[:, None])  # here


@fault("divide")
def tangent():
    with forward_ad.dual_level():
        return forward_ad.make_dual(tensor([0.0]), tensor([1.0])).sqrt() * 2  # here


# Backward


@fault("divide", "backward", why="the derivative of sqrt is infinite where output is 0")
def steep_derivative():
    root = (leaf(0.0, 1.0) * 2).sqrt()  # here
    root.sum().backward()


@fault("invalid", "backward", why="it met a gradient of zero from the where at faulty.py")
def where_trap():
    x = leaf(0.0, 1.0)
    root = x.sqrt()  # here
    torch.where(x > 0, root * 2, x).sum().backward()


@fault("invalid", "backward")
def inner_node_of_a_composite():
    pooled = F.lp_pool1d(leaf(1.0, 2.0).sub(tensor([1.0, 2.0])).abs()[None], 0.5, 2)  # here
    pooled.sum().backward()


@fault("divide", "backward")
def in_place_on_a_view():
    x = leaf(0.0, 1.0) * 1
    x[:1].sqrt_()  # here
    x.sum().backward()


@fault("divide", "backward")
def delivered_by_grad():
    x = leaf(1.0)
    angle = x.acos()  # here
    torch.autograd.grad(angle, x)


@fault("over", "backward", why="float16 ends at 65,504")
def gradient_overflows():
    scaled = leaf(1e-3, dtype=torch.float16) * 300  # here
    (scaled * 300).sum().backward()


@fault("over", "backward", why="added up")
def engine_adds_up_gradients():
    shared = leaf(1e-3, dtype=torch.float16) * 1  # here
    (shared * 4e4 + shared * 4e4).sum().backward()


@fault("over", "backward", why="added up")
def engine_adds_up_gradients_of_a_leaf():
    x = leaf(1e-3, dtype=torch.float16)
    loss = (x * 4e4 + x * 4e4).sum()
    loss.backward()  # here


@fault("over", "backward", why="(4e+04 + 4e+04)")
def accumulation_overflows():
    x = leaf(1e-3, dtype=torch.float16)
    for _ in range(2):
        loss = (x * 4e4).sum()
        loss.backward()  # here


@fault("divide", "backward")
def double_backward():
    x = leaf(0.0)
    y = x**1.5  # here
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    slope.backward()


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        scaled = grad / torch.zeros_like(grad)  # here
        return scaled * 2


@fault("divide", "backward")
def hand_written_backward():
    BadBackward.apply(leaf(1.0) * 2).sum().backward()


@fault("invalid", "backward")
def tensor_hook():
    x = leaf(1.0)
    x.register_hook(lambda grad: (-grad).sqrt())  # here
    x.view(1).sum().backward()


@fault("nan", "backward")
def callers_gradient():
    y = leaf(1.0).view(1)
    y.backward(tensor([nan]))  # here


def _steep_block(x):
    return (x * 2).sqrt() + 1  # here


@fault("divide", "backward")
def checkpointed():
    checkpoint(_steep_block, leaf(0.0), use_reentrant=False).sum().backward()


@fault("divide", "backward")
def reentrant_checkpointed():
    checkpoint(_steep_block, leaf(0.0) * 1, use_reentrant=True).sum().backward()


@fault("invalid")
def checkpoint_recomputes_a_forward_fault():
    checkpoint(_steep_block, leaf(-1.0), use_reentrant=False).sum().backward()


@fault("invalid")
def reentrant_checkpoint_recomputes_a_forward_fault():
    checkpoint(_steep_block, leaf(-1.0), use_reentrant=True).sum().backward()


@fault("divide", "backward")
def real_bug_under_a_scaler():
    x = nn.Parameter(torch.zeros(1))
    optimizer, scaler = torch.optim.SGD([x], lr=0.1), torch.amp.GradScaler(x.device.type, 4.0)
    for _ in range(3):
        optimizer.zero_grad()
        root = x.sqrt()  # here
        scaler.scale(root.sum()).backward()
        scaler.step(optimizer)
        scaler.update()


# Optimizers


def _stepped(optimizer_class, gradient, steps=2, **options):
    weights = [nn.Parameter(torch.ones_like(gradient)) for _ in range(2)]
    optimizer = optimizer_class(weights, **options)
    for _ in range(steps):
        for weight in weights:
            weight.grad = gradient.clone()
        optimizer.step()  # here


@fault("over", "optimizer", why="overflowed")
def second_moment():
    _stepped(torch.optim.Adam, tensor([1e25]))


@fault("over", "optimizer")
def second_moment_foreach():
    _stepped(torch.optim.AdamW, tensor([1e25]), foreach=True)


@fault("over", "optimizer")
def second_moment_fused():
    _stepped(torch.optim.Adam, tensor([1e25]), fused=True)


@fault("over", "optimizer")
def state_that_grows_step_by_step():
    _stepped(torch.optim.Adagrad, half(100), steps=9, eps=1e-3)


@fault("over", "optimizer")
def weight_drifts_to_minus_infinity():
    _stepped(torch.optim.SGD, half(2e4), steps=5, lr=1.0)


@fault("invalid", "optimizer", why="epsilon 1e-08 rounds to zero")
def optimizer_epsilon():
    _stepped(torch.optim.RMSprop, half(0))


@fault("nan", "optimizer", why="grad already held nan")
def gradient_was_assigned():
    _stepped(torch.optim.SGD, tensor([nan]), steps=1)


@fault("nan", "optimizer")
def state_was_spoiled_between_steps():
    weight = nn.Parameter(torch.ones(1))
    optimizer, weight.grad = torch.optim.Adam([weight]), torch.ones(1)
    optimizer.step(), optimizer.step()
    optimizer.state[weight]["exp_avg"].fill_(nan)
    optimizer.step()  # here


@fault("nan", "optimizer", why="lr is nan")
def learning_rate():
    weight = nn.Parameter(torch.ones(1))
    optimizer, weight.grad = torch.optim.SGD([weight]), torch.ones(1)
    optimizer.param_groups[0]["lr"] = nan
    optimizer.step()  # here


@fault("invalid", "optimizer")
def decay_of_a_sentinel():
    weight = torch.full((2,), inf).requires_grad_()
    weight.grad = torch.ones(2)
    torch.optim.SGD([weight], weight_decay=0.1).step()  # here


class Signless(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"][:1]:
            parameter.sub_(parameter.grad / parameter.grad.abs())  # here


@fault("invalid", "optimizer")
def own_optimizer():
    _stepped(Signless, tensor([0.0]), steps=1)


@fault("divide")
def closure():
    x = nn.Parameter(torch.zeros(1))

    def evaluate():
        loss = x.log().sum()  # here
        loss.backward()
        return loss

    torch.optim.SGD([x]).step(evaluate)
