"""Faults in an installed library wait until they are used."""

import importlib.util
import textwrap

import pytest
import torch
from support import events, first_event, is_here
from torch import tensor

from torchseterr import NumericalError, errstate

LIBRARY = """
    import torch

    def inverse(x):
        return 1 / x  # here

    def selected(x):
        return torch.where(x != 0, inverse(x) * 2, 0).sum()

    def filled(x):
        y = inverse(x)
        y[y.isinf()] = 0
        return y.sum()

    def indexed(x):
        return inverse(x)[x != 0].sum() + inverse(x)[1:].sum()

    def replaced(x):
        return inverse(x).clamp(max=9).sum() + (x / x).nan_to_num().sum() + (x / x).nansum()

    def unused(x):
        inverse(x)
        return x

    def buckets(x):
        large = (x.log() / 2).long() + 8
        return torch.where(x < 1, x.long(), torch.min(large, torch.full_like(large, 31))).sum()

    def log_probabilities(x):
        return x.log().logsumexp(0)

    def summed(x):
        return inverse(x).add(1).sum()

    def half_selected(x):
        return torch.where(x == 0, inverse(x), 0).sum()

    def clamped_overflow(x):
        large = (x + 99).exp()  # here
        return large.clamp(max=9).sum()

    def garbage_used(x):
        return inverse(x).long().add(1).sum()

    def entropy(x):
        logs = x.log()  # here
        return (x * logs).sum()

    def garbage_cast(x):
        return x.log().long().to(torch.int8)  # here

    def log(x):
        return x.log()  # here

    class Inverse(torch.nn.Module):
        def forward(self, x):
            return {"result": inverse(x)}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("env") / "site-packages" / "library.py"
    path.parent.mkdir()
    path.write_text(textwrap.dedent(LIBRARY))
    spec = importlib.util.spec_from_file_location("library", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


X = tensor([0.0, 2.0])
both_ways = pytest.mark.parametrize("deferred", [False, True])


@both_ways
@pytest.mark.parametrize(
    "name", ["selected", "filled", "indexed", "replaced", "unused", "buckets", "log_probabilities"]
)
def test_forgiven(library, name, deferred):
    with errstate(all="raise", deferred=deferred):
        result = getattr(library, name)(X) + 1
    assert result.isfinite().all()


@both_ways
@pytest.mark.parametrize(
    "name",
    ["summed", "half_selected", "clamped_overflow", "garbage_used", "garbage_cast", "entropy"],
)
def test_reported_once_at_the_birth(library, name, deferred):
    with events(deferred=deferred) as found:
        getattr(library, name)(X) + 1
    (event,) = found
    assert is_here(event)
    assert event.caller[0] == __file__


@pytest.mark.parametrize(
    "use", [repr, torch.isnan, lambda y: y[1], lambda y: y.nan_to_num(), lambda y: y.tolist()]
)
def test_any_call_from_the_users_code_reports_it(library, use):
    with errstate(all="raise"):
        held = library.inverse(X)
        assert held.shape == (2,)
        with pytest.raises(NumericalError, match="divide by zero"):
            use(held)


def test_its_return_from_the_outermost_module_reports_it(library):
    with errstate(all="raise"), pytest.raises(NumericalError) as caught:
        torch.nn.Sequential(library.Inverse())(X)
    assert caught.value.event.module == "0"


@both_ways
def test_the_end_of_the_scope_reports_it(library, deferred):
    with pytest.raises(NumericalError), errstate(all="raise", deferred=deferred):
        held = library.inverse(X)
        reached = True
    assert reached


def test_it_never_replaces_the_programs_own_exception(library):
    with pytest.raises(KeyError), errstate(all="raise"):
        held = library.inverse(X)
        raise KeyError


def test_a_log_of_zero_counts_once_it_does_harm(library):
    with errstate(all="raise"):
        logs = library.log(X)
        assert (logs + 1).exp().isfinite().all()
    x = X.clone().requires_grad_()
    for harm in (
        lambda: -library.log(X),
        lambda: library.log(X) * X,
        lambda: library.log(x).sum().backward(),
    ):
        event = first_event(harm)
        assert (event.category, event.phase, is_here(event)) == ("divide", "forward", True)


def test_gradient_clipping_does_not_hide_an_overflow():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.full((2,), 1e30)
    for foreach in (False, True):
        event = first_event(
            lambda f=foreach: torch.nn.utils.clip_grad_norm_([weight], 1.0, foreach=f)
        )
        assert (event.category, event.filename) == ("over", __file__)
