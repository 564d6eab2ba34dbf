import enum
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter, OrderedDict, UserDict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import assert_identical, first_event, python
from training import Run, batch

from torchseterr import Event, NumericalError, _atomic, guard, load_bundle, record
from torchseterr._bundle.file import save_bundle
from torchseterr._core.steps import Batch
from torchseterr._core.streams import Streams
from torchseterr._reproduce import replay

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


def written(folder, *args):
    event = Event("nan", "torch.add", "forward", "train.py", 1)
    with mock.patch("os.fsync"), mock.patch.object(Streams, "stored", return_value={}):
        note = save_bundle(folder, event, None, Batch(args, {}, Streams([])), updated=False, keep=1)
    assert note.startswith("saved as "), note
    return Path(note.removeprefix("saved as "))


def reloaded(folder, value):
    return load_bundle(written(folder, value)).args[0]


@pytest.mark.parametrize("checksums", [True, False])
def test_a_flipped_bit_in_a_tensor_is_refused(tmp_path, checksums):
    x = torch.tensor([1.0, 2.0, 3.0])
    torch.serialization.set_crc32_options(checksums)
    try:
        path = written(tmp_path, x)
        assert torch.serialization.get_crc32_options() is checksums
    finally:
        torch.serialization.set_crc32_options(True)
    raw = bytearray(path.read_bytes())
    raw[raw.index(x.numpy().tobytes())] ^= 1
    path.write_bytes(raw)
    with pytest.raises(ValueError, match="is damaged: its part 'archive/data/0'"):
        load_bundle(path)


def test_no_flipped_bit_loads_as_something_else(tmp_path):
    """Each bit of the tensor's entry in the archive's directory, and a sample of all others."""
    x = torch.tensor([1.5, 2.5, 3.5])
    path = written(tmp_path, x)
    whole, expected = path.read_bytes(), replace(load_bundle(path), args=())
    name = whole.rindex(b"archive/data/0")
    sample = random.Random(0).sample(range(8 * len(whole)), 500)
    for bit in [*range(8 * (name - 46), 8 * name), *sample]:
        raw = bytearray(whole)
        raw[bit // 8] ^= 1 << bit % 8
        path.write_bytes(raw)
        try:
            bundle = load_bundle(path)
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            assert bundle.args[0].equal(x) and replace(bundle, args=()) == expected, bit


def test_the_programs_settings_for_loading_do_not_matter(tmp_path):
    with torch.utils.serialization.config.patch("load.mmap", True):
        assert reloaded(tmp_path, 3) == 3


TAG = "__torchseterr__"
HUGE = st.builds(
    lambda a, b, c: a * 2**b + c,
    st.sampled_from([-1, 1]),
    st.integers(2030, 2050),
    st.integers(-1, 1),
)
KEYS = st.recursive(
    st.one_of(
        st.sampled_from([None, True, b"", "", "\ud800", TAG, "value", "array", ..., torch.int4]),
        st.integers(),
        HUGE,
        st.floats(allow_nan=False),
        st.complex_numbers(allow_nan=False),
        st.text(max_size=3),
        st.binary(max_size=3),
    ),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)
DTYPES = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
ARRAYS = arrays.arrays(
    DTYPES | arrays.array_dtypes(max_size=2),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=2),
)
BATCHES = st.recursive(
    KEYS | ARRAYS | st.sets(KEYS, max_size=3) | st.binary(max_size=2).map(bytearray),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(deque),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(Counter),
        st.builds(slice, inner, inner),
    ),
    max_leaves=6,
)


