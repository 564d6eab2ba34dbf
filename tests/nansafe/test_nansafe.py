import pytest
import torch
from support import assert_identical, first_event
from torch import nn, tensor
from torch.func import jacfwd, jacrev
from torch.utils.checkpoint import checkpoint

from torchseterr import errstate, nansafe

A = torch.arange(12.0).reshape(3, 4) - 5
JACOBIANS = {
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "jacrev": lambda f, x: jacrev(f)(x),
    "functional": torch.autograd.functional.jacobian,
    "vectorized": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}
each_way = pytest.mark.parametrize("jacobian", JACOBIANS.values(), ids=JACOBIANS)


@each_way
@pytest.mark.parametrize("action", ["ignore", "raise"])
def test_the_jacobian_of_a_norm_at_zero(jacobian, action):
    def f(x):
        return A.T @ x[:3] + (A.T @ x[3:].reshape(3, 3)).square().sum(1).sqrt()

    assert jacobian(f, torch.zeros(12)).isnan().any()
    with errstate(all=action), nansafe():
        assert_identical(jacobian(f, torch.zeros(12)), torch.cat([A.T, torch.zeros(4, 9)], 1))


@each_way
def test_the_where_trap_gives_the_chosen_branch(jacobian):
    with nansafe():
        result = jacobian(lambda x: torch.where(x > 0, x.sqrt(), 3 * x), tensor([-1.0, 0.0, 4.0]))
    assert_identical(result, torch.diag(tensor([3.0, 3.0, 0.25])))


@each_way
def test_the_convention_at_zero_also_in_place(jacobian):
    with nansafe():
        assert jacobian(lambda x: x.sqrt() ** 2, torch.zeros(1)).item() == 0
        assert jacobian(lambda x: (x * x).sqrt_(), torch.zeros(1)).item() == 0


def trapped(x, scale):
    return torch.where(x > 0, scale * x.log(), 0).sum()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_broadcast_operand_keeps_its_healthy_terms(reentrant):
    x, scale = tensor([0.0, 2.0], requires_grad=True), tensor(3.0, requires_grad=True)
    with nansafe():
        loss = (
            trapped(x, scale)
            if reentrant is None
            else checkpoint(trapped, x, scale, use_reentrant=reentrant)
        )
        loss.backward()
    assert_identical((x.grad, scale.grad), (tensor([0.0, 1.5]), tensor(2.0).log()))


def test_a_scope_around_either_pass_is_enough():
    x = tensor([0.0, 2.0], requires_grad=True)
    nansafe()(trapped)(x, 1).backward()
    nansafe()(trapped(x, 1).backward)()
    assert x.grad.tolist() == [0.0, 1.0]


def test_a_gradient_that_really_is_infinite_stays_and_is_reported():
    x = torch.zeros(1, requires_grad=True)
    with nansafe():
        x.sqrt().backward()
        assert x.grad.item() == torch.inf
        assert first_event(lambda: x.sqrt().backward()).category == "divide"
        assert first_event(lambda: jacfwd(torch.sqrt)(torch.zeros(1))).category == "divide"


def test_a_write_to_a_view():
    x = tensor([0.0, 4.0], requires_grad=True)
    with nansafe():
        y = x.clone()
        y[:1].sqrt_()
        y[1].backward()
    assert x.grad.tolist() == [0.0, 1.0]


def test_a_compiled_function():
    x = tensor([0.0, 2.0], requires_grad=True)
    with nansafe():
        torch.compile(trapped, backend="aot_eager")(x, 1).backward()
    assert x.grad.tolist() == [0.0, 0.5]


def test_healthy_gradients_are_identical():
    model, x = (
        nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, activation="gelu"),
        torch.randn(3, 2, 8),
    )

    def gradients():
        return torch.autograd.grad(model(x).tanh().square().sum(), list(model.parameters()))

    assert_identical(nansafe()(gradients)(), gradients())
