"""One fault gives one event, and a separate fault gives another."""

import gc
from math import inf, nan

import pytest
import torch
from support import events
from torch import nn, tensor

from torchseterr import NumericalError, errstate
from torchseterr._core.marks import MARKED


def categories(found):
    return [event.category for event in found]


@pytest.mark.parametrize("deferred", [False, True])
def test_a_fault_passes_through_a_whole_training_run_in_silence(deferred):
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    with events(deferred=deferred) as found:
        for step in range(3):
            optimizer.zero_grad(set_to_none=step == 1)
            x = (torch.rand(3, 2) - float(step == 0)).sqrt()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert model[0].weight.isnan().all()
    assert categories(found) == ["invalid"]


def test_a_separate_fault_in_the_same_tensor_is_an_event():
    with events() as found:
        tensor([-1.0, 1.0, 4.0]).sqrt().sub(1).log()
        x = tensor([-1.0, 0.0], requires_grad=True)
        x.sqrt().backward(torch.ones(2))
    assert [(e.category, e.index) for e in found] == [
        ("invalid", (0,)),
        ("divide", (1,)),
        ("invalid", (0,)),
        ("divide", (1,)),
    ]


def test_a_separate_fault_in_the_same_parameter_is_an_event():
    weight = nn.Parameter(torch.ones(2, dtype=torch.float16))
    optimizer = torch.optim.SGD([weight], lr=2.0)
    with events() as found:
        for gradient in ([6e4, 0], [1, 1], [0, 6e4]):
            weight.grad = tensor(gradient, dtype=torch.float16)
            optimizer.step()
    assert categories(found) == ["over", "over"]


def test_marks_follow_views_and_copies_element_by_element():
    with events() as found:
        both = torch.cat([tensor([-1.0]).sqrt(), tensor([nan])]).flip(0).double()
        both[1] + 1
        assert categories(found) == ["invalid"]
        both[0] + 1
    assert categories(found) == ["invalid", "nan"]


def test_a_bad_batch_is_reported_at_each_use():
    batch = tensor([nan])
    with events() as found:
        batch + 1, batch * 2, torch.dropout(batch, 0.0, False) + 1
    assert categories(found) == ["nan"] * 3


@pytest.mark.parametrize("watched", [True, False])
def test_marks_end_when_overwritten(watched):
    with events():
        buffer = tensor([-1.0]).sqrt()
        if watched:
            buffer[0] = tensor([nan])[0]
    if not watched:
        buffer.fill_(nan)
    with events() as found:
        buffer + 1
    assert categories(found) == ["nan"]


def test_a_raise_leaves_no_mark():
    x = tensor([-1.0, 1.0])
    with errstate(all="raise", divide="ignore"):
        with pytest.raises(NumericalError, match="invalid"):
            x.mul_(2).sub_(tensor([0.0, 1.0])).atanh_()
        with pytest.raises(NumericalError, match="^NaN"):
            x[0] + 1
        with pytest.raises(NumericalError, match="^infinity"):
            x[1] + 1


@pytest.mark.parametrize(
    ("around_overflow", "expected"),
    [({"over": "ignore"}, ["invalid"]), ({"over": "call"}, ["over"]), ({"allow": ["exp"]}, [])],
)
def test_a_nan_from_an_infinity_is_news_only_if_that_got_less(around_overflow, expected):
    with events() as found:
        with errstate(**around_overflow):
            large = tensor([99.0]).exp()
        (large + 1) - large
    assert categories(found) == expected


def test_an_ignore_scope_inside_a_checked_one_still_marks():
    with errstate(all="raise"):
        with errstate(all="ignore"):
            quiet = tensor([nan, inf]) * 2
        assert (quiet + 1).isfinite().tolist() == [False, False]


def test_a_nan_from_an_overflow_inside_one_call_is_both():
    with events() as found:
        torch.nn.functional.layer_norm(tensor([3e38, -3e38, 3e38]), (3,))
    assert categories(found) == ["over", "invalid"]


@pytest.mark.parametrize("size", [3, 100, 40_000])
def test_infinities_of_both_signs_are_found_among_nans(size):
    x = torch.ones(size)
    with events() as found:
        (x * tensor([3e38, -3e38, 1.0]).repeat(size)[:size] * 2).square()
    assert [(e.category, e.count) for e in found] == [("over", size - size // 3)]


def test_a_forward_fault_does_not_excuse_its_line_in_a_later_backward():
    def inverse(x):
        return 1 / x

    x = torch.ones(1, requires_grad=True)
    y = x * 1
    y.register_hook(lambda grad: inverse(grad * (x - 1)))
    with events() as found:
        inverse(torch.zeros(1))
        torch.autograd.grad(y, x, create_graph=True)
    assert [event.phase for event in found] == ["forward", "backward"]


def test_marks_die_with_their_tensors():
    gc.collect()
    before = len(MARKED)
    with events():
        marked = tensor([-1.0]).sqrt()
        assert len(MARKED) == before + 1
        del marked
    assert len(MARKED) == before


def test_a_caught_backward_error_poisons_no_gradient():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with errstate(all="raise"):
        for _ in range(2):
            hidden = model[0](torch.ones(2))
            with pytest.raises(NumericalError):
                model[1]((hidden - hidden.detach()).sqrt()).sum().backward()
            assert all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())
        model.zero_grad()
        model(torch.ones(2)).sum().backward()


def test_a_discarded_backward_fault_is_not_blamed_for_a_later_one():
    x = tensor([-1.0, 4.0], requires_grad=True)
    with events() as found:
        (x.relu() - tensor([0.0, 3.0])).acos().add(1).sum().backward()
        y = x.relu().sqrt()
        (y - tensor([-1.0, 2.0])).pow(0.5).sum().backward()
    assert [event.op.rpartition(".")[2] for event in found] == ["acos", "pow"]
