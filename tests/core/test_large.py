"""Large tensors are judged in slabs and digests. Here every tensor counts as large."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import events
from torch import nn

from torchseterr._core import parts


def spoiled(*shape, value, dtype=torch.float32):
    x = torch.rand(shape).add(1).to(dtype)
    x[tuple(size // 2 for size in shape)] = x[tuple(size - 1 for size in shape)] = value
    return x


def backward(function, x):
    function(x.requires_grad_()).sum().backward()


def update(gradient):
    weight = nn.Parameter(torch.ones_like(gradient))
    weight.grad = gradient
    torch.optim.Adam([weight]).step()


PROGRAMS = {
    "elementwise": lambda: spoiled(6, 7, 8, value=200).exp().sum(),
    "broadcast": lambda: torch.ones(6, 7, 8) / spoiled(7, 1, value=0),
    "two categories": lambda: (
        spoiled(20, 20, value=0) * spoiled(20, 20, value=1).sub(1.5).sign()
    ).log(),
    "data": lambda: spoiled(30, 10, value=torch.nan) @ torch.ones(10, 30),
    "rows": lambda: spoiled(30, 10, value=torch.inf).softmax(-1),
    "reduction": lambda: spoiled(30, 10, value=3e38).mul(1).square().sum(1),
    "cast": lambda: spoiled(300, value=1e6).half(),
    "integers": lambda: spoiled(300, value=100, dtype=torch.int8) * 2,
    "in place": lambda: spoiled(300, value=0).reciprocal_(),
    "moved": lambda: torch.cat([spoiled(20, 10, value=-1).sqrt()] * 2).t().contiguous().sum(),
    "masks": lambda: (
        torch.rand(20, 20).masked_fill(torch.eye(20, dtype=torch.bool), torch.inf) + 1
    ).amin(1),
    "attention": lambda: F.scaled_dot_product_attention(*[spoiled(2, 3, 10, 4, value=1e30)] * 3),
    "backward": lambda: backward(lambda x: (x * 2).sqrt() * 3, spoiled(20, 20, value=0)),
    "update": lambda: update(spoiled(20, 20, value=1e30)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_verdict_in_slabs_is_the_verdict_on_the_whole(name, monkeypatch):
    outcomes = []
    for large in (parts.LARGE, 64):
        monkeypatch.setattr(parts, "LARGE", large)
        torch.manual_seed(0)
        with events() as found:
            PROGRAMS[name]()
        outcomes.append([replace(event, why=None, advice=None) for event in found])
    assert outcomes[1] == outcomes[0]
    assert bool(outcomes[0]) == (name != "masks")


def test_without_memory_for_a_verdict_a_shorter_report_arrives(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("torchseterr._forward.full_check.judge", refuse)
    monkeypatch.setattr("torchseterr._backward.flow.Flow.node_ran", refuse)
    with events() as found:
        (spoiled(9, value=200).exp() + 1).sum()
        backward(torch.sqrt, spoiled(9, value=0))
    assert [(e.op, e.phase) for e in found] == [
        ("torch.Tensor.exp", "forward"),
        ("SqrtBackward0", "backward"),
    ]
    assert all("not enough memory" in event.note for event in found)
