import weakref
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from support import events, first_event
from torch import nn

from torchseterr import NumericalError, errstate
from torchseterr._judge.backlog import CAPACITY, backlog


@contextmanager
def host_reads():
    """Counts every way in which a value reaches the host, ours included."""
    reads = Counter()
    tolist = torch.Tensor.tolist

    def counted(tensor):
        reads["tolist"] += 1
        return tolist(tensor)

    with mock.patch.object(torch.Tensor, "tolist", counted), torch.profiler.profile() as profile:
        yield reads
    waits = ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select")
    reads.update(event.name for event in profile.events() if event.name in waits)


def busy_forward(model):
    ids = (torch.arange(8) * 3 + 1).cumsum(0) % 7
    x = model(torch.randn(8, 4)).half().float()[ids]
    x += torch.full((8, 4), -torch.inf).triu(1)
    return (x.softmax(-1) / x.exp().sum()).add(1).log().masked_fill(x < 0, 0).mean()


def network(depth):
    return nn.Sequential(
        *(
            m
            for _ in range(depth)
            for m in (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
        )
    )


@pytest.mark.filterwarnings("ignore")
def test_the_host_reads_nothing_between_drain_points(device):
    model = network(2)
    with host_reads() as unchecked:
        busy_forward(model)
    with errstate(all="raise"), host_reads() as immediate:
        busy_forward(model)
    with errstate(all="raise", deferred=True), host_reads() as deferred:
        busy_forward(model)
    assert deferred == unchecked
    assert torch.ones(1).is_cpu or immediate.total() > unchecked.total() + 10


@pytest.mark.filterwarnings("ignore")
def test_a_training_step_takes_the_same_few_reads_at_any_depth(device):
    def reads(depth):
        model = network(depth)
        optimizer = torch.optim.SGD(model.parameters())
        with host_reads() as counted, errstate(all="raise", deferred=True):
            model(torch.randn(8, 4)).mean().backward()
            optimizer.step()
        return counted.total()

    assert reads(1) == reads(6) <= 4  # three drains, of which one reads integers too


@pytest.mark.parametrize(
    "drain",
    [
        lambda x: x.item(),
        print,
        lambda x: torch.ones(1, requires_grad=True).mul(2).backward(),
        lambda x: errstate(deferred=False).__enter__(),
    ],
)
def test_drain_points(drain):
    with errstate(all="raise", deferred=True):
        x = torch.zeros(1).log()
        with pytest.raises(NumericalError):
            drain(x)


def test_memory_is_bounded_and_no_tensor_is_kept():
    with errstate(all="raise", deferred=True):
        x = torch.ones(1) + 1
        alive = weakref.ref(x.untyped_storage())
        torch.zeros(1).log()
        with pytest.raises(NumericalError):
            for _ in range(CAPACITY):
                x = x + 1
                assert len(backlog().verdicts) < CAPACITY
        assert alive() is None


def test_many_views_and_writes_of_one_buffer():
    with events(deferred=True) as found:
        buffer = torch.ones(1500)
        torch.log(-buffer[:1], out=buffer[:1])
        for index in range(1, len(buffer)):
            torch.mul(buffer[index], 2, out=buffer[index])
        sum(list(buffer[:100]))
    assert [event.category for event in found] == ["invalid"]


def test_a_bad_parameter_is_named_as_such():
    model = network(1)
    with torch.no_grad():
        model[0].weight[0, 0] = torch.nan
    event = first_event(lambda: model(torch.ones(2, 4)), all="raise", deferred=True)
    assert (event.category, event.module, event.count) == ("nan", "0", None)
    assert event.why.startswith("weight already held nan")


@pytest.mark.parametrize("exponent", [3, torch.tensor(3.0)])
def test_a_zero_beside_an_overflow_is_no_pole_of_a_positive_power(exponent):
    x = torch.tensor([0.0, 1e20])
    assert first_event(lambda: x**exponent, all="raise", deferred=True).category == "over"
    assert first_event(lambda: x**-exponent, all="raise", deferred=True).category == "divide"


@pytest.mark.parametrize("call", [lambda t: t * 3, lambda t: t.to(torch.int8)])
@pytest.mark.parametrize(("before", "after"), [(1, 32000), (32000, 1)])
def test_an_integers_range_is_taken_anew_after_an_unversioned_write(call, before, after):
    with events(deferred=True) as found:
        array = np.full(3, before, "int16")
        tensor = torch.from_numpy(array)
        tensor - 1
        array[:] = after
        call(tensor)
    assert [event.category for event in found] == ["over"] * (after > 1)
