import re
from importlib.util import find_spec

import pytest
import simulated_device
import torch

import torchseterr
from torchseterr._actions import UNCHECKED
from torchseterr._torch_private import function_modes

pytest_plugins = ["pytester"]

if find_spec("hypothesis"):  # the device tests also run where only pytest is installed
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=60
    )
    settings.load_profile("seeded")
torch.set_num_threads(1)

TEST_THAT_TAKES_A_DEVICE = re.compile(r"def test_\w+\([^)]*\b(device|simulated)\b")


def pytest_addoption(parser):
    parser.addoption("--whole-op-db", action="store_true", help="not just a seeded slice")
    parser.addoption(
        "--device",
        choices=["cpu", "simulated", "cuda", "mps"],
        default="cpu",
        help="what the `device` fixture is; on an accelerator, only tests that use it are run",
    )


def pytest_configure(config):
    name = config.getoption("device")
    if name == "simulated" and not simulated_device.why_unavailable():
        simulated_device.load()
    if name in ("cuda", "mps") and not torch.get_device_module(name).is_available():
        raise pytest.UsageError(f"--device={name}: this torch finds no such device")


def pytest_ignore_collect(collection_path, config):
    """Other files are not even imported, since that takes long and needs more packages."""
    if config.getoption("device") != "cpu" and collection_path.match("test_*.py"):
        if not TEST_THAT_TAKES_A_DEVICE.search(collection_path.read_text(encoding="utf-8")):
            return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") != "cpu":
        others = [item for item in items if "device" not in item.fixturenames]
        items[:] = [item for item in items if "device" in item.fixturenames]
        config.hook.pytest_deselected(items=others)


@pytest.fixture
def device(request):
    """The type of the device under test. It is the default device while the test runs."""
    name = request.config.getoption("device")
    if name == "simulated":
        if reason := simulated_device.why_unavailable():
            pytest.skip(reason)
        name = simulated_device.NAME
    with torch.device(name):
        yield name


@pytest.fixture
def simulated(device):
    """The simulated device's switches and counters."""
    if device != simulated_device.NAME:
        pytest.skip("needs --device=simulated")
    return simulated_device


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    torch.manual_seed(0)
    yield
    assert set(torchseterr.geterr().values()) == {"ignore"}
    assert function_modes() == []
    errors_of_our_own = list(UNCHECKED.values())
    UNCHECKED.clear()
    assert not errors_of_our_own, "\n".join(errors_of_our_own)
