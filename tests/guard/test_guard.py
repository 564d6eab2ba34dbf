import random
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest import mock

import accelerate
import numpy as np
import pytest
import torch
from support import events, first_event, is_here
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from training import Run, assert_same_state, batch

from torchseterr import NumericalError, NumericalWarning, errstate, guard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Accumulating(Run):
    def step(self, batch):
        self.call(batch | {"level": torch.tensor(1.0)}).backward()
        self.call(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


class Clipping(Run):
    def step(self, batch):
        self.optimizer.zero_grad()
        self.call(batch).backward()
        nn.utils.clip_grad_value_(self.model.parameters(), 1.0)
        for parameter in self.model.parameters():
            parameter.grad.nan_to_num_()
        self.optimizer.step()


class TwoOptimizers(Run):
    def __init__(self):
        super().__init__()
        self.second = torch.optim.SGD(self.model.head.parameters(), momentum=0.9)
        self.objects.append(self.second)

    def step(self, batch):
        super().step(batch)
        self.second.step()


class Closure(Run):
    def __init__(self):
        super().__init__(torch.optim.LBFGS, max_iter=3)

    def step(self, batch):
        def closure():
            self.optimizer.zero_grad()
            loss = self.call(batch).square()
            loss.backward()
            return loss

        return self.optimizer.step(closure)

    def state(self):
        tensors, *rest = super().state()
        return [tensors[0], tensors[2]], repr(tensors[1]), *rest


class ChangesItsBatch(Run):
    def step(self, batch):
        batch["x"].mul_(2)
        return super().step({"level": batch.pop("level").mul_(2), **batch})


class Compiled(Run):
    def __init__(self):
        super().__init__()
        self.call = torch.compile(self.model, backend="aot_eager")


class Scaled(Run):
    def __init__(self, scale=2.0**19, **options):
        super().__init__(**options)
        self.scaler = torch.amp.GradScaler(torch.get_default_device().type, scale)
        self.objects.append(self.scaler)

    def step(self, batch):
        self.optimizer.zero_grad()
        with torch.autocast(batch["x"].device.type, torch.float16):
            loss = self.call(batch)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


KINDS = [Run, Accumulating, Clipping, TwoOptimizers, Closure, ChangesItsBatch, Compiled]


def fault_of(step, *args):
    with pytest.raises(NumericalError) as caught:
        step(*args)
    return caught.value.event


def place(event):
    return event.category, event.op, event.location, event.module, event.phase


@pytest.mark.parametrize("fault", ["forward", "backward", "data", "optimizer"])
def test_it_names_what_full_checking_names(fault, device):
    expected = first_event(lambda: Run().step(batch(0, fault)))
    run = Run()
    event = fault_of(guard(*run.objects)(run.step), batch(0, fault))
    assert place(event) == place(expected)
    assert event.phase == fault.replace("data", "forward")
    assert ("the parameters have changed" in event.note) == (fault == "optimizer")


@pytest.mark.parametrize("warm", [0, 2])
@pytest.mark.parametrize("fault", ["forward", "backward"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_leaves_all_as_it_stood(kind, fault, warm, device):
    run = kind()
    step = guard(*run.objects)(run.step)
    for index in range(warm):
        step(batch(index))
    before = run.state()
    event = fault_of(step, batch(9, fault))
    assert (event.module, event.phase) == ("gate", fault)
    assert_same_state(run.state(), before)


@pytest.mark.parametrize("kind", [*KINDS, Scaled, lambda: Scaled(fused=True)])
def test_a_run_that_skips_ends_as_one_that_never_saw_the_batch(kind, device):
    plain = kind()
    for index in range(8):
        plain.step(batch(index))
    expected, run = plain.state(), kind()
    step = guard(*run.objects, on_fault="skip")(run.step)
    for index in range(8):
        with warnings.catch_warnings():
            warnings.simplefilter("error", NumericalWarning)
            step(batch(index))
        with pytest.warns(NumericalWarning, match="nothing was updated"):
            assert step(batch(index, "data")) is None
    assert_same_state(run.state(), expected)


def test_numpy_and_python_draw_as_if_a_skipped_step_never_was():
    def draws(factors):
        np.random.seed(0), random.seed(0)

        @guard(on_fault="skip")
        def step(factor):
            return (torch.tensor(np.random.randn() + random.gauss(0, 1)) / factor).item()

        return [value for factor in factors if (value := step(factor)) is not None]

    with pytest.warns(NumericalWarning):
        assert draws([1, 0, 1, 0, 1, 0, 1]) == draws([1] * 4)


def test_skips_that_do_not_stop_end_in_an_error():
    run = Run()
    step = guard(*run.objects, on_fault="skip")(run.step)
    with (
        pytest.warns(NumericalWarning) as shown,
        pytest.raises(NumericalError, match="were all skipped"),
    ):
        for index in range(50):
            step(batch(index, "forward"))
    assert len(shown) == 10


def test_a_backward_bug_does_not_hide_behind_a_scaler_that_it_was_not_given():
    run = Scaled(scale=4.0)
    step = guard(run.model, run.optimizer)(run.step)
    step(batch(0, "backward")), step(batch(1, "backward"))
    assert fault_of(step, batch(2, "backward")).module == "gate"


def test_a_fault_after_the_first_update_does_not_repeat_it():
    def two_phases(run, first, second):
        run.step(first)
        run.step(second)

    expected = Run()
    expected.step(batch(0))
    run = Run()
    event = fault_of(guard(*run.objects)(two_phases), run, batch(0), batch(1, "forward"))
    assert event.module == "gate"
    assert "the parameters have changed" in event.note
    torch.testing.assert_close(
        list(run.model.parameters()), list(expected.model.parameters()), rtol=0, atol=0
    )


def test_a_nan_that_makes_the_step_raise_is_named_and_other_errors_stay():
    run = Run()

    @guard(*run.objects)
    def step(batch, scale):
        torch.distributions.Normal(run.model(batch), scale, True).log_prob(
            torch.ones(())
        ).backward()
        run.optimizer.step()

    before = run.state()
    assert fault_of(step, batch(0, "forward"), 1.0).module == "gate"
    assert_same_state(run.state(), before)
    with pytest.raises(ValueError, match="Expected parameter scale"):
        step(batch(0), -1.0)


@pytest.mark.parametrize("given", ["model", "nothing", "wrapped"])
def test_an_optimizer_that_was_not_given_as_it_is_is_held_back_too(given):
    run = Run()
    state = {"model": [run.model], "nothing": []}.get(given)
    if state is None:
        run.optimizer = accelerate.Accelerator(cpu=True).prepare(run.optimizer)
        state = [run.model, run.optimizer]
    before = [parameter.clone() for parameter in run.model.parameters()]
    assert fault_of(guard(*state)(run.step), batch(0, "backward")).module == "gate"
    assert all(map(torch.equal, before, run.model.parameters()))


def test_an_average_and_an_undefined_metric_are_left_alone():
    def averaged(guarded):
        run = Run()
        average = torch.optim.swa_utils.AveragedModel(run.model)

        def step(batch):
            run.step(batch), average.update_parameters(run.model)
            return {"no validation yet": float("nan")}

        for index in range(3):
            (guard(*run.objects, average)(step) if guarded else step)(batch(index))
        return average.state_dict()

    torch.testing.assert_close(averaged(True), averaged(False), rtol=0, atol=0)


@pytest.mark.parametrize("outermost", ["guard", "compile"])
def test_a_step_that_is_compiled_as_a_whole(outermost):
    run = Run()
    wrappers = [partial(torch.compile, backend="aot_eager"), guard(*run.objects)]
    inner, outer = wrappers if outermost == "guard" else wrappers[::-1]
    step = outer(inner(run.step))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        step(batch(0))
    assert outermost == "compile" or not [w for w in shown if "to trace" in str(w.message)]
    before = run.state()
    assert fault_of(step, batch(1, "backward")).module == "gate"
    assert_same_state(run.state(), before)


def test_inference_and_buffers():
    run = Run()
    predict = guard(run.model)(
        torch.inference_mode()(lambda batch: {"score": run.model(batch).item()})
    )
    assert isinstance(predict(batch(0))["score"], float)
    assert fault_of(predict, batch(0, "forward")).module == "gate"
    norm = nn.BatchNorm1d(1).half()
    assert (
        fault_of(guard(norm)(norm), torch.tensor([[-2e3], [2e3]]).half()).result.name
        == "running_var"
    )
    assert norm.running_var.item() == 1


def test_masks_and_allowed_faults_go_through():
    masked = guard()(lambda x: x.masked_fill(x > 0, -torch.inf))
    assert masked(torch.tensor([0.0, 1.0])).tolist() == [0, -torch.inf]
    run = Run()
    with errstate(allow=["gate"]):
        assert guard(*run.objects)(run.step)(batch(0, "forward")).isnan()
    assert run.scheduler.last_epoch == 1


def test_with_every_it_acts_on_a_fault_that_ends_up_finite():
    assert guard()(lambda x: x.exp().clamp(max=1))(torch.tensor([99.0])) == 1
    step = guard(every=3)(lambda x: torch.where(x > 0, x.log(), 0))
    step(torch.zeros(1)), step(torch.zeros(1))  # which discard the value
    assert fault_of(step, torch.zeros(1)).category == "divide"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: guard(lambda: None), "guard takes modules"),
        (lambda: guard(on_fault="Skip"), "'raise' or 'skip'"),
        (lambda: guard(every=0), "every must be a positive integer"),
        (lambda: guard(bundle=__file__), "must be a folder"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_new_gradient_at_an_old_ones_address_is_screened(by_hand):
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])

    @guard(optimizer)
    def step(level):
        (weight * 2).sum().backward()
        optimizer.zero_grad()
        loss = (weight * level).sqrt().sum()
        if by_hand:
            (weight.grad,) = torch.autograd.grad(loss, weight)
        else:
            loss.backward()
        optimizer.step()

    for _ in range(20):
        assert fault_of(step, 0.0).phase == "backward"
    assert weight.item() == 1


def test_a_guarded_step_may_start_while_another_thread_is_in_an_optimizers_hooks():
    entered, started = threading.Event(), threading.Event()
    other = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    step = guard()(lambda: (started.set(), job.result()))

    def slow_hook(*_):
        entered.set(), started.wait()

    with register_optimizer_step_pre_hook(slow_hook), ThreadPoolExecutor(1) as pool:
        with register_optimizer_step_pre_hook(lambda *_: None):
            job = pool.submit(other.step)
            entered.wait()
            assert step() == (None, None)


@pytest.mark.parametrize("change", ["module", "parameter", "group"])
def test_what_is_added_between_steps_is_guarded(change):
    model = nn.Sequential(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())

    @guard(model, optimizer)
    def step(weight, level):
        (weight * level).sqrt().sum().backward()
        optimizer.step()

    step(model[0].weight, 1e-3 * model[0].weight.detach().sign())
    new = nn.Linear(2, 1)
    if change == "module":
        model.append(new)
    elif change == "parameter":
        model[0].weight = new.weight
    else:
        optimizer.add_param_group({"params": [new.weight]})
    assert fault_of(step, new.weight, 0.0).phase == "backward"
    assert new.weight.grad is None


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_models_buffers_are_put_back():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(1)))
    step = guard(model)(lambda x: model(x).sum())
    step(torch.tensor([[0.0], [2.0]]))
    assert fault_of(step, torch.tensor([[torch.nan], [2.0]])).category == "nan"
    assert next(model.buffers()).item() == pytest.approx(0.1)


