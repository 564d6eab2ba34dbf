"""Checking never crashes, hangs, starves or changes the program, and never stops unnoticed."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import events, first_event, python, write_script
from torch import nn

from torchseterr import errstate
from torchseterr._actions import UNCHECKED
from torchseterr._torch_private import pop_mode

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


def passes(folder, source, **variables):
    result = python(write_script(folder, source), **variables)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.parametrize("end", ["del x", "x.backward(); del x"])
def test_a_graph_of_200_000_nodes_is_freed(tmp_path, end):
    passes(
        tmp_path,
        f"""
        import torch, torchseterr
        with torchseterr.errstate(all="raise"):
            x = torch.ones((), requires_grad=True)
            for _ in range(100_000):
                x = x.view(()).sin()
            {end}
    """,
    )


@on_linux
@pytest.mark.parametrize(
    ("call", "reports", "allowed"),
    [
        ("x * 3e36", 1, 2),
        ("x.mul(1e36).softmax(-1)", 1, 2),
        ("(x - 1).detach().requires_grad_().sqrt().sum().backward()", 1, 2),
        ("x.masked_fill(x > 1, torch.inf).amin(1)", 0, 0.5),
        ("whole + whole", 0, 0.5),
    ],
)
def test_memory_stays_within_a_multiple_of_the_largest_tensor(tmp_path, call, reports, allowed):
    passes(
        tmp_path,
        f"""
        import torch, torchseterr
        def extra_megabytes():
            peak = lambda: next(int(l.split()[1]) >> 10 for l in open("/proc/self/status") if "VmHWM" in l)
            open("/proc/self/clear_refs", "w").write("5")
            before = peak()
            {call}
            return peak() - before
        x, whole = torch.ones(1000, 50_000, dtype=torch.bfloat16), torch.full((100_000_000,), 100, dtype=torch.uint8)
        x[7, 7] = 1000
        plain = extra_megabytes()
        with torchseterr.record() as recording:
            checked = extra_megabytes()
        assert len(recording.events) == {reports}, recording.summary()
        assert checked <= plain + {allowed} * 100 + 20, (plain, checked)
    """,
        MALLOC_TRIM_THRESHOLD_="131072",
        MALLOC_MMAP_THRESHOLD_="131072",
        OMP_NUM_THREADS="1",
    )


def sparse_step(table):
    weight = nn.Parameter(table.nan_to_num(0, 0, 0))
    optimizer = torch.optim.SparseAdam([weight])
    return lambda: (
        optimizer.zero_grad(),
        F.embedding(torch.arange(3), weight, sparse=True).sum().backward(),
        optimizer.step(),
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda table: lambda: table.__setitem__((1, 1), 1 + table[0, 0].clamp(max=5)),
        lambda table: (
            lambda: table.index_put_((torch.tensor([1]),), torch.ones(1, 400), accumulate=True)
        ),
        lambda table: lambda: table.index_add_(0, torch.tensor([1]), torch.ones(1, 400)),
        sparse_step,
    ],
    ids=["cell", "index_put", "index_add", "SparseAdam"],
)
def test_a_small_update_reads_no_whole_table(make):
    with errstate(all="raise"):
        update = make(torch.full((400, 400), torch.inf))
        update()
        with torch.profiler.profile(record_shapes=True) as profile:
            update()
    reads = ("sum", "aminmax", "amax", "isnan", "isinf", "eq", "linalg_vector_norm")
    shapes = [e.input_shapes[0] for e in profile.events() if e.name.removeprefix("aten::") in reads]
    assert [shape for shape in shapes if np.prod(shape) >= 400 * 400] == []


def faulty_step():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(16)))
    optimizer = torch.optim.AdamW(model.parameters())
    for level in (1.0, 0.0, -1.0):
        optimizer.zero_grad()
        model(torch.ones(2) * level).abs().mul(level).sqrt().sum().backward()
        optimizer.step()
    return [each.isnan() for each in model.parameters()]


@pytest.mark.parametrize(
    "place",
    [
        "_forward.mode.glance",
        "_forward.mode.leave_note",
        "_forward.full_check.judge",
        "_backward.engine.Pass",
        "_backward.engine.check_loss",
        "_backward.hooks._any_bad",
        "_backward.delivery.Delivery.after_engine",
        "_optimizer.updates.judge_update",
        "_replay.models.ModelCall",
        "_replay.models.Trial",
        "_replay.models.Span",
    ],
)
def test_an_error_of_our_own_becomes_a_warning(place):
    expected = faulty_step()
    with mock.patch(f"torchseterr.{place}", side_effect=KeyError("ours")), events(deferred=True):
        with pytest.warns(RuntimeWarning, match="went unchecked.*KeyError") as shown:
            assert all(map(torch.equal, faulty_step(), expected))
    assert len(shown) == len({str(each.message) for each in shown})
    UNCHECKED.clear()


def test_a_handlers_error_is_the_programs_own():
    with errstate(all="call", call=mock.Mock(side_effect=KeyError("theirs"))):
        for program in (torch.zeros(1).log, torch.zeros(1, requires_grad=True).sqrt().backward):
            with pytest.raises(KeyError, match="theirs"):
                program()


def test_numpy_may_be_set_to_raise():
    with np.errstate(all="raise"), errstate(all="raise"):
        assert (
            torch.ones(2).half().masked_fill(torch.tensor([True, False]), np.float16(3)).sum() == 4
        )


def test_variables_that_exec_has_made_stay():
    class Net(nn.Module):
        def helper(self, x):
            scope = locals()
            exec("k = 3", None, scope)
            return x * 2 * scope["k"]

    expected = Net().helper(torch.ones(1, requires_grad=True))
    assert errstate(all="raise")(Net().helper)(torch.ones(1, requires_grad=True)) == expected


def test_a_method_that_a_plain_class_shares_is_still_a_modules():
    class Plain:
        def go(self, x):
            return x.log()

    assert first_event(lambda: Plain().go(torch.zeros(1))).module is None

    class Net(Plain, nn.Module):
        pass

    assert first_event(lambda: Net().go(torch.zeros(1))).module_type == "Net"


def test_examining_a_random_op_never_sets_the_global_stream():
    x = torch.tensor([[1.0, torch.nan], [1.0, 2.0]])
    expected = (F.gumbel_softmax(x), F.dropout2d(x[None, None]), torch.get_rng_state())[-1]
    torch.manual_seed(0)
    with mock.patch("torch.set_rng_state") as rewind, events() as found:
        F.gumbel_softmax(x), F.dropout2d(x[None, None])
    assert len(found) == 2 and not rewind.called
    assert torch.equal(torch.get_rng_state(), expected)


def test_a_mode_that_was_popped_is_noticed_and_put_back():
    with pytest.warns(RuntimeWarning, match="went unchecked"), errstate(all="raise"):
        pop_mode()
    with errstate(all="raise"):
        pop_mode()
        assert first_event(torch.zeros(1).log).category == "divide"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer signal")
def test_checking_outlives_interrupts_and_swallows_none(tmp_path):
    passes(
        tmp_path,
        """
        import random, signal, sys, torch
        from torchseterr import NumericalError, errstate
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        swallowed = []
        sys.unraisablehook = swallowed.append
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(13)))
        optimizer = torch.optim.SGD(model.parameters())
        def step(deferred):
            with errstate(all="raise", deferred=deferred):
                optimizer.zero_grad(); model(torch.ones(2)).sum().backward(); optimizer.step()
        step(False), step(True), step(True)
        for count in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 2e-3))
                while True:
                    step(count % 2 == 0)
            except KeyboardInterrupt:
                torch.set_grad_enabled(True)
            try:
                with errstate(all="raise"):
                    torch.zeros(1, requires_grad=True).sqrt().sum().backward()
            except NumericalError:
                continue
            sys.exit(f"backward is unchecked after {count + 1} interrupts")
        assert not swallowed, swallowed[0]
    """,
    )


def test_a_verdict_imports_nothing_so_a_fork_finds_no_import_half_done(tmp_path):
    passes(
        tmp_path,
        """
        import sys, torch, torchseterr
        from torch.nn.functional import dropout
        def program():
            x = torch.tensor([[0.0, -1.0], [1e30, 2.0]], requires_grad=True)
            dropout(x.log()).softmax(-1), (x * x).half().int() * 99999, torch.full((2,), torch.inf) + 1
            x.sqrt().sum().backward()
        program()
        with torchseterr.record() as recording:
            before = set(sys.modules)
            program()
        assert recording.events and set(sys.modules) == before, set(sys.modules) - before
    """,
    )


def test_a_pool_of_interpreters_is_given_the_function_itself():
    class InterpreterPoolExecutor(ThreadPoolExecutor):
        pass

    with mock.patch.object(ThreadPoolExecutor, "submit", lambda pool, function: function):
        with errstate(all="raise"):
            assert InterpreterPoolExecutor().submit(abs) is abs
