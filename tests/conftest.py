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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[needs_cuda, pytest.mark.cuda])])
def device(request):
    """Makes the device the default, so that a test's tensors are all on it."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    torch.manual_seed(0)
    yield
    assert set(torchseterr.geterr().values()) == {"ignore"}
    assert function_modes() == []
