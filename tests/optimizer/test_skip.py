"""`skip`, `bundle` and `Event.step`, and updates under `deferred`."""

import warnings
from functools import partial

import pytest
import torch
from support import assert_identical, events, first_event, is_here
from torch import nn

from torchseterr import NumericalError, errstate, guard, load_bundle

each_timing = pytest.mark.parametrize("deferred", [False, True], ids=["immediate", "deferred"])


class Root(nn.Module):
    def forward(self, x):
        return x.abs().mul(self.level).sqrt()


class Mine(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        loss = torch.enable_grad()(closure)() if closure else None
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                self.state[p]["square"] = p.grad * p.grad  # here
                p.sub_(p.grad.sign(), alpha=0.01)
        return loss


def train(levels, kind=torch.optim.AdamW, closure=False, batches=1):
    torch.manual_seed(0)
    layers = [m for _ in range(8) for m in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
    model = nn.Sequential(*layers[:2], root := Root(), *layers[2:])
    optimizer, x = kind(model.parameters()), torch.randn(6, 4)
    for level in levels:

        def evaluate(level=level):
            optimizer.zero_grad()
            for index in range(batches):
                root.level = 1.0 if index else level
                (loss := model(x).sub(x).square().mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            return loss

        optimizer.step(evaluate) if closure else (evaluate(), optimizer.step())
    return model


@each_timing
@pytest.mark.parametrize("level", [-1.0, 0.0], ids=["forward", "backward"])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"batches": 3},
        {"kind": Mine, "closure": True},
        {"kind": partial(torch.optim.LBFGS, lr=1e-4, max_iter=2), "closure": True},
    ],
    ids=["plain", "accumulation", "closure", "LBFGS"],
)
def test_a_spoiled_update_is_withheld(how, level, deferred, caplog):
    with events(skip=True, deferred=deferred) as found:
        model = train([1.0, 1.0, level, 1.0], **how)
    assert [(event.op, event.step) for event in found] == [("torch.Tensor.sqrt", 3)]
    assert caplog.messages == ["torchseterr: update 3 is skipped"]
    assert_identical(list(model.parameters()), list(train([1.0] * 3, **how).parameters()))
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@each_timing
def test_an_eleventh_skip_in_a_row_raises(deferred):
    with events(skip=True, deferred=deferred):
        train([-1.0] * 10 + [1.0] + [-1.0] * 10)
        with pytest.raises(
            NumericalError, match="(?s)sqrt.*10 updates before this one were all skipped"
        ):
            train([-1.0] * 11)


def test_a_gradient_that_was_spoiled_unseen_is_named_and_withheld():
    model = nn.Linear(2, 1)
    optimizer, before = torch.optim.SGD(model.parameters()), model.weight.clone()
    with events(skip=True) as found:
        model(torch.ones(2)).backward()
        model.bias.grad.numpy()[0] = float("nan")
        optimizer.step()
    assert [(e.category, e.phase, e.note) for e in found] == [
        ("nan", "optimizer", "the parameter is bias")
    ]
    assert torch.equal(model.weight, before) and not model.weight.grad.any()


def test_a_compiled_update_is_withheld_too():
    torch.compiler.reset()
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight])
    update = torch.compile(optimizer.step, backend="aot_eager")
    with events(skip=True):
        weight.sqrt().sum().backward()
        update()
    assert weight.tolist() == [0, 0]


@each_timing
def test_each_step_with_a_fault_gets_one_bundle(tmp_path, deferred):
    with events(skip=True, deferred=deferred, bundle=tmp_path) as found:
        train([1.0, -1.0, 1.0, 1.0, 0.0])
    bundles = list(map(load_bundle, sorted(tmp_path.iterdir())))
    assert [(each.step, each.event.phase) for each in bundles] == [(2, "forward"), (5, "backward")]
    assert all(
        each.args[0].shape == (6, 4) and each.call.function == "torch.Tensor.sqrt"
        for each in bundles
    )
    assert all("saved as" in event.note for event in found)


def test_an_optimizer_from_before_the_scope_numbers_only_its_own_models_faults():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with errstate(all="raise"):
        optimizer.step()
    assert first_event(lambda: torch.zeros(1).log()).step is None
    assert first_event(lambda: model(torch.tensor([torch.nan]))).step == 2


def test_someone_elses_optimizer_is_one_call_under_deferred_and_has_its_own_name():
    weight = nn.Parameter(torch.ones(2))
    optimizer = Mine([weight])
    with events(deferred=True) as found:
        for gradient in (1.0, 1e30, 1e30):
            weight.grad = torch.full((2,), gradient)
            optimizer.step()
    assert [(e.category, e.phase, e.step) for e in found] == [
        ("over", "optimizer", 2),
        ("over", "optimizer", 3),
    ]
    assert found[0].op == f"{__name__}.Mine.step" and is_here(found[1])


@pytest.mark.parametrize("spoil", ["gradient", "state", "parameter", "lr", "eps"])
def test_a_large_update_under_deferred_is_screened_whenever_it_could_fail(spoil):
    weight = nn.Parameter(torch.ones(100_000))
    optimizer = torch.optim.AdamW([weight])

    def program():
        for step in range(4):
            weight.grad = torch.zeros(100_000) + (1e30 if (spoil, step) == ("gradient", 3) else 0)
            if step == 3 and spoil in ("state", "parameter"):
                (optimizer.state[weight]["exp_avg"] if spoil == "state" else weight.detach())[5] = (
                    torch.nan
                )
            elif step == 3 and spoil != "gradient":
                optimizer.param_groups[0][spoil] = 0.0 if spoil == "eps" else float("nan")
            optimizer.step()

    event = first_event(program, all="raise", deferred=True)
    assert (event.phase, event.step) == ("optimizer", 4)


def test_a_function_that_is_called_step_is_no_optimizer():
    def step():
        torch.zeros(1).log()

    assert first_event(step).phase == "forward"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"every": 0}, "positive integer"),
        ({"skip": "yes"}, "True or False"),
        ({"bundle": __file__}, "is a file"),
        ({"bundle": True}, "path of a folder"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        errstate(**settings)


class Momentum(torch.optim.Optimizer):
    """It takes every gradient for granted, and would move on a gradient of zero."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure=None):
        loss = closure and closure()
        for p in self.param_groups[0]["params"]:
            p.data.sub_(p.grad + 1)
        return loss


@pytest.mark.parametrize("closure", [False, True])
def test_a_withheld_step_does_not_run_and_leaves_gradients_of_zero(closure):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = Momentum([weight])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def evaluate():
        weight.sqrt().backward()
        return "the loss"

    with events(skip=True):
        assert optimizer.step(evaluate) == "the loss" if closure else (evaluate(), optimizer.step())
        assert (weight.item(), weight.grad.item()) == (0, 0)
        weight.sum().backward(), optimizer.step()
    assert weight.item() == -2


@pytest.mark.parametrize("how", ["immediate", "deferred", "guard"])
def test_a_hidden_state_in_a_plain_attribute_is_put_back(how):
    class Stateful(nn.Sequential):
        def forward(self, x):
            y = super().forward(x / x + self.hidden)
            self.hidden = y.detach()
            return y

    model = Stateful(*(nn.Linear(2, 2) for _ in range(13)))
    model.hidden, optimizer = torch.zeros(2), torch.optim.SGD(model.parameters())

    def step(x):
        optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()

    step = guard(model, optimizer, on_fault="skip")(step) if how == "guard" else step
    with events(skip=True, deferred=how == "deferred") as found, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for index in range(20):
            step(torch.full((2,), float(index != 3)))
    assert len(found) == 1 and model.hidden.isfinite().all()
