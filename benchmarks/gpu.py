"""Runs the device tests and the GPU benchmark, and prints a table to paste into a bug report.

python benchmarks/gpu.py [--device cuda|mps|simulated]

It takes eight minutes at most, works offline, and needs torch, transformers, accelerate and pytest.
torchseterr itself is taken from this checkout. Each part has a process and a time budget of its
own, so that a crash, a hang or a lack of memory costs only that part's remaining rows.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
#: Seconds in all, which leaves a few of the eight minutes for stopping the last part.
TOTAL_BUDGET = 470
#: Seconds for each part. The tests come last, and get all that is left.
BUDGETS = {"device": 60, "GPT-2": 100, "ResNet": 100, "tests": TOTAL_BUDGET}
SECONDS_OF_TIMING = {"real": 15, "simulated": 2}
MOST_FAILURES_NAMED = 40


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "mps", "simulated"], help="default: the GPU")
    parser.add_argument("--part", choices=BUDGETS, help=argparse.SUPPRESS)
    parser.add_argument("--records", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return work(options.part, options.device, options.records)

    start, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="torchseterr-gpu-"))
    device, rows, all_well = options.device, versions(), True
    for part, budget in BUDGETS.items():
        print(f"running: {part}", file=sys.stderr, flush=True)
        budget = min(budget, TOTAL_BUDGET - (time.monotonic() - start))
        records, trouble = run_part(part, device, budget, folder)
        if part == "device":
            if trouble:
                return f"{trouble}\nThe whole output is in {folder}"
            device = records.pop("option")
        rows |= summarise_tests(records) if part == "tests" else records
        if trouble:
            rows[f"{part}: unfinished"] = trouble
        all_well &= not trouble and "failed" not in records.values()
    rows["time taken"] = f"{time.monotonic() - start:.0f} s"
    print(markdown(rows))
    print(f"The whole output is in {folder}", file=sys.stderr)
    return 0 if all_well else 1


def run_part(part, device, budget, folder):
    """What the part recorded, and why it did not finish, if it did not."""
    log, records, trouble = folder / f"{part}.log", folder / f"{part}.jsonl", None
    records.touch()
    command = [sys.executable, __file__, f"--part={part}", f"--records={records}"]
    command += [f"--device={device}"] if device else []
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment(),
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        if status := process.wait(max(budget, 0)):
            last_lines = log.read_text(errors="replace").strip().splitlines()[-1:]
            trouble = f"exit status {status}: {''.join(last_lines)[:200]}"
    except subprocess.TimeoutExpired:
        trouble = f"stopped at its budget of {budget:.0f} s"
    finally:
        stop(process)
    return dict(map(json.loads, records.read_text().splitlines())), trouble


def environment():
    paths = [ROOT, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    ignored = ("TORCHSETERR", "PYTEST_ADDOPTS")
    return {name: value for name, value in os.environ.items() if name not in ignored} | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def stop(process):
    """Also the compiler processes that it has started, where the system can."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
    with suppress(subprocess.TimeoutExpired):  # a process may be stuck in the driver
        process.wait(2)


def versions():
    rows = {"torchseterr": "not a git checkout"}
    with suppress(OSError, subprocess.SubprocessError):
        describe = ["git", "-C", ROOT, "describe", "--always", "--dirty"]
        found = subprocess.run(describe, capture_output=True, text=True, check=True, timeout=5)
        rows["torchseterr"] = found.stdout.strip()
    rows["Python"] = f"{platform.python_version()} on {platform.platform()}"
    for package in ("torch", "transformers", "accelerate", "pytest"):
        rows[package] = "missing"
        with suppress(metadata.PackageNotFoundError):
            rows[package] = metadata.version(package)
    return rows


def summarise_tests(outcomes):
    counts = Counter(outcomes.values())
    kinds = ("passed", "failed", "skipped", "not run")
    rows = {"tests": ", ".join(f"{counts[kind]} {kind}" for kind in kinds)}
    cases = {}
    for test, outcome in outcomes.items():
        if outcome in ("failed", "running"):
            name, _, case = test.removeprefix("tests/").removesuffix("]").partition("[")
            cases.setdefault(f"{outcome}: `{name}`", []).append(case)
    for name, names in list(cases.items())[:MOST_FAILURES_NAMED]:
        rows[name] = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
    if len(cases) > MOST_FAILURES_NAMED:
        rows["failed besides"] = f"{len(cases) - MOST_FAILURES_NAMED} more test functions"
    return rows


def markdown(rows):
    lines = [("what", "result"), ("---", "---"), *rows.items()]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


# What follows runs in a part's own process, and only that imports torch.


def work(part, option, records):
    def record(name, value):
        """Written at once, so that it outlives a crash. A later value replaces an earlier one."""
        with records.open("a") as file:
            print(json.dumps([name, value]), file=file)

    if part == "tests":
        return run_tests(option, record)
    if part == "device":
        return describe_device(option, record)
    return benchmark(part, option, record)


