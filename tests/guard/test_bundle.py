import errno
import os
from collections import UserDict, namedtuple
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import first_event, python
from training import Run, batch

from torchseterr import NumericalError, guard, load_bundle
from torchseterr._guard.replay import replay

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def bundle_of(folder, fault, **options):
    run = Run()
    step = guard(*run.objects, bundle=folder, **options)(run.step)
    step(batch(0))
    with pytest.raises(NumericalError) as caught:
        step(batch(1, fault))
    return max(folder.glob("*.pt"), default=None), caught.value.event


@pytest.mark.parametrize("fault", ["forward", "backward", "data", "optimizer"])
def test_the_failing_call_recurs_without_the_users_code(tmp_path, fault):
    path, event = bundle_of(tmp_path, fault)
    bundle = load_bundle(path)
    assert replace(bundle.event, note=None) == replace(event, note=None)
    again = replay(bundle)
    assert (again.category, again.phase) == (event.category, event.phase)


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.full((20_000,), 3e38).mul_(2),
        lambda: torch.ones(2).half().__setitem__((..., slice(1)), torch.tensor([1e6])),
        lambda: 1 / torch.zeros(1),
        torch.autocast("cpu", torch.float16)(
            lambda: torch.nn.functional.linear(*torch.full((2, 1, 1), 300.0))
        ),
    ],
)
def test_any_form_of_call_recurs(tmp_path, program):
    with pytest.raises(NumericalError):
        guard(bundle=tmp_path, every=1)(program)()
    assert replay(load_bundle(next(tmp_path.iterdir()))) is not None


def test_the_command_exits_zero_only_if_the_fault_recurs(tmp_path):
    path, _ = bundle_of(tmp_path, "backward")
    result = python("-m", "torchseterr", "replay", path)
    assert result.returncode == 0
    assert "module  gate (Gate)" in result.stdout
    stored = torch.load(path)
    stored["call"]["args"][0] = stored["call"]["args"][0].detach().add(1).requires_grad_()
    torch.save(stored, path)
    assert python("-m", "torchseterr", "replay", path).returncode == 1
    path.write_bytes(b"nonsense")
    result = python("-m", "torchseterr", "replay", path)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)


def test_the_whole_step_can_be_repeated(tmp_path):
    path, event = bundle_of(tmp_path, "forward", bundle_state=True)
    bundle, run = load_bundle(path), Run()
    bundle.restore(*run.objects)
    assert run.scheduler.last_epoch == 1
    assert first_event(lambda: run.step(*bundle.args, **bundle.kwargs)).operands == event.operands
    with pytest.raises(ValueError, match="in this order: module, optimizer, StepLR"):
        bundle.restore(run.optimizer)


class Graph:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return self


def test_batches_of_other_classes_are_put_back_and_keep_their_fields(tmp_path):
    def step(graph, pair, mapping):
        graph.x = graph.to("cpu").x.log()
        return graph.x.sum() + pair.first + mapping["y"]

    pair = namedtuple("Pair", "first second")(1, 2)
    with pytest.raises(NumericalError, match="divide by zero"):
        guard(bundle=tmp_path)(step)(Graph(torch.zeros(1)), pair, UserDict(y=3))
    bundle = load_bundle(next(tmp_path.iterdir()))
    assert first_event(lambda: step(*bundle.args)).why == bundle.event.why


def test_only_the_newest_are_kept(tmp_path):
    (tmp_path / "fault-mine.txt").touch()
    paths = [bundle_of(tmp_path, "data", keep=2)[0] for _ in range(3)]
    assert sorted(tmp_path.iterdir()) == [*paths[1:], tmp_path / "fault-mine.txt"]


def test_a_full_disk_does_not_mask_the_fault(tmp_path):
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        _, event = bundle_of(tmp_path, "forward")
    assert "no bundle could be written: [Errno 28] No space left" in event.note
    assert list(tmp_path.iterdir()) == []


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_wrong_file_gets_a_clear_error_and_runs_nothing(tmp_path):
    path, _ = bundle_of(tmp_path, "forward")
    stored, whole, sprung = torch.load(path), path.read_bytes(), tmp_path / "sprung"
    for content, words in [
        ({"weights": torch.ones(1)}, "not a torchseterr bundle"),
        (stored | {"version": 2}, "format version 2.*install a newer one"),
        (stored | {"event": {}}, "damaged"),
        (stored | {"args": Trap(sprung)}, "not a torchseterr bundle"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=words):
            load_bundle(path)
    for name in ("os.mkdir", "torch.save", "torch.load", "torch.from_file", "torch.Tensor.apply_"):
        torch.save(
            stored | {"call": stored["call"] | {"function": name, "args": [str(sprung)]}}, path
        )
        with pytest.raises(ValueError, match="not one of torch's own numerical ops"):
            replay(load_bundle(path))
    path.write_bytes(whole[:-100])
    with pytest.raises(ValueError, match="truncated"):
        load_bundle(path)
    assert not sprung.exists()