def test_an_idle_guard_leaves_a_compiled_optimizer_alone():
    def graphs():
        torch.compiler.reset()
        weight, made = nn.Parameter(torch.ones(2)), []
        weight.grad, optimizer = torch.ones(2), torch.optim.SGD([weight])
        torch.compile(optimizer.step, backend=lambda graph, _: made.append(graph.code) or graph)()
        return made

    guard()
    home = sys.modules["torch.optim.optimizer"]
    with mock.patch.multiple(home, _global_optimizer_pre_hooks={}, _global_optimizer_post_hooks={}):
        expected = graphs()
    assert graphs() == expected != []


@pytest.mark.parametrize("where", ["inline", "helper", "same line", "own hook", "global hook"])
def test_a_gradient_spoiled_through_data_is_found(where, device):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight])

    def normalise(*_):
        weight.grad.data.div_(weight.grad.norm())  # here

    def update():
        normalise()
        optimizer.step()

    @guard(optimizer)
    def step():
        optimizer.zero_grad()
        if where == "inline":
            (weight * 0).sum().backward()
            weight.grad.data /= 0  # here
            optimizer.step()
        elif where == "helper":
            (weight * 0).sum().backward()
            update()
        elif where == "same line":
            (weight * 0).sum().backward(), normalise(), optimizer.step()
        else:
            (weight * 0).sum().backward()
            optimizer.step()

    hooks = {
        "own hook": optimizer.register_step_pre_hook,
        "global hook": register_optimizer_step_pre_hook,
    }
    with hooks.get(where, nullcontext)(normalise):
        event = fault_of(step)
    assert (event.category, is_here(event)) == ("invalid", True)
    assert "hook" in where or weight.tolist() == [1, 1]