def spelled_out(value):
    """Equal only for the same types and contents."""
    if isinstance(value, numpy.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, slice):
        return slice, spelled_out([value.start, value.stop, value.step])
    if isinstance(value, dict):
        return type(value), spelled_out(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return type(value), list(map(spelled_out, value))
    return type(value), value


@settings(max_examples=200)
@given(BATCHES)
def test_plain_data_comes_back_as_it_was(tmp_path_factory, value):
    folder = tmp_path_factory.getbasetemp() / "batches"
    assert spelled_out(reloaded(folder, value)) == spelled_out(value)


class Level(enum.IntEnum):
    HIGH = 2


class Word(str):
    def __str__(self):
        return "something else"


class Unreadable(UserDict):
    def __getitem__(self, key):
        raise OSError("the file is closed")


@dataclass(frozen=True)
class Key:
    name: str


def containing_itself():
    batch = {"x": 1, "all": []}
    batch["all"].append(batch)
    return batch


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b"", b""),
        (Counter(numpy.array([3, 3, 4])), Counter({3: 2, 4: 1})),
        (Counter(a=numpy.int64(1)), Counter(a=1)),
        ({TAG: "array", "value": 1}, {TAG: "array", "value": 1}),
        (Counter({TAG: "array"}), Counter({TAG: "array"})),
        (OrderedDict({(1, b""): 2}), {(1, b""): 2}),
        ([Level.HIGH, Word("a"), numpy.str_("b"), numpy.bytes_(b"")], [2, "a", "b", b""]),
        ({Level.HIGH: 1, Word(TAG): 2}, {2: 1, TAG: 2}),
        (numpy.longdouble(1) / 3, numpy.longdouble(1) / 3),
        (numpy.datetime64("2020-01-01"), numpy.datetime64("2020-01-01")),
        (numpy.arange(6).reshape(2, 3).T[::-1], numpy.array([[2, 5], [1, 4], [0, 3]])),
        (numpy.ma.array([1, 2], mask=[0, 1]), numpy.array([1, 2])),
        (containing_itself(), {"x": 1, "all": ["<dict, not saved>"]}),
        ([Unreadable(a=1), 2], ["<Unreadable, not saved>", 2]),
        ({Key("a"): 1, Key("b"): 2}, {"<key 0, not saved>": 1, "<key 1, not saved>": 2}),
        ({object(): 1, object(): 2}, {"<object, not saved>": 1, "<key 1, not saved>": 2}),
        ({Key("a")}, {"<key 0, not saved>"}),
        (iter([1]), "<list_iterator, not saved>"),
    ],
)
def test_an_odd_batch_loads_as_the_nearest_plain_one(tmp_path, value, expected):
    assert spelled_out(reloaded(tmp_path, value)) == spelled_out(expected)


def test_an_array_of_objects_keeps_its_shape(tmp_path):
    array = numpy.array([[[1, 2], b""], [None, "a"]], dtype=object)
    assert reloaded(tmp_path, array).tolist() == array.tolist()


def test_a_batch_of_any_depth_loads_and_what_is_shared_stays_so(tmp_path):
    deep = [torch.ones(1)]
    for _ in range(5000):
        deep = [deep, deep]
    first, second = reloaded(tmp_path, deep)
    assert first is second


class Subclass(torch.Tensor):
    pass


def freed():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    return tensor


TENSORS = {
    "subclass": lambda x: x.as_subclass(Subclass),
    "parameter": torch.nn.Parameter,
    "sparse": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "mkldnn": lambda x: x.to_mkldnn() if torch.backends.mkldnn.is_available() else x,
    "quantized": lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8),
    "float8": lambda x: x.to(torch.float8_e5m2),
    "uint16": lambda x: x.to(torch.uint16),
    "conjugate": lambda x: x.cfloat().conj(),
    "inference": torch.inference_mode()(lambda x: x.clone()),
}


@pytest.mark.parametrize("name", TENSORS)
def test_any_tensor_keeps_its_numbers(tmp_path, name):
    x = torch.tensor([[1.0, 2.0], [0.0, 4.0]])
    tensor = TENSORS[name](x.clone())
    tensor.source = object()
    loaded = reloaded(tmp_path, tensor)
    assert loaded.dtype is tensor.dtype
    assert (
        loaded.dequantize() if loaded.is_quantized else loaded.to_dense()
    ).tolist() == x.tolist()


def test_tensors_that_torch_cannot_save_or_load_spoil_nothing_else(tmp_path):
    dtypes = sorted(
        {each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str
    )
    tensors = [torch.empty(2, dtype=each) for each in dtypes if "torch.q" not in str(each)]
    tensors += [
        torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        torch.ones(2, device="meta"),
        torch.nn.UninitializedParameter(),
        freed(),
    ]
    loaded, loaded_dtypes = load_bundle(written(tmp_path, tensors, dtypes)).args
    assert (len(loaded), loaded_dtypes) == (len(tensors), dtypes)


def test_guard_saves_an_odd_batch(tmp_path):
    with pytest.raises(NumericalError):
        guard(bundle=tmp_path)(lambda x, *rest: x / x)(torch.zeros(1), b"", Counter(numpy.ones(2)))
    assert load_bundle(next(tmp_path.iterdir())).args[1:] == (b"", Counter({1.0: 2}))


WRITER = """
import runpy, sys
from pathlib import Path

with runpy.run_path(sys.argv[1])["writing"](Path(sys.argv[2])) as file:
    file.write(b"whole")
    print(flush=True)
    sys.stdin.readline()
"""
needs_locks = pytest.mark.skipif(sys.platform == "win32", reason="needs flock")


def writer_in_mid_write(path):
    command = [sys.executable, "-c", WRITER, _atomic.__file__, path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def left_by_a_kill(folder):
    with writer_in_mid_write(folder / "killed.pt") as process:
        process.send_signal(signal.SIGKILL)
    (partial,) = folder.glob(".killed.pt.*.partial")
    return partial


def make_old(path):
    os.utime(path, (time.time() - 2 * 24 * 3600,) * 2)


@needs_locks
def test_a_killed_writers_file_is_removed_and_a_live_ones_is_not(tmp_path):
    with writer_in_mid_write(tmp_path / "live.pt") as live:
        (stalled,) = tmp_path.iterdir()
        make_old(stalled)
        left_by_a_kill(tmp_path)
        path = written(tmp_path)
        assert set(tmp_path.iterdir()) == {stalled, path}
    assert live.returncode == 0
    assert (tmp_path / "live.pt").read_bytes() == b"whole"


@needs_locks
@pytest.mark.parametrize(
    "doubt",
    [
        lambda: mock.patch.object(_atomic, "_host", return_value="0" * 8),
        lambda: mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "no locks")),
    ],
    ids=["another host", "no locks"],
)
def test_a_file_whose_writer_may_live_is_removed_only_when_old(tmp_path, doubt):
    partial = left_by_a_kill(tmp_path)
    with doubt():
        written(tmp_path)
        assert partial.exists()
        make_old(partial)
        written(tmp_path)
    assert not partial.exists()


