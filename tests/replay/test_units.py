"""A model's call as a unit, under `deferred`."""

import gc
import itertools
import random
import weakref
from collections import deque
from contextlib import nullcontext
from dataclasses import asdict, astuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from faulty import FAULTY
from support import assert_identical, events, first_event, is_here
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchseterr import NumericalError, errstate, nansafe
from torchseterr._forward.mode import present_checker

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Outside:
    """Counts what a replay cannot put back. A function is no part of a module's state."""

    def __init__(self):
        self.runs, self.checked, self.level = 0, [], 1.0

    def __call__(self):
        self.runs += 1
        self.checked.append(present_checker() is not None)
        return self.level


class Net(nn.Module):
    """Level -1 makes a fault in forward, and 0 one in backward."""

    def __init__(self, extra=lambda self, x: x):
        super().__init__()
        self.body = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(4, 4), nn.Tanh())))
        self.outside, self.extra = Outside(), extra

    def forward(self, x):
        x = self.extra(self, self.body(x))
        return x + (x * 0 + self.outside()).sqrt()  # here


def train(model, levels, loss=lambda y: y.square().mean()):
    for level in levels:
        model.outside.level = level
        model.zero_grad()
        loss(model(torch.randn(3, 4))).backward()


def both(run, fields=None):
    """The events and results of immediate checking, which deferred checking must give too."""
    outcomes = []
    for deferred in (False, True):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        with events(deferred=deferred) as found:
            result = run()
        outcomes.append(([astuple(event)[:fields] for event in found], result, torch.rand(1)))
    assert outcomes[1][0] == outcomes[0][0]
    assert_identical(outcomes[1][1:], outcomes[0][1:])
    return found


class Reached(Exception):
    """Ends a faulty program at its backward, so that the loss can be the model's output."""


def reach(loss, gradient=None, **_):
    raise Reached(loss if gradient is None else (loss * gradient).sum())


class Host(Net):
    program = None

    def forward(self, x):
        y = super().forward(x)
        try:
            with mock.patch.object(torch.Tensor, "backward", reach):
                return y, self.program and self.program()
        except Reached as reached:
            return y, reached.args[0]


@pytest.mark.parametrize(
    "fault",
    [
        each
        for each in FAULTY
        if each.phase != "optimizer" and "scaler" not in each.program.__name__
    ],
    ids=lambda f: f.program.__name__,
)
def test_a_faulty_program_inside_a_model_gets_the_same_event(fault):
    def run(scope):
        torch.manual_seed(0)
        model, seen = Host(), []
        with scope:
            model(torch.ones(1, 4))
            model.program = fault.program
            _, made = model(torch.ones(1, 4))
            if (
                isinstance(made, torch.Tensor)
                and made.layout is torch.strided
                and not made.is_nested
            ):
                seen.append(made)
                if made.grad_fn and made.numel() == 1:
                    nodes, pending = set(), [made.grad_fn]
                    while pending:
                        nodes.add(node := pending.pop())
                        pending += [child for child, _ in node.next_functions if child]
                    made.backward()
                    seen += [n.variable.grad for n in nodes if hasattr(n, "variable")]
        return any(
            t is not None and not t.to_dense().to(torch.complex128).isfinite().all() for t in seen
        )

    if not run(nullcontext()):
        pytest.skip("its fault reaches no output and no gradient")
    found = []
    for deferred in (False, True):
        with pytest.raises(NumericalError) as caught:
            run(errstate(all="raise", deferred=deferred))
        found.append(asdict(caught.value.event))
    assert found[1] == found[0]


@pytest.mark.parametrize("long_run", [False, True])
def test_a_healthy_call_runs_once_with_no_mode(long_run, tmp_path, device):
    model, bundle = Net(), tmp_path if long_run else None
    with errstate(all="raise", deferred=True, every=4, skip=long_run, bundle=bundle):
        train(model, [1.0] * 6)
    assert model.outside.checked == [True, False, False, False, True, False]