@pytest.mark.parametrize("inner", ["raise", "skip"])
def test_guards_nest(inner):
    run, runs = Run(), []
    step = guard(*run.objects, on_fault=inner)(run.step)
    outer = guard(*run.objects)(lambda batch: runs.append(step(batch)))
    before = run.state()
    if inner == "raise":
        assert fault_of(outer, batch(0, "backward")).module == "gate"
    else:
        with pytest.warns(NumericalWarning) as shown:
            outer(batch(0, "forward"))
        assert (len(shown), runs) == (1, [None])
    assert_same_state(run.state(), before)


def test_an_inner_guard_does_not_swallow_the_outer_ones_fault():
    run = Run()
    update = guard(nn.Identity())(run.optimizer.step)
    step = guard(*run.objects)(lambda batch: (run.model(batch).backward(), update()))
    assert fault_of(step, batch(0, "backward")).module == "gate"


def test_a_guard_keeps_no_removed_parameter_alive():
    model = nn.Sequential(nn.Linear(1, 1))
    step, alive = guard(model)(lambda: None), weakref.ref(model[0].weight)
    step()
    del model[0]
    assert alive() is None


@pytest.mark.parametrize("fault", [None, "forward", "backward"])
def test_the_step_runs_once(fault):
    run, runs = Run(), []
    step = guard(*run.objects, on_fault="skip")(lambda batch: runs.append(1) or run.step(batch))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step(batch(0)), step(batch(1, fault))
    assert len(runs) == 2