def test_the_first_releases_partial_files_are_removed_and_other_programs_are_not(tmp_path):
    ours = tmp_path / f".fault-{time.time_ns()}-step3-rank1.pt.123.partial"
    theirs = tmp_path / ".weights.pt.123.partial"
    for each in (ours, theirs):
        each.touch()
        make_old(each)
    path = written(tmp_path)
    assert set(tmp_path.iterdir()) == {theirs, path}


def test_writers_that_share_a_folder_all_finish(tmp_path):
    def write(number):
        with _atomic.writing(tmp_path / f"{number % 4}.json") as file:
            file.write(b"whole")

    with mock.patch("os.fsync"), ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(400)))
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"whole"] * 4


VERSION_1 = Path(__file__).parents[1] / "stored" / "version-1"


@pytest.mark.parametrize("name", ["bundle.pt", "bundle-without-checksums.pt"])
def test_a_bundle_of_version_1_opens_whole(name):
    bundle, stored = load_bundle(VERSION_1 / name), torch.load(VERSION_1 / name)
    assert stored["version"] == 1
    assert {key: asdict(bundle.event)[key] for key in stored["event"]} == stored["event"]
    assert (bundle.step, bundle.updated, bundle.event.location) == (2, False, "train.py:28")
    assert replay(bundle).op == bundle.event.op == "torch.Tensor.div"

    (sample,), extras = bundle.args, bundle.kwargs["extras"]
    assert_identical(sample.x, torch.tensor([[0.0, 2.0]]))
    assert extras.pop("array").tolist() == [1, 2]
    assert extras.pop("pair").second == 2
    assert extras == {
        "index": (..., slice(1, 3)),
        "counts": Counter(a=2),
        "name": b"a",
        "layout": torch.strided,
        "dtype": torch.complex64,
        "other": "<object, not saved>",
    }

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])
    bundle.restore(model, optimizer, scheduler)
    assert_identical(dict(model.state_dict()), stored["state"][0][1])
    assert optimizer.state[model.weight]["step"] == 1
    assert (scheduler.last_epoch, scheduler.milestones) == (1, Counter([5]))
    assert_identical(torch.get_rng_state(), stored["random"]["torch"])


def test_a_damaged_bundle_of_version_1_is_refused(tmp_path):
    path = shutil.copyfile(VERSION_1 / "bundle.pt", tmp_path / "bundle.pt")
    with zipfile.ZipFile(path) as archive:
        numbers = archive.read("archive/data/0")
    raw = bytearray(path.read_bytes())
    raw[raw.index(numbers) + 9] ^= 4
    path.write_bytes(raw)
    with pytest.raises(ValueError, match="is damaged"):
        load_bundle(path)


def keys_of(value, path=()):
    if isinstance(value, dict):
        return {
            key for name in value for key in {(*path, name), *keys_of(value[name], (*path, name))}
        }
    return (
        {key for item in value for key in keys_of(item, path)} if isinstance(value, list) else set()
    )


def test_a_record_of_version_1_opens_and_a_new_one_has_all_its_keys(tmp_path):
    old = json.loads((VERSION_1 / "record.json").read_text())
    (event,) = map(Event.from_dict, old["events"])
    assert str(event).startswith("divide by zero encountered in torch.Tensor.div")
    again = json.loads(json.dumps(asdict(event)))
    assert {key: again[key] for key in old["events"][0]} == old["events"][0]

    with record(ranges=True) as recording:
        torch.nn.Linear(2, 1)(torch.ones(2)) / torch.zeros(1)
    recording.save(tmp_path / "record.json")
    assert keys_of(old) <= keys_of(json.loads((tmp_path / "record.json").read_text()))
