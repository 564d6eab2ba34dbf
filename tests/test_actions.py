import logging
import pickle
import sys
import traceback
import warnings
from dataclasses import FrozenInstanceError

import pytest
import torch
from support import events, first_event, is_here
from torch import nn

import torchseterr
from torchseterr import NumericalError, NumericalWarning, errstate, geterr, seterr


class Poisoned(nn.Module):
    def forward(self, x):
        return x + torch.nan  # here


def nested():
    return nn.Sequential(nn.Linear(2, 3), nn.ModuleDict({"inner": Poisoned()})["inner"], nn.Tanh())


def test_the_report():
    model = nn.Sequential(nn.Identity(), nested())
    event = first_event(lambda: model(torch.ones(2, 2)))
    assert (event.module, event.count, event.index, event.rank) == ("1.1", 6, (0, 0), None)
    assert is_here(event)
    lines = str(event).splitlines()
    assert lines[0] == "NaN encountered in torch.Tensor.add"
    assert lines[1].split(maxsplit=2) == [
        "at",
        f"test_actions.py:{event.lineno}",
        "return x + torch.nan  # here",
    ]
    assert lines[2] == "  module  1.1 (Poisoned)"
    assert lines[3] == "  result  float32[2, 3] on cpu: 6 of 6 are NaN, first at [0, 0]"
    assert lines[4].startswith("  input   float32[2, 3], finite, ")
    assert (
        lines[-1]
        == '  accept  errstate(allow=["add in tests/test_actions.py:Poisoned.forward [nan]"])'
    )


def test_the_module_path_is_the_same_from_any_method():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nested()

        def generate(self, x):
            return self.body(x)

        def directly(self, x):
            return self.body[1].forward(x)

    model = Model()
    assert first_event(lambda: model.generate(torch.ones(2))).module == "body.1"
    assert first_event(lambda: model.directly(torch.ones(2))).module == "body.1"
    assert first_event(lambda: torch.zeros(1).log()).module is None


def test_errors_pickle_and_events_are_frozen():
    event = first_event(lambda: torch.zeros(1).log())
    for kind in (NumericalError, NumericalWarning):
        assert pickle.loads(pickle.dumps(kind(event))).event == event
        assert kind("just text").event is None
    assert b"torch._utils" not in pickle.dumps(event)
    assert not issubclass(NumericalError, TypeError)
    with pytest.raises(FrozenInstanceError):
        event.op = ""


def optimizer_step():
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([1e30])
    torch.optim.Adam([weight]).step()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare raise keeps its own frame")
@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.zeros(1).log(),
        lambda: torch.zeros(1, requires_grad=True).sqrt().backward(),
        optimizer_step,
    ],
)
def test_the_traceback_has_none_of_our_frames(program):
    with pytest.raises(NumericalError) as caught, errstate(all="raise"):
        program()
    files = [frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert not any(name.startswith(torchseterr.__path__[0]) for name in files)
    assert files[-1] == __file__  # where a debugger starts


def test_warnings_obey_filters_and_show_once_for_a_site():
    with warnings.catch_warnings(), events():  # torch's lazy imports reset Python's memory
        warnings.simplefilter("ignore")
        torch.ones(1).std()
    with warnings.catch_warnings(record=True) as shown, errstate(all="warn"):
        warnings.simplefilter("default")
        for size in (1, 2, 3):
            torch.zeros(size).log()
            torch.ones(size).std()
        ours = [each for each in shown if each.category is NumericalWarning]
        assert [each.message.event.category for each in ours] == ["divide", "invalid"]
        warnings.filterwarnings("ignore", module=__name__)
        torch.zeros(1).log()
        assert [each for each in shown if each.category is NumericalWarning] == ours


def test_log_without_a_handler_uses_the_logger(caplog):
    with errstate(all="log"), caplog.at_level(logging.WARNING, "torchseterr"):
        torch.zeros(1).log()
    assert caplog.messages[0].startswith("divide by zero encountered in")


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_handler_runs_unchecked_and_may_use_scopes(in_backward):
    calls = []

    def handler(kind, event):
        with errstate(all="raise"):
            calls.append(torch.zeros(1).log())

    with errstate(all="call", call=handler):
        for _ in range(2):
            x = torch.zeros(1, requires_grad=True)
            x.sqrt().backward() if in_backward else x.log()
    assert len(calls) == 2


def test_a_handler_may_change_the_policy():
    with errstate(all="call", call=lambda kind, event: seterr(all="raise")):
        torch.zeros(1).log()
        with pytest.raises(NumericalError):
            torch.zeros(1).log()


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_handler_that_raises_leaves_checking_on(error):
    def handler(kind, event):
        raise error

    with errstate(all="call", call=handler):
        for program in (
            optimizer_step,
            torch.zeros(1, requires_grad=True).sqrt().backward,
            torch.zeros(1).log,
        ):
            with pytest.raises(error):
                program()


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.zeros(2, requires_grad=True).sqrt().sum().backward(),
        lambda: torch.ones(1).std(),
        optimizer_step,
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_interrupt_anywhere_in_a_verdict_leaves_all_in_order(program):
    def interrupt_at(count):
        def trace(frame, event, arg):
            nonlocal count
            count -= (
                frame.f_code.co_filename.startswith(torchseterr.__path__[0])
                and frame.f_code.co_name != "traceless"
            )
            if count == 0:
                raise KeyboardInterrupt

        return trace

    previous, interrupted = sys.gettrace(), 0
    for count in range(1, 600, 5):
        with events() as found:
            sys.settrace(interrupt_at(count))
            try:
                program()
            except KeyboardInterrupt:
                interrupted += 1
            finally:
                sys.settrace(previous)
            found.clear()
            torch.zeros(1).log()
            assert len(found) == 1
            assert torch.is_grad_enabled()
            assert geterr()["over"] == "call"
    assert interrupted > 5
