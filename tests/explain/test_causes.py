"""A report leads to the cause: what grew, which tensor was bad, and advice that works."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import first_event
from torch import nn, tensor

from torchseterr import NumericalError, errstate, guard, load_bundle, record
from torchseterr._core.history import Track

each_timing = pytest.mark.parametrize("deferred", [False, True], ids=["immediate", "deferred"])
HALF = torch.float16


class Descent(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=self.defaults["lr"])


def train(upset, steps, width=8, kind=torch.optim.SGD, **settings):
    """Returns the first event. `upset` is given the step, the model and the batch."""
    torch.manual_seed(0)
    layers = (m for _ in range(7) for m in (nn.Linear(width, width), nn.LeakyReLU(0.8)))
    model = nn.Sequential(*layers)
    optimizer = kind(model.parameters(), lr=1e-3)

    def program():
        for step in range(1, steps):
            upset(step, model, x := torch.randn(4, width))
            optimizer.zero_grad()
            model(x).half().float().abs().log1p().mean().backward()
            optimizer.step()

    return first_event(program, all="raise", **settings)


def steps_in(event):
    return [int(number) for number in re.findall(r"step (\d+)", event.history)]


@each_timing
@pytest.mark.parametrize(
    ("width", "kind"), [(8, torch.optim.SGD), (128, torch.optim.AdamW), (8, Descent)]
)
def test_what_grew_is_named_with_when_it_began(width, kind, deferred):
    def upset(step, model, x):
        model[4].weight.data.mul_(1.1 if step > 200 else 1)

    event = train(upset, 600, width, kind, deferred=deferred)
    assert event.history.startswith("4.weight grew") and 180 <= steps_in(event)[0] <= 230
    assert "only hide" in event.advice and "bfloat16" not in event.advice


@each_timing
@pytest.mark.parametrize("width", [8, 128])
def test_one_outlier_is_blamed_for_the_fault_that_follows(width, deferred, tmp_path):
    def upset(step, model, x):
        if step == 41:
            once = iter([1e13])
            model[2].weight.register_hook(lambda grad: grad * next(once, 1))

    event = train(upset, 60, width, deferred=deferred, bundle=tmp_path)
    assert event.step > 41 and steps_in(event)[0] == 41 and "step 41" in event.advice
    assert load_bundle(next(tmp_path.iterdir())).event.history == event.history


@each_timing
def test_a_steady_run_has_no_history(deferred):
    event = train(
        lambda step, model, x: x.mul_(1e9 if step == 150 else 1),
        200,
        kind=torch.optim.Adam,
        deferred=deferred,
    )
    assert (event.step, event.history) == (150, None)


def test_a_history_is_bounded_and_keeps_its_jumps_and_its_start():
    track = Track([])
    for step in range(1, 100_000):
        track.add(step, [1.0 if step < 777 else 100.0])
    kept = [sample.step for sample in track.samples]
    assert len(kept) <= 128 and {1, 776, 777, 99_999} <= set(kept)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 1)
        self.register_buffer("scale", torch.ones(4))

    def forward(self, ids, batch):
        return self.head(self.table(ids) * self.scale.double().float()).flatten() - batch["y"].T[1]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model, y: model.table.weight[3, 2:3], "parameter table.weight[3, 2]"),
        (lambda model, y: model.head.weight[0, 1:2], "it is the parameter head.weight[0, 1]"),
        (lambda model, y: model.scale[1:2], "buffer scale[1]"),
        (lambda model, y: y[2, 1:2], "it is the model's argument batch['y'][2, 1]"),
    ],
)
def test_bad_data_is_traced_to_its_name(spoil, words):
    model, y = Model(), torch.ones(3, 2)
    spoil(model, y).detach().fill_(torch.nan)
    event = first_event(lambda: model(tensor([0, 3, 1]), {"y": y}))
    assert words in event.why and "nan_to_num" not in event.advice


def test_an_operand_that_is_a_parameter_has_its_path():
    model = nn.Sequential(nn.Identity(), nn.Linear(2, 1).half())
    nn.init.ones_(model[1].weight)
    event = first_event(lambda: model(torch.full((2,), 6e4, dtype=HALF)))
    assert event.paths == (None, "1.weight", "1.bias")
    assert "weight  1.weight, float16[1, 2]" in str(event)


def product(followed):
    with torch.autocast("cpu", HALF), torch.autocast("cpu", HALF, enabled=not followed):
        return torch.full((2, 2), 300.0) @ torch.full((2, 2), 300.0)


def near_one(followed):
    return tensor([1.0], dtype=HALF).clamp(max=1 - (0.000977 if followed else 1e-5)).atanh()


def decay(followed):
    gaps, above = tensor([[0.0, 99.0], [-99.0, 0.0]]), torch.ones(2, 2, dtype=torch.bool).triu(1)
    weights = (gaps.masked_fill(above, 0) if followed else gaps).exp()
    return weights.tril()


def smoothed(followed):
    return F.cross_entropy(
        tensor([[1.0, -torch.inf]]), tensor([0]), label_smoothing=0.1 * (not followed)
    )


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (product, "enabled=False"),
        (near_one, "at least 0.000977"),
        (decay, "mask the operand before"),
        (smoothed, "label_smoothing=0"),
    ],
)
def test_advice_that_is_followed_ends_the_fault(program, words):
    assert words in first_event(lambda: program(False)).advice
    with errstate(all="raise"):
        program(True)


def test_numbers_are_shown_so_that_they_can_be_told_apart():
    assert "32,768 does not fit" in first_event(lambda: tensor([32768.0]).short()).why
    event = first_event(lambda: tensor(-88.0).exp(), under="raise")
    assert len(set(re.findall(r"[\d.]+e-39", event.why))) == 2


def test_an_assignments_target_is_not_shown_after_the_write():
    event = first_event(lambda: torch.zeros(2, dtype=HALF).copy_(tensor([1.0, 1e6])))
    assert [(each.dtype, each.posinf) for each in event.operands] == [("float32", 0)]


def test_guard_and_record_number_steps_as_events_do():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])

    @guard(optimizer)
    def step(level):
        (weight * level).sqrt().backward()
        optimizer.step(), optimizer.zero_grad()

    with record() as recording:
        for number, level in enumerate([1.0, -1.0, 1.0, 0.0], 1):
            try:
                step(level)
            except NumericalError as error:
                assert f"step {number}:" in error.event.note
    assert [event.step for event in recording.events] == [2, 4]
    assert [line.split()[1] for line in recording.summary().splitlines()[1:]] == ["2", "4"]