def open_device(option):
    """Returns torch's name for the device."""
    import simulated_device
    import torch

    if option == "simulated":
        if reason := simulated_device.why_unavailable():
            sys.exit(reason)
        simulated_device.load()
        return simulated_device.NAME
    for name in [option] if option else ["cuda", "mps"]:
        if torch.get_device_module(name).is_available():
            return name
    sys.exit(f"torch finds no {option or 'GPU'} here; try --device simulated")


def describe_device(option, record):
    import torch

    device = open_device(option)
    record("option", option or device)
    if device == "cuda":
        card = torch.cuda.get_device_properties(0)
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        size = f"{card.total_memory / 2**30:.0f} GiB"
        record("device", f"{torch.cuda.device_count()} x {card.name}, {size}, {toolkit}")
    elif device == "mps":
        record("device", f"MPS, {memory_of(device) / 2**30:.0f} GiB")
    else:
        record("device", "simulated in host memory: its times say nothing about a GPU's")


def run_tests(option, record):
    import pytest

    class Outcomes:
        def pytest_collectreport(self, report):
            if report.failed:
                record(report.nodeid, "failed")

        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items):
            """Inductor's tests take longest, so they are the ones to miss if time runs out."""
            items.sort(key=lambda item: "inductor" in item.name)
            for item in items:
                record(item.nodeid, "not run")

        def pytest_runtest_logstart(self, nodeid):
            record(nodeid, "running")

        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                record(report.nodeid, report.outcome)

    # The project's own options ask for xdist.
    arguments = ["--override-ini=addopts=--import-mode=importlib", "-p", "no:cacheprovider"]
    arguments += ["--continue-on-collection-errors", "--tb=short", "--show-capture=no"]
    status = pytest.main([*arguments, f"--device={option}"], plugins=[Outcomes()])
    return 0 if status == pytest.ExitCode.TESTS_FAILED else status


def memory_of(device):
    import torch

    if device == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    return torch.mps.recommended_max_memory()


def build(model, device, simulated):
    """A title and the workload. On a card with less than 32 GiB, the batch is smaller."""
    import torch
    import workloads

    native = device != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    common = {"device": device, "autocast": torch.bfloat16 if native else None}
    precision = "bfloat16 autocast" if native else "float32"
    batch = 1 if simulated else max(1, min(8, memory_of(device) // 2**32))
    if model == "GPT-2":
        width, vocabulary, tokens = (64, 100, (2, 16)) if simulated else (768, 50257, (batch, 1024))
        title = f"12 layers of width {width}, {tokens[0]} x {tokens[1]} tokens, {precision}"
        return title, workloads.gpt(12, width, vocabulary, tokens, **common)
    depth, images = (18, (2, 3, 64, 64)) if simulated else (50, (16 * batch, 3, 224, 224))
    title = f"{depth} layers, {images[0]} images of {images[2]} x {images[3]}, {precision}"
    return title, workloads.resnet(depth, images, **common)


def benchmark(model, option, record):
    import peers
    import torch
    from timing import best_times

    from torchseterr import errstate, guard

    warnings.filterwarnings("ignore", category=UserWarning)
    torch.set_num_threads(1)
    device, simulated = open_device(option), option == "simulated"
    torch.manual_seed(0)
    title, workload = build(model, device, simulated)
    record(model, title)
    step = workload.step
    variants = {
        "unchecked": (nullcontext, step),
        "all=raise": (partial(errstate, all="raise"), step),
        "deferred": (partial(errstate, all="raise", deferred=True), step),
        "guard": (nullcontext, guard(workload.model, workload.optimizer)(step)),
        "hooks + detect_anomaly": (partial(peers.hooks_and_detect_anomaly, workload.model), step),
    }
    costs = {}
    for name, (scope, run) in list(variants.items()):
        try:
            with scope():
                run(), run()  # until the optimizer has its state and the caches are warm
                costs[name] = cost_of(run, option)
            record(f"{model}, {name}", costs[name])
        except Exception as error:  # the others are still worth timing, and the report needs it
            if name == "unchecked":
                raise
            record(f"{model}, {name}", "failed")
            record(f"{model}, {name}: error", repr(error)[:200])
            del variants[name]

    times = best_times(variants, SECONDS_OF_TIMING["simulated" if simulated else "real"], device)
    for name, seconds in times.items():
        ratio = f"time x {seconds / times['unchecked']:.2f}"
        speed = f"{seconds * 1e3:.1f} ms a step" if name == "unchecked" else ratio
        record(f"{model}, {name}", f"{speed}; {costs[name]}")


def cost_of(step, option):
    """What the device can tell about one step, besides its time."""
    import simulated_device
    import torch

    if option == "simulated":
        with simulated_device.counting() as counts:
            step()
        return f"{counts.waits:,} waits, {counts.launches:,} launches"
    if option == "mps":  # it keeps no peak, but its allocator holds on to what it has needed
        torch.mps.empty_cache()
        step()
        torch.mps.synchronize()
        return f"memory held {torch.mps.driver_allocated_memory() / 2**20:,.0f} MiB"
    torch.cuda.reset_peak_memory_stats()
    step()
    return f"peak memory {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB"


if __name__ == "__main__":
    sys.exit(main())