@pytest.mark.parametrize("level", [-1.0, 0.0], ids=["forward", "backward"])
@pytest.mark.parametrize(
    "around", ["nothing", "autocast", "checkpoint", "reentrant", "in place", "grad", "functional"]
)
def test_the_event_is_that_of_immediate_checking(level, around, device):
    def run():
        model, stem = Net(lambda self, x: F.dropout(x, 0.1)), nn.Linear(4, 4)
        for model.outside.level in (1.0, 1.0, level):
            x = stem(torch.randn(3, 4))
            with torch.autocast(device, torch.bfloat16, around == "autocast"):
                if around in ("checkpoint", "reentrant"):
                    y = checkpoint(model, x, use_reentrant=around == "reentrant")
                elif around == "functional":
                    y = torch.func.functional_call(
                        model, {n: p * 2 for n, p in model.named_parameters()}, x
                    )
                else:
                    y = model(x)
            loss = (y.mul_(2) if around == "in place" else y).float().square().mean()
            result = torch.autograd.grad(loss, stem.weight) if around == "grad" else loss.backward()
        return result or [], [p.grad for p in model.parameters() if p.grad is not None]

    # A checkpoint hides what its nodes have saved, and a replay does not, so it can say more.
    (event,) = both(run, fields=6 if around == "checkpoint" else None)
    assert is_here(event)


def test_a_replay_leaves_no_trace_in_any_kind_of_state():
    def remember(self, x):
        self.calls += 1
        self.total += x.detach().sum()
        self.history.append(self.calls), self.recent.append(self.calls), self.seen.add(self.calls)
        self.average = 0.9 * self.average + 0.1 * x.detach().mean()
        self.table[self.calls] = x.detach()[0, 0]
        noise = (
            torch.rand(1, generator=self.generator)
            + random.random()
            + np.random.rand()
            + self.own.random()
        )
        return self.norm(x) * noise * len(self.history)

    def run():
        model = Net(remember)
        model.norm, model.calls, model.total = nn.BatchNorm1d(4), 0, torch.zeros(())
        model.history, model.recent, model.seen = [], deque(maxlen=2), set()
        model.generator, model.own = torch.Generator().manual_seed(0), np.random.default_rng(0)
        model.register_buffer("average", torch.zeros(()))
        model.register_buffer("table", torch.zeros(3_000_000))
        train(model, [1.0, 1.0, 0.0, 1.0, 1.0, -1.0])
        streams = (
            torch.rand(1, generator=model.generator),
            random.random(),
            np.random.rand(),
            model.own.random(),
        )
        return (
            model.state_dict(),
            model.total,
            model.history,
            list(model.recent),
            sorted(model.seen),
            streams,
        )

    assert [event.phase for event in both(run)] == ["backward", "forward"]


@pytest.mark.parametrize("level", [-1.0, 0.0])
def test_a_fault_that_does_not_recur_is_called_nondeterministic(level):
    model = Net()
    levels = itertools.chain([1.0, level], itertools.repeat(1.0))
    model.outside = mock.Mock(side_effect=levels)
    event = first_event(lambda: train(model, [1.0, 1.0]), all="raise", deferred=True)
    assert (event.op, event.phase) == ("Net.forward", "forward" if level else "backward")
    assert "nondeterministic" in event.why


def test_a_bad_value_that_only_arrived_is_not_called_so():
    def bad_input():
        model = Net()
        model(torch.ones(1, 4)), model(torch.full((1, 4), torch.nan))

    def bad_gradient():
        train(Net(), [1.0, 1.0], lambda y: (y * next(factors)).abs().sqrt().sum())

    factors = itertools.cycle([1.0, 0.0])
    assert [event.category for event in both(bad_input)] == ["nan"]
    assert [event.op for event in both(bad_gradient)] == ["torch.Tensor.sqrt"]
    model = Net()
    with events(deferred=True) as found:
        train(model, [1.0])
        model.body[0].weight.grad.numpy()[0] = np.inf
        model(torch.ones(1, 4)).sum().backward()
    assert [(event.op, event.module) for event in found] == [("gradient accumulation", "body.0")]


class Unfit(nn.Module):
    def __init__(self, flaw):
        super().__init__()
        self.net, self.flaw, self.outside = Net(), flaw, Outside()

    def forward(self, x):
        self.outside()
        y = self.net(x.mul_(2) if self.flaw == "overwrites its input" else x)
        if self.flaw == "keeps a loss":
            self.auxiliary = y.square().mean()
        if self.flaw == "runs backward":
            torch.autograd.grad(y.sum(), self.net.body[0].bias, retain_graph=True)
        if self.flaw == "returns a mask":
            return y.masked_fill(torch.eye(3, 4, dtype=torch.bool), -torch.inf)
        return y.argmax() if self.flaw == "returns no floats" else y


@pytest.mark.parametrize(
    "flaw",
    [
        "overwrites its input",
        "keeps a loss",
        "runs backward",
        "returns a mask",
        "returns no floats",
    ],
)
def test_the_children_of_an_unfit_module_become_units(flaw):
    model = Unfit(flaw)
    with errstate(all="raise", deferred=True):
        for _ in range(4):
            model(torch.ones(3, 4))
    assert model.outside.checked == [True] * 4
    assert model.net.outside.checked == [True, True, False, False]


