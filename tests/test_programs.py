"""Verdicts, which are the same on every device."""

import pytest
import torch
from faulty import FAULTY
from healthy import HEALTHY
from support import assert_silent_and_unchanged, events, first_event, is_here

each_fault = pytest.mark.parametrize("fault", FAULTY, ids=lambda fault: fault.program.__name__)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pytest_generate_tests(metafunc):
    if "dtypes" in metafunc.fixturenames and metafunc.config.getoption("device") == "simulated":
        metafunc.parametrize("dtypes", ["all_dtypes", "no_float64"], indirect=True)


@pytest.fixture
def dtypes(request, device):
    """On the simulated device a test runs twice, the second time without float64, as on MPS."""
    if getattr(request, "param", None) == "no_float64":
        with request.getfixturevalue("simulated").no_float64():
            yield
    else:
        yield


def unchecked_error(program):
    try:
        program()
    except (RuntimeError, TypeError) as error:
        return str(error).splitlines()[0][:100]
    finally:
        torch.manual_seed(0)
    return None


def skip_if_the_device_cannot_run(program, device):
    if device != "cpu" and (error := unchecked_error(program)):
        pytest.skip(f"it fails here unchecked: {error}")


def test_few_programs_are_beyond_the_simulated_device(simulated, dtypes):
    programs = [fault.program for fault in FAULTY] + HEALTHY
    errors = {each.__name__: error for each in programs if (error := unchecked_error(each))}
    assert len(errors) <= 0.15 * len(programs), errors


@each_fault
def test_a_fault_is_named_at_its_birth(fault, device, dtypes):
    skip_if_the_device_cannot_run(fault.program, device)
    event = first_event(fault.program)
    assert (event.category, event.phase, is_here(event)) == (fault.category, fault.phase, True), (
        event
    )
    assert fault.why is None or fault.why in str(event.why), event


@pytest.mark.skipif(not hasattr(torch, "foreach"), reason="this torch has no public foreach ops")
def test_public_foreach_ops_are_judged_tensor_by_tensor():
    ones, zeros = [torch.ones(1), torch.ones(2)], [torch.ones(1), torch.zeros(2)]
    halves, large = [each.half() for each in ones], [torch.ones(1), torch.full((2,), 1e6)]
    assert first_event(lambda: torch.foreach.div_(ones, zeros)).category == "divide"
    assert first_event(lambda: torch.foreach.copy_(halves, large)).category == "over"


@each_fault
def test_one_fault_is_reported_from_one_call(fault, device, dtypes):
    skip_if_the_device_cannot_run(fault.program, device)
    with events() as found:
        fault.program()
    assert found[0].category == fault.category
    assert len({(event.op, event.lineno) for event in found}) == 1, "\n".join(map(str, found))
    assert len({event.category for event in found}) == len(found)


@each_fault
def test_deferred_checking_names_the_same_call(fault, device, dtypes):
    def verdict(**settings):
        event = first_event(fault.program, all="raise", **settings)
        return event.category, event.op, event.location, event.module, event.phase

    skip_if_the_device_cannot_run(fault.program, device)
    assert verdict(deferred=True) == verdict()


@pytest.mark.parametrize("deferred", [False, True], ids=["immediate", "deferred"])
@pytest.mark.parametrize("program", HEALTHY, ids=lambda program: program.__name__)
def test_healthy_code_is_silent_and_unchanged(program, deferred, device, dtypes):
    skip_if_the_device_cannot_run(program, device)
    assert_silent_and_unchanged(lambda: (program(), torch.rand(4)), deferred=deferred)
