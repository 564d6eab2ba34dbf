"""`deferred`, `skip`, `bundle` and `guard` in real training loops, which are in `long_runs.py`.

The tests with `immediate` in their names are the controls: they show that a run is as intended.
"""

import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cache
from pathlib import Path

import long_runs
import pytest
import torch
from long_runs import FAULTS, ON_TWO_RANKS, RUNS, STRUCK, Outcome, observe
from support import events, python, write_script

from torchseterr import load_bundle

ALL = [*RUNS, *ON_TWO_RANKS]
NO_TRAINING = ["generate", "generate, static cache", "faulty metric"]
NO_STEP_FUNCTION = [name for name in ALL if name.startswith(("Trainer", "Lightning", "accelerate"))]
FAULTY = [
    (name, fault)
    for name in ALL
    for fault in FAULTS
    if fault == "forward" or name not in NO_TRAINING
]
FAULTY_TRAINING = [(name, fault) for name, fault in FAULTY if name not in NO_TRAINING]
#: One bad gradient cannot be told from the routine overflow of a scale that is too large.
SILENT = ("GradScaler", "backward")


def cases(rows):
    """The tests of one run share its outcomes, so they go to one worker."""
    rows = [(row,) if isinstance(row, str) else row for row in rows]
    groups = ["ranks" if row[0] in ON_TWO_RANKS else row[0].split(",")[0] for row in rows]
    return [
        pytest.param(*row, marks=pytest.mark.xdist_group(f"long run of {group}"))
        for row, group in zip(rows, groups, strict=True)
    ]


@cache
def two_ranks():
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda rank: python(long_runs.__file__, rank, folder), (0, 1)))
        files = sorted(Path(folder).glob("*.pickle"))
        return results, [pickle.loads(each.read_bytes()) for each in files]


@cache
def outcomes(name, mode, fault):
    """One for each rank. The last has the fault."""
    if name in RUNS:
        return [observe(RUNS[name], mode, fault)]
    results, ranks = two_ranks()
    assert len(ranks) == 2, [each.stderr for each in results]
    found = [rank[name, mode, fault] for rank in ranks]
    if errors := [each for each in found if isinstance(each, str)]:
        pytest.fail("\n".join(errors), pytrace=False)
    return [Outcome(**each) for each in found]


def assert_as_if_unchecked(name, mode, fault):
    pairs = zip(outcomes(name, mode, fault), outcomes(name, "unchecked", fault), strict=True)
    for checked, plain in pairs:
        assert checked.weights == plain.weights
        assert checked.results == plain.results
        if fault is None:
            assert checked.events == checked.bundled_events == []
            assert checked.calls == plain.calls > 0


def birth(event):
    return event.category, event.op, event.phase, event.module, event.lineno, event.count


@pytest.mark.parametrize("mode", ["immediate", "deferred", "skip"])
@pytest.mark.parametrize("name", cases(ALL))
def test_a_healthy_run_is_silent_unchanged_and_runs_nothing_twice(name, mode):
    assert_as_if_unchecked(name, mode, None)


@pytest.mark.parametrize("name", cases(n for n in ALL if n not in NO_TRAINING + NO_STEP_FUNCTION))
def test_a_healthy_run_under_guard_is_silent_unchanged_and_runs_nothing_twice(name):
    assert_as_if_unchecked(name, "guard", None)


@pytest.mark.parametrize("mode", ["immediate", "deferred"])
@pytest.mark.parametrize(("name", "fault"), cases(FAULTY))
def test_a_faulty_run_under_warn_is_unchanged(name, fault, mode):
    assert_as_if_unchecked(name, mode, fault)


@pytest.mark.parametrize(("name", "fault"), cases(FAULTY))
def test_immediate_checking_names_the_fault_once(name, fault):
    found = outcomes(name, "immediate", fault)[-1].events
    category = {"forward": "invalid", "backward": "divide"}[fault]
    expected = [] if (name, fault) == SILENT else [(category, "torch.Tensor.sqrt", fault, "Trap")]
    assert [(e.category, e.op, e.phase, e.module_type) for e in found] == expected


