"""Waits, streams and graph capture. On the CPU the same programs run, with what it has of each."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from support import assert_identical, first_event, is_here
from torch import nn

from torchseterr import errstate

each_timing = pytest.mark.parametrize("deferred", [False, True], ids=["immediate", "deferred"])


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 2))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_deferred_checking_does_not_wait_between_drain_points(device):
    model, x, ids = network(), torch.randn(6, 4), torch.arange(6)

    def program():
        with no_waiting() if device == "cuda" else nullcontext():
            with torch.autocast(device, torch.bfloat16):
                y = model(x)[(ids * ids + 1) % 6].float()
            y = (y.masked_fill(y > 9, -torch.inf) / y.abs().sum()).softmax(-1) ** 2
            (y - y).log()  # here

    assert is_here(first_event(program, all="raise", deferred=True))


@each_timing
def test_a_fault_on_a_side_stream_is_named(device, deferred):
    backend, x = torch.get_device_module(device), torch.ones(512, 512)

    def program():
        side = backend.Stream()
        side.wait_stream(backend.current_stream())
        with backend.stream(side):
            y = x
            for _ in range(20):  # so that the stream is still busy when the scope ends
                y = y @ x / 512
            (y - y).log()  # here

    assert is_here(first_event(program, all="raise", deferred=deferred))


@each_timing
def test_a_step_is_captured_with_no_check_inside(device, deferred, monkeypatch):
    model, x = network(), torch.randn(6, 4)

    def step():
        model.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    if device == "cuda":
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            expected = step().detach()
        torch.cuda.current_stream().wait_stream(side)
        with errstate(all="raise", deferred=deferred):
            with torch.cuda.graph(graph):
                loss = step()
            graph.replay()
        assert_identical(loss, expected)
        return

    def reductions(scope):
        with torch.profiler.profile() as profile, scope:
            step()
        names = ("sum", "aminmax", "norm", "_local_scalar_dense")
        return sorted(event.name for event in profile.events() if event.name.endswith(names))

    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert reductions(errstate(all="raise", deferred=deferred)) != reductions(nullcontext())
    monkeypatch.setattr("torchseterr._screen.contents.is_capturing", lambda device: True)
    assert reductions(errstate(all="raise", deferred=deferred)) == reductions(nullcontext())
