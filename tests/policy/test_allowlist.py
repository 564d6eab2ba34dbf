import inspect

import pytest
import torch
import torch.nn.functional as F
from support import events
from torch import nn

from torchseterr import errstate, geterrallow, seterrallow


class Log(nn.Module):
    def forward(self, x):
        return x.log()


LOG_LINE = inspect.getsourcelines(Log.forward)[1] + 1
MODEL = nn.Sequential(nn.Identity(), nn.Sequential(Log()))


@pytest.mark.parametrize(
    "entry",
    [
        torch.log,
        torch.Tensor.log_,
        torch.ops.aten.log.default,
        "log",
        " LOG ",
        "torch.log",
        "Tensor.log",
        MODEL[1],
        MODEL[1][0],
        Log,
        "1.0",
        "1",
        "*.0",
        f"test_allowlist.py:{LOG_LINE}",
        f"policy/test_allowlist.py: {LOG_LINE}",
        f"{__file__}:{LOG_LINE}",
    ],
    ids=range(16),
)
def test_an_entry_allows_the_fault_and_what_follows_from_it(entry):
    with events(allow=[entry]) as found:
        MODEL(torch.zeros(1)) * 0
        assert found == []
        torch.ones(1) / 0
    assert len(found) == 1


@pytest.mark.parametrize(
    "entry",
    [
        torch.log1p,
        "exp",
        MODEL[0],
        nn.Linear,
        "0",
        "1.0.*",
        "test_allowlist.py:1",
        f"allowlist.py:{LOG_LINE}",
        "numpy",
    ],
)
def test_an_entry_allows_nothing_else(entry):
    with events(allow=[entry]) as found:
        MODEL(torch.zeros(1))
    assert len(found) == 1


def test_a_function_covers_all_its_forms_and_its_backward():
    x = torch.zeros(1, requires_grad=True)
    with events(allow=[torch.div, "sqrt"]) as found:
        1 / x, x / 0, x.detach().true_divide(0), torch.ones(1).div_(0)
        x.sqrt().backward()
        torch.optim.SGD([x]).step()
    assert found == []


def test_a_scope_around_the_forward_call_covers_its_backward():
    with events() as found:
        with errstate(allow=["sqrt"]):
            root = torch.zeros(1, requires_grad=True).sqrt()
        root.backward()
    assert found == []


@pytest.mark.parametrize(
    "entry", [torch.distributions, "torch.distributions"], ids=["module", "name"]
)
def test_a_package(entry):
    with events(allow=[entry]) as found:
        torch.distributions.Normal(0.0, 0.0, validate_args=False).log_prob(torch.ones(1)) + 1
    assert found == []


def test_a_mapping_allows_only_its_categories():
    with events(allow={torch.log: "inf", F.softmax: ["invalid"]}) as found:
        torch.tensor([0.0, -1.0]).log()
        torch.full((1,), -torch.inf).softmax(0)
    assert [event.category for event in found] == ["invalid"]


def test_errstate_adds_and_seterrallow_replaces():
    with errstate(allow="log"), errstate(allow=[Log]):
        assert geterrallow() == ["log", Log]
        old = seterrallow({"exp": "over"})
        assert geterrallow() == {"exp": ("over",)}
        seterrallow(old)
        assert geterrallow() == ["log", Log]
    assert geterrallow() == []


@pytest.mark.parametrize(
    "entries",
    [
        [3],
        [None],
        [""],
        ["train.py"],
        ["train.py:x"],
        ["train.py:0"],
        ["torch.lgo"],
        [print],
        [lambda: 0],
        [int],
        {"log": "overflow"},
        {"log": []},
    ],
    ids=range(12),
)
def test_an_entry_that_can_match_nothing_is_an_error(entries):
    with pytest.raises((TypeError, ValueError), match="can match nothing|not a category"):
        errstate(allow=entries)


def test_the_report_says_how_to_accept_it():
    for program in (lambda: MODEL(torch.zeros(1)), lambda: torch.zeros(1).log()):
        with events() as found:
            program()
        with events() as again, eval(str(found[0]).partition("accept")[2].strip()):
            program()
        assert again == []
