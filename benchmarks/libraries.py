"""Prints which tests of other libraries pass unchecked and fail under `--torchseterr=raise`.

pip install pytest kornia==0.10.0 torchmetrics==1.9.0 torch_geometric==2.8.1 einops==0.8.2
python benchmarks/libraries.py [--only NAME ...] [--policy POLICY]

The tests are those that each wheel carries, which for most libraries are the doctests. They run
twice, in one process at a time, with the same seed and with no network. A test that newly fails is
not always a false alarm, because some make a NaN on purpose, so read its headline. The exit status
is 1 if checking broke a test in any way other than a report, or if something went unchecked.
"""

import argparse
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest

DOCTESTS = ["--doctest-modules", "-o", "doctest_optionflags=NORMALIZE_WHITESPACE", "--pyargs"]
#: The field of each library, and the arguments with which pytest finds its tests.
LIBRARIES = {
    "kornia": ("vision", [*DOCTESTS, "kornia"]),
    "torchmetrics": ("metrics", [*DOCTESTS, "torchmetrics"]),
    "torch_geometric": ("graphs", [*DOCTESTS, "torch_geometric.utils", "torch_geometric.nn"]),
    "einops": ("tensor notation", ["--pyargs", "einops.tests", "-k", "not compile"]),
}
#: Doctests that fetch weights would fail anyway, but only after slow retries.
DOWNLOADS = re.compile(
    "pretrained|download|http|hub|from_name|from_config|Builder|DeDoDe|DeFMO|DISK|EdgeDetect"
    "|FaceDetector|HardNet|KeyNet|LightGlue|LoFTR|Matcher|MKD|Prompter|SOLD2|Stitcher"
)
SEED = 42  # More of torchmetrics' doctests pass with this seed than with 0.
TIME_LIMIT = 300


class Recorder:
    """This pytest plugin gives each test the same start, and keeps how it ended."""

    def __init__(self):
        self.passed, self.failed = [], {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        import numpy
        import torch

        for seed in random.seed, numpy.random.seed, torch.manual_seed:
            seed(SEED)
        if doctest := getattr(item, "dtest", None):
            if any(DOWNLOADS.search(example.source) for example in doctest.examples):
                pytest.skip("needs the network")
            package = doctest.name.partition(".")[0]  # The wheels lack the conftest that adds it.
            for name, module in ("torch", torch), ("np", numpy), (package, sys.modules[package]):
                doctest.globs.setdefault(name, module)

    def pytest_runtest_makereport(self, item, call):
        name = item.name if hasattr(item, "dtest") else item.nodeid
        if call.excinfo:
            error = call.excinfo.value  # A doctest wraps its errors.
            error = getattr(error, "failures", [error])[0]
            error = getattr(error, "exc_info", (None, error))[1]
            headline = " ".join(" ".join(str(error).splitlines()[:2]).split())
            self.failed.setdefault(name, (type(error).__name__, headline[:150]))
        elif call.when == "call":
            self.passed.append(name)


def refuse(*args, **kwargs):
    raise OSError("this benchmark runs without the network")


def run_here(library, policy, path):
    socket.socket.connect = socket.getaddrinfo = refuse
    recorder = Recorder()
    options = ["-q", "--tb=no", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    if policy:
        options.append(f"--torchseterr={policy}")
    pytest.main([*options, *LIBRARIES[library][1]], plugins=[recorder])
    from torchseterr._actions import UNCHECKED

    passed = [name for name in recorder.passed if name not in recorder.failed]
    Path(path).write_text(json.dumps([passed, recorder.failed, UNCHECKED]))


def run(library, policy=""):
    """Returns the tests that passed, the errors of the others, and what went unchecked."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "EINOPS_TEST_BACKENDS": "torch,numpy"}
    environment.pop("TORCHSETERR", None)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes.json")
        command = [sys.executable, Path(__file__).resolve(), "--child", library, policy, path]
        child = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT
        )
        outcomes = json.loads(path.read_text()) if path.exists() else [[], {}, {}]
    if not (outcomes[0] or outcomes[1]):
        sys.exit(f"No test of {library} ran:\n{child.stdout[-2000:]}{child.stderr[-2000:]}")
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--policy", default="raise", help="the value of --torchseterr")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return run_here(*arguments.child)

    print("| library | version | field | pass unchecked | reported | broken | went unchecked |")
    print("|---|---|---|---|---|---|---|")
    details, status = [], 0
    for library in arguments.only:
        field = LIBRARIES[library][0]
        try:
            release = version(library)
        except PackageNotFoundError:
            print(f"| {library} | not installed | {field} | | | | |")
            continue
        before = run(library)[0]
        after, errors, unchecked = run(library, arguments.policy)
        new = {
            name: errors.get(name, ("Missing", "it did not run"))
            for name in sorted(set(before) - set(after))
        }
        broken = sum(kind != "NumericalError" for kind, _ in new.values())
        row = library, release, field, len(before), len(new) - broken, broken, len(unchecked)
        print("|", " | ".join(map(str, row)), "|", flush=True)
        details += [f"{name}\n    {kind}: {headline}" for name, (kind, headline) in new.items()]
        details += [f"{what} went unchecked:\n{trace}" for what, trace in unchecked.items()]
        status |= bool(broken or unchecked)
    print("", *details, sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
