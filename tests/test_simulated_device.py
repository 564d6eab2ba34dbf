"""Runs the device tests on the simulated device, and checks that it simulates what it claims."""

import threading

import pytest
import simulated_device
import torch
import torch.nn.functional as F
from support import assert_identical, python
from torch import nn


def test_the_device_tests_pass_on_the_simulated_device(request):
    """They need a process of their own, because the device cannot be unloaded."""
    if reason := simulated_device.why_unavailable():
        pytest.skip(reason)
    simulated_device.build.libraries()  # outside the time limit of the run
    result = python(
        *("-m", "pytest", "--device=simulated", "-q", "--tb=short", "--show-capture=no"),
        "--override-ini=cache_dir=build/simulated_device/pytest_cache",
        "--override-ini=addopts=--import-mode=importlib",
        cwd=request.config.rootpath,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout.splitlines()[-1]


def test_a_missing_compiler_or_another_torch_is_a_reason_to_skip(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(torch, "__version__", "2.1.0")
    assert "not 2.1.0" in simulated_device.why_unavailable()
    monkeypatch.setattr(torch, "__version__", f"{simulated_device.build.SUPPORTED_TORCH}.0")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(simulated_device.build, "_COMPILER", "g++")
    assert "needs a C++ compiler" in simulated_device.why_unavailable()


def test_a_compile_error_is_an_error(monkeypatch, tmp_path):
    if reason := simulated_device.why_unavailable():
        pytest.skip(reason)
    for name in ("kernels.cpp", "autocast.cpp"):
        (tmp_path / name).write_text("#error on purpose")
    monkeypatch.setattr(simulated_device.build, "_SOURCES", tmp_path)
    monkeypatch.setattr(simulated_device.build, "_CACHE", tmp_path)
    with pytest.raises(RuntimeError, match="(?s)does not compile.*on purpose"):
        simulated_device.build.libraries()


def test_backward_runs_on_a_thread_for_each_device(simulated):
    threads = {threading.get_ident()}
    for index in (0, 1):
        x = torch.ones(1, device=f"gpu:{index}", requires_grad=True)
        x.register_hook(lambda grad: threads.add(threading.get_ident()))
        (x * 2).backward()
    assert len(threads) == 3


@pytest.mark.parametrize("other", ["cpu", "gpu:1"])
def test_devices_do_not_mix(simulated, other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2) + torch.ones(2, device=other)


def test_each_device_has_a_random_stream(simulated):
    def draws(*devices):
        torch.manual_seed(0)
        return {each: torch.rand(1, device=each).item() for each in devices}

    forwards = draws("cpu", "gpu:0", "gpu:1")
    assert forwards == draws("gpu:1", "gpu:0", "cpu")
    assert len(set(forwards.values())) == 3


def test_autocast_follows_cudas_lists(simulated):
    x = torch.ones(2, 2)
    with torch.autocast("gpu", torch.float16):
        assert ((x @ x).dtype, x.half().exp().dtype) == (torch.float16, torch.float32)


def test_waits_and_launches_are_counted(simulated):
    x = torch.ones(3)
    with simulated.counting() as counts:
        (x + x).view(1, 3).sum().item(), x.tolist()
    assert counts.waits_by_cause == {"_local_scalar_dense": 1, "copy_to_host": 1}
    assert counts.launches_by_op == {"add": 1, "sum": 1}
    assert counts.bytes_allocated == 4 * (3 + 1)


def test_float64_can_be_taken_away(simulated):
    x = torch.ones(1)
    for widen in (x.double, lambda: x.sum(dtype=torch.float64)):
        with simulated.no_float64(), pytest.raises(TypeError, match="float64"):
            widen()
        widen()


def test_a_scaler_needs_no_float64_as_on_mps(simulated):
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("gpu")
    with simulated.no_float64():
        scaler.scale(weight.sum()).backward()
        scaler.unscale_(torch.optim.SGD([weight]))
    assert weight.grad == 1


def test_new_memory_can_be_poisoned(simulated):
    with simulated.poison():
        assert torch.empty(5, dtype=torch.float16).isnan().all()


def test_an_assert_can_stick(simulated):
    x = torch.full((1,), torch.nan)
    with simulated.sticky_asserts():
        for call in (lambda: F.binary_cross_entropy(x, x), x.neg):
            with pytest.raises(RuntimeError, match="device-side assert"):
                call()
    x.neg()


@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
def test_data_parallel_uses_both_devices(simulated):
    model, x, seen = nn.Linear(2, 2), torch.randn(4, 2), set()
    expected = torch.autograd.grad(model(x).sum(), model.bias)
    model.register_forward_hook(lambda module, args, output: seen.add(output.device.index))
    assert_identical(torch.autograd.grad(nn.DataParallel(model)(x).sum(), model.bias), expected)
    assert seen == {0, 1}
