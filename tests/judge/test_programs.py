import pytest
import torch
from faulty import FAULTY
from healthy import HEALTHY
from support import assert_silent_and_unchanged, events, first_event, is_here

each_fault = pytest.mark.parametrize("fault", FAULTY, ids=lambda fault: fault.program.__name__)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@each_fault
def test_a_fault_is_named_at_its_birth(fault, device):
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
def test_one_fault_is_reported_from_one_call(fault, device):
    with events() as found:
        fault.program()
    assert found[0].category == fault.category
    assert len({(event.op, event.lineno) for event in found}) == 1, "\n".join(map(str, found))
    assert len({event.category for event in found}) == len(found)


@pytest.mark.parametrize(
    "fault", [f for f in FAULTY if f.deferred], ids=lambda f: f.program.__name__
)
def test_deferred_checking_names_the_same_call(fault, device):
    immediate, deferred = (
        first_event(fault.program),
        first_event(fault.program, all="raise", deferred=True),
    )
    assert deferred.category == fault.deferred
    assert (deferred.op, deferred.location, deferred.module, deferred.phase) == (
        immediate.op,
        immediate.location,
        immediate.module,
        immediate.phase,
    )


@pytest.mark.parametrize("deferred", [False, True], ids=["immediate", "deferred"])
@pytest.mark.parametrize("program", HEALTHY, ids=lambda program: program.__name__)
def test_healthy_code_is_silent_and_unchanged(program, deferred, device):
    assert_silent_and_unchanged(program, deferred=deferred)
