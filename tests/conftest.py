import pytest
import torch
from hypothesis import settings

import torchseterr
from torchseterr._torch_private import function_modes

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def pytest_addoption(parser):
    parser.addoption("--whole-op-db", action="store_true", help="not just a seeded slice")


@pytest.fixture(
    params=["cpu", "as_if_remote", pytest.param("cuda", marks=[needs_cuda, pytest.mark.cuda])]
)
def device(request, monkeypatch):
    """Makes the device the default, so that a test's tensors are all on it.

    `as_if_remote` is the CPU, with tensors that deny it, so that an accelerator's screens run.
    """
    name = request.param
    if name == "as_if_remote":
        name = "cpu"
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with torch.device(name):
        yield name


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    torch.manual_seed(0)
    yield
    assert set(torchseterr.geterr().values()) == {"ignore"}
    assert function_modes() == []
