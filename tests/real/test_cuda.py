"""Side streams and graph capture. Only CUDA has the real thing of either."""

import pytest
import torch
from support import assert_identical, first_event, is_here
from torch import nn

from torchseterr import errstate

each_timing = pytest.mark.parametrize("deferred", [False, True], ids=["immediate", "deferred"])


def training_step():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Linear(8, 2))
    x = torch.randn(6, 4)

    def step():
        model.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    return step


@each_timing
def test_a_fault_on_a_side_stream_is_named(device, deferred):
    backend, x = torch.get_device_module(device), torch.ones(512, 512)
    if not hasattr(backend, "Stream"):
        pytest.skip(f"{device} has no side streams")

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
def test_a_step_can_be_captured_in_a_cuda_graph(device, deferred):
    if device != "cuda":
        pytest.skip("needs --device=cuda")
    step, graph, side = training_step(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        expected = step().detach()
    torch.cuda.current_stream().wait_stream(side)
    with errstate(all="raise", deferred=deferred):
        with torch.cuda.graph(graph):
            loss = step()
        graph.replay()
    assert_identical(loss, expected)


@each_timing
def test_checking_adds_no_work_while_a_graph_is_captured(simulated, deferred, monkeypatch):
    def work(action):
        with simulated.counting() as counts, errstate(all=action, deferred=deferred):
            step()
        return counts

    step = training_step()
    assert work("raise") != work("ignore")
    monkeypatch.setattr("torchseterr._core.contents.is_capturing", lambda device: True)
    assert work("raise") == work("ignore")