def test_a_module_of_few_calls_is_checked_call_by_call():
    model = Net()
    model.body = nn.Linear(4, 4)
    with errstate(all="raise", deferred=True):
        train(model, [1.0] * 3)
    assert all(model.outside.checked)


def test_features_that_a_hook_takes_from_inside_end_the_unit():
    model, features = Net(), []
    model.body.register_forward_hook(lambda module, args, output: features.append(output))
    with errstate(all="raise", deferred=True):
        for _ in range(4):
            model(torch.ones(1, 4))
            features.pop().sum().backward()
    assert model.outside.checked == [True, False, True, True]


def test_gradients_that_hooks_take_away_are_checked_on_their_way():
    model = Net()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    assert is_here(first_event(lambda: train(model, [1.0, 1.0, 0.0]), all="raise", deferred=True))


def test_an_error_that_a_nan_causes_inside_a_model_is_named_and_others_stay():
    def sample(self, x):
        mean = (x * 0 + self.outside()).sqrt()  # here
        return torch.distributions.Normal(mean, 1.0, True).rsample()

    assert is_here(first_event(lambda: train(Net(sample), [1.0, -1.0]), all="raise", deferred=True))
    model = Net()
    with errstate(all="raise", deferred=True), pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(1, 4)), model(torch.ones(1, 5))


def test_nansafe_inside_a_unit_still_repairs():
    def root(self, x):
        with nansafe() if self.outside.runs else nullcontext():
            return torch.where(x > 9, (x * 0 + (not self.outside.runs)).sqrt(), x)

    model = Net(root)
    with errstate(all="raise", deferred=True):
        train(model, [1.0, 1.0])
    assert model.outside.checked == [True, False]
    assert model.body[0].weight.grad.isfinite().all()


@pytest.mark.parametrize("backward", [True, False])
def test_a_unit_keeps_neither_its_input_nor_its_model_alive(backward):
    model, batch = Net(), {"x": torch.ones(1, 4)}
    with errstate(all="raise", deferred=True):
        train(model, [1.0])
        loss = model(batch["x"] + 1).sum()
        alive = [weakref.ref(model), weakref.ref(model.body[0])]
        if backward:
            loss.backward()
        del model
        gc.collect()
        assert [link() for link in alive] == [None, None]


class Cache:
    def __init__(self, size):
        self.keys = torch.zeros(size)


def test_a_unit_does_not_hold_a_second_copy_of_a_large_cache():
    class Decoder(Net):
        def forward(self, x, cache):
            cache.keys = cache.keys + 1
            return super().forward(x)

    for size, expected in ((10, [True, False, False]), (5_000_000, [True, False, True])):
        model, cache = Decoder(), Cache(size)
        with errstate(all="raise", deferred=True), torch.no_grad():
            for _ in range(3):
                model(torch.ones(1, 4), cache)
        assert model.outside.checked == expected


def test_a_replay_never_starts_a_collective():
    from torchseterr._actions import COLLECTED

    with (
        errstate(all="raise"),
        mock.patch("torchseterr._forward.collectives.COLLECTED", mock.Mock(COLLECTED)),
    ):
        with pytest.raises(RuntimeError, match="it calls torch.distributed.all_reduce"):
            torch.distributed.all_reduce(torch.ones(1))


def test_a_deferred_step_adds_few_waits_and_launches(simulated):
    model = nn.Sequential(*(m for _ in range(100) for m in (nn.Linear(4, 4), nn.BatchNorm1d(4))))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(3, 4)

    def counts(scope):
        with scope:
            for _ in range(3):
                with simulated.counting() as counted:
                    optimizer.zero_grad()
                    model(x).sum().backward()
                    optimizer.step()
        return counted

    plain, checked = counts(nullcontext()), counts(errstate(all="raise", deferred=True, skip=True))
    assert checked.waits - plain.waits <= 8
    assert checked.launches <= 1.05 * plain.launches


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_hook_on_a_models_output_is_checked_and_runs_once(where):
    class Hooked(Net):
        def forward(self, x):
            y = super().forward(x)
            return hook(y) if where == "inside" else y

    def hook(y):
        y.register_hook(lambda grad: grad / divisors[0])
        return y

    def run():
        model = Hooked()
        for divisors[0] in (1.0, 1.0, 1.0, 0.0):
            y = model(torch.ones(1, 4))
            (y if where == "inside" else hook(y)).sum().backward()
        return 0

    divisors = [1.0]
    assert [(event.category, event.op) for event in both(run)] == [("divide", "torch.Tensor.div")]