@pytest.mark.parametrize(("name", "fault"), cases(FAULTY_TRAINING))
def test_with_immediate_warnings_alone_the_fault_spoils_the_model(name, fault):
    healthy, faulty = (outcomes(name, "immediate", each)[-1] for each in (None, fault))
    assert healthy.is_finite
    assert healthy.updates_not_made()[-1] == ([1] if name == "GradScaler" else [])
    assert faulty.weights[:STRUCK] == healthy.weights[:STRUCK]
    assert faulty.is_finite == ((name, fault) == SILENT)


@pytest.mark.parametrize(("name", "fault"), cases(FAULTY))
def test_deferred_gives_the_same_report_field_by_field(name, fault):
    *others, struck = outcomes(name, "deferred", fault)
    expected = outcomes(name, "immediate", fault)[-1].events
    assert list(map(asdict, struck.events)) == list(map(asdict, expected))
    for rank, at_once in zip(others, outcomes(name, "immediate", fault), strict=False):
        assert len(rank.events) <= len(at_once.events)
        assert not any("nondeterministic" in str(event) for event in rank.events)


@pytest.mark.parametrize(("name", "fault"), cases(FAULTY_TRAINING))
def test_skip_withholds_the_spoiled_update_and_no_other(name, fault):
    pairs = zip(outcomes(name, "skip", fault), outcomes(name, "unchecked", None), strict=True)
    for skipping, healthy in pairs:
        expected = [[*numbers, STRUCK] for numbers in healthy.updates_not_made()]
        if (name, fault) == ("GAN", "backward"):  # born after the critic's update
            expected[0] = []
        assert skipping.updates_not_made() == expected
        assert skipping.weights[:STRUCK] == healthy.weights[:STRUCK]
        assert skipping.is_finite


@pytest.mark.parametrize(("name", "fault"), cases(FAULTY_TRAINING))
def test_skip_names_the_fault_once_and_saves_it(name, fault):
    skipping = outcomes(name, "skip", fault)[-1]
    expected = list(map(birth, outcomes(name, "immediate", fault)[-1].events))
    assert list(map(birth, skipping.events)) == expected
    assert list(map(birth, skipping.bundled_events)) == expected


@pytest.mark.parametrize(
    ("name", "fault"), cases(row for row in FAULTY if row != SILENT and row[0] != "GAN")
)
def test_an_event_says_which_update_it_leads_to(name, fault):
    (event,) = outcomes(name, "deferred", fault)[-1].events
    assert event.step == (None if name in NO_TRAINING else STRUCK)


def test_a_fault_that_ends_finite_is_seen_in_the_calls_that_are_checked_in_full():
    class Hides(torch.nn.Module):
        def forward(self, x):
            return x + (x * 0 - 1).sqrt().nan_to_num()

    model, seen = torch.nn.Sequential(*long_runs.blocks(8), Hides()), []
    with events(deferred=True, every=3) as found:
        for _ in range(8):
            model(torch.randn(4, 8))
            seen.append(len(found))
    assert seen == [1, 1, 1, 2, 2, 2, 3, 3]


def test_the_variable_alone_protects_a_trainer(tmp_path):
    script = f"""
        import sys
        sys.path.append({str(Path(long_runs.__file__).parent)!r})
        import long_runs
        weights, _ = long_runs.with_trainer(long_runs.Probe("backward"), accumulation=2)
        assert all(each.isfinite().all() for each in weights.values())
    """
    policy = "warn,deferred,skip,bundle=faults"
    result = python(write_script(tmp_path, script), cwd=tmp_path, TORCHSETERR=policy)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("encountered in") == 1
    (path,) = (tmp_path / "faults").iterdir()
    bundle = load_bundle(path)
    assert (bundle.event.step, bundle.event.module) == (STRUCK, "model.layers.0.mlp.act_fn")
    assert bundle.kwargs["input_ids"].shape == (2, 6)