def test_a_scaled_step_may_return_an_infinite_norm():
    run = Scaled(scale=2.0**40)

    @guard(*run.objects)
    def step(batch):
        run.step(batch)
        return nn.utils.get_total_norm([p.grad for p in run.model.parameters()]).item()

    assert not np.isfinite(step(batch(0)))


def test_the_note_does_not_say_that_nothing_was_updated_when_something_was():
    model = nn.Linear(2, 1)

    @guard(model)
    def step(x):
        model.bias.data.add_(1)
        return model(x / x)

    assert "the parameters have changed" in fault_of(step, torch.zeros(2)).note
    model.weight.detach().numpy()[0] = np.nan
    assert "a parameter is not finite" in fault_of(guard(model)(model), torch.ones(2)).note


def test_a_spoiled_model_stops_every_step_and_not_only_the_first():
    run = Run()
    step = guard(*run.objects)(run.step)
    assert fault_of(step, batch(0, "optimizer")).phase == "optimizer"
    run.model.head.weight.detach().numpy()[0] = np.nan
    assert [fault_of(step, batch(index)).category for index in (1, 2)] == ["nan", "nan"]


def test_a_policy_around_it_stays_in_force_and_a_discarded_value_stops_nothing():
    step = guard()(
        lambda x: (torch.where(x > 0, x.log(), 0), torch.tensor([99], dtype=torch.int8) * 3)
    )
    step(torch.zeros(1))
    with events() as found:
        step(torch.zeros(1))
    assert [event.category for event in found] == ["divide", "over"]


@pytest.mark.parametrize(
    "sink", [torch.bernoulli, lambda p: nn.functional.binary_cross_entropy(p, p)]
)
def test_a_nan_is_named_before_it_enters_a_loss_or_a_sampler(sink, device):
    with pytest.raises(NumericalError, match="torch.Tensor.div") as caught:
        guard()(lambda x: sink((x / x).sigmoid()))(torch.zeros(2))
    assert caught.value.__cause__ is None
