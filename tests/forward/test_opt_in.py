"""`under` and `precision`."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_silent_and_unchanged, events, first_event
from torch import tensor


def mean_loss():
    logits = torch.full((4, 21, 350, 350), 1 / 21).log().bfloat16()
    return F.nll_loss(logits, torch.zeros(4, 350, 350, dtype=torch.long))


@pytest.mark.parametrize(
    "program",
    [
        mean_loss,
        lambda: torch.arange(1024, dtype=torch.bfloat16),
    ],
    ids=["loss", "positions"],
)
def test_precision_loss_is_found_only_when_asked_for(program):
    assert_silent_and_unchanged(program)
    event = first_event(program, precision="raise")
    assert event.category == "precision"
    assert "the result is" in event.why


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_rounding_cancellation_and_randomness_are_no_precision_loss(dtype):
    def program():
        x = torch.randn(2, 4, 64, 64).to(dtype)
        centred = (x - x.mean()).sum()
        attention = F.scaled_dot_product_attention(x, x, x, dropout_p=0.0)
        return (
            centred,
            attention,
            F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
            x @ x,
            x.softmax(-1),
        )

    assert_silent_and_unchanged(program, precision="raise")


@pytest.mark.parametrize(
    ("program", "phase"),
    [
        (lambda: tensor([-200.0]).exp(), "forward"),
        (lambda: tensor([1e-10]).half(), "forward"),
        (lambda: tensor([[1e-30]]) @ tensor([[1e-30]]), "forward"),
        (
            lambda: (
                tensor([1e4], dtype=torch.float16, requires_grad=True) * 1e-4 * 1e-4
            ).backward(),
            "backward",
        ),
    ],
)
def test_underflow_is_found_only_when_asked_for(program, phase):
    with events() as found:
        program()
    assert found == []
    event = first_event(program, under="raise")
    assert (event.category, event.phase) == ("under", phase)


def test_an_exact_zero_is_no_underflow():
    x = tensor([0.0, -1.0, -torch.inf])
    assert_silent_and_unchanged(lambda: (x[:2] * 0, x.exp(), x.relu(), x.softmax(0)), under="raise")


@pytest.mark.parametrize(
    "call",
    [
        torch.mul,
        lambda x, y: x.clone().mul_(y),
        lambda x, y: x * 1e-30,
        lambda x, y: x / (y + 1e30),
        lambda x, y: torch.zeros(3).addcmul_(x, y),
        lambda x, y: torch.zeros(3).lerp_(x, 1e-30),
        lambda x, y: x.square(),
    ],
)
def test_exact_zeros_do_not_hide_an_underflow_beside_them(call):
    with events(under="call") as found:
        call(tensor([0.0, 0.0, 1.0]), tensor([0.0, 1.0, 1.0]))
        assert found == []
        call(tensor([0.0, 0.0, 1e-30]), tensor([0.0, 1.0, 1e-30]))
    assert [(event.category, event.index) for event in found] == [("under", (2,))]


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.full((2, 2), 1e-30, dtype=torch.cfloat).matrix_power(2),
        lambda: F.softplus(torch.zeros(2), beta=3e38),
    ],
)
def test_underflow_is_found_beside_precision(program):
    assert first_event(program, under="raise", precision="raise").category == "under"
