"""Prints checked time over unchecked time.

python benchmarks/run.py [core|peers|models|features|long_runs|scaling|startup ...] [--seconds N]
"""

import argparse
import gc
import io
import itertools
import logging
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import replace
from functools import partial

import peers
import torch
import workloads
from timing import best_times, print_ratios

from torchseterr import errstate, guard, nansafe, record

CORE = ("mlp", "gpt", "resnet", "decode")
RAISE = partial(errstate, all="raise")
DEFERRED = partial(errstate, all="raise", deferred=True)
LONG_RUN = partial(errstate, all="warn", deferred=True, skip=True, bundle="faults")


@contextmanager
def guarding(workload, steps):
    """A guard keeps the patches in while it exists, which would slow the unchecked step too."""
    steps.append(guarded(lambda: workload).step)
    steps[0]()
    yield
    steps.clear()
    gc.collect()
    with RAISE():  # whose end takes them out
        pass


def compare(title, workload, scopes, options, guarded=False):
    variants = {name: (scope, workload.step) for name, scope in {"": nullcontext, **scopes}.items()}
    if guarded and workload.optimizer:
        steps = []
        variants["guard"] = partial(guarding, workload, steps), lambda: steps[0]()
    print_ratios(title, best_times(variants, options.seconds))


def core(options):
    builders = {name: getattr(workloads, name) for name in CORE} | {
        "decode, 16 layers": partial(workloads.decode, 16)
    }
    for name, build in builders.items():
        if options.only in name:
            scopes = {
                "all=raise": RAISE,
                "deferred": DEFERRED,
                "the long-run line": LONG_RUN,
                "an empty mode": peers.EmptyMode,
            }
            compare(name, build(), scopes, options, guarded=True)


def peers_(options):
    for name in CORE:
        workload = getattr(workloads, name)()
        scopes = {
            "all=raise": RAISE,
            "detect_anomaly": peers.detect_anomaly,
            "hooks + detect_anomaly": partial(peers.hooks_and_detect_anomaly, workload.model),
            "DebugUnderflowOverflow": partial(peers.debug_underflow_overflow, workload.model),
            "sherlorch": peers.sherlorch_trace,
        }
        compare(name, workload, scopes, options)


def models(options):
    names = "vit lstm graph_network recommender masked_attention complex_filter sparse_product"
    builders = {name: getattr(workloads, name) for name in names.split()} | {
        "gpt, bfloat16 autocast": partial(workloads.gpt, autocast=torch.bfloat16),
        "mlp, float16 autocast": partial(workloads.mlp, width=256, autocast=torch.float16),
        "int64, 200,000 elements": workloads.integers,
        "int64, 100 elements": partial(workloads.integers, 100),
        "uint8, 200,000 elements": partial(workloads.integers, dtype=torch.uint8),
        "gpt, compiled": partial(workloads.gpt, compiled=True),
    }
    for name, build in builders.items():
        if options.only in name:
            compare(
                name, build(), {"all=raise": RAISE, "deferred": DEFERRED}, options, guarded=True
            )


@contextmanager
def quietly(action, **settings):
    with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        with errstate(all=action, call=lambda kind, event: None, **settings):
            yield


def features(options):
    scopes = {
        "all=ignore": partial(errstate, all="ignore"),
        "all=raise": RAISE,
        "1,000 allowlist entries": partial(RAISE, allow=[f"layer.{i}.*" for i in range(1000)]),
        "under": partial(errstate, under="call", call=lambda kind, event: None),
        "precision": partial(errstate, precision="call", call=lambda kind, event: None),
        "record": record,
        "record(ranges=True)": partial(record, ranges=True),
        "nansafe": nansafe,
    }
    for name in CORE:
        if options.only in name:
            compare(name, getattr(workloads, name)(), scopes, options)
    logging.getLogger("torchseterr").addHandler(logging.NullHandler())
    actions = {action: partial(quietly, action) for action in ("warn", "print", "log", "call")}
    compare("a fault at every step", workloads.faulting(), actions, options)


def long_runs(options):
    """Whole runs, so that the calls that are checked in full count too."""
    workload = workloads.gpt()
    scopes = {"": nullcontext, "precision, deferred": partial(DEFERRED, precision="raise")}
    totals = dict.fromkeys(scopes, 0.0)
    for _ in range(200):
        for name, scope in scopes.items():
            with scope():
                start = time.process_time()
                workload.step()
                totals[name] += (time.process_time() - start) / 200
    print_ratios("gpt, mean of 200 steps", totals)
    policies = {"": "", "the long-run line": "warn,deferred,skip,bundle=faults", "raise": "raise"}
    best = dict.fromkeys(policies, float("inf"))
    for _ in range(3):
        for name, policy in policies.items():
            command = [sys.executable, os.path.join(os.path.dirname(__file__), "trainer.py")]
            output = subprocess.check_output(command, env=os.environ | {"TORCHSETERR": policy})
            best[name] = min(best[name], float(output.split()[-1]))
    print_ratios("gpt under Trainer, through TORCHSETERR, mean of 100 steps", best)


def peak_memory(scope, build, steps=3):
    """Of a new model's first steps, so that the profiler knows every block that is freed."""
    gc.collect()  # or an earlier model would be freed inside the profile
    with torch.profiler.profile(profile_memory=True) as profile, scope():
        step = build().step
        for _ in range(steps):
            step()
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = held = 0
    for change in sorted(changes, key=lambda each: each.start_ns()):
        held += change.nbytes()
        peak = max(peak, held)
    return peak


def guarded(build):
    workload = build()
    return replace(workload, step=guard(workload.model, workload.optimizer)(workload.step))


def spoiled(build):
    """From the third step on, the first layer's gradient is NaN."""
    workload, calls = build(), itertools.count(1)
    first = next(each for each in workload.model.modules() if list(each.parameters(False)))
    first.register_forward_hook(lambda _, __, y: y + (y[:1] * 0 + (next(calls) < 3)).sqrt())
    return workload


def scaling(options):
    for depth, batch in ((20, 32), (200, 32), (20, 320), (20, 3200)):
        workload = workloads.mlp(depth=depth, batch=batch)
        compare(f"mlp, {depth} layers, batch {batch}", workload, {"all=raise": RAISE}, options)
    for name in ("gpt", "resnet"):
        build = getattr(workloads, name)
        plain = peak_memory(nullcontext, build)
        variants = {
            "all=raise": (RAISE, build),
            "deferred": (DEFERRED, build),
            "guard": (nullcontext, partial(guarded, build)),
            "deferred, with a replay of backward": (
                partial(quietly, "warn", deferred=True),
                partial(spoiled, build),
            ),
        }
        for label, variant in variants.items():
            print(f"{name}: peak memory, {label} {peak_memory(*variant) / plain:6.3f}")
    pair = [workloads.vit(), workloads.vit()]
    with ThreadPoolExecutor(2) as pool:

        def both(wrap):
            return lambda: [job.result() for job in [pool.submit(wrap(w.step)) for w in pair]]

        variants = {"": (nullcontext, both(lambda f: f)), "all=raise": (nullcontext, both(RAISE()))}
        print_ratios("vit in two threads", best_times(variants, options.seconds))


def startup(options):
    def enter():
        with errstate(all="raise"):
            pass

    times = best_times({"first": (nullcontext, enter), "nested": (RAISE, enter)}, 1)
    print(
        f"entering errstate: {times['first'] * 1e6:.0f} us, nested {times['nested'] * 1e6:.0f} us"
    )
    for name, variables in (("unset", {}), ("raise", {"TORCHSETERR": "raise"})):
        command = [sys.executable, "-c", _TIMED_IMPORT]
        runs = (subprocess.check_output(command, env=os.environ | variables) for _ in range(5))
        whole, ours = min(tuple(map(float, output.split())) for output in runs)
        print(
            f"import torch, TORCHSETERR {name}: {ours * 1e3:.1f} of {whole * 1e3:.0f} ms are ours"
        )


# torch runs our entry point last; here that step is taken by hand, to time it.
_TIMED_IMPORT = """
import os, time
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
start = time.perf_counter()
import torch
middle = time.perf_counter()
from torchseterr._autoload import load
load()
print(time.perf_counter() - start, time.perf_counter() - middle)
"""


SUITES = {
    f.__name__.strip("_"): f for f in (core, peers_, models, features, long_runs, scaling, startup)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="|".join(SUITES), default=["core", "peers"])
    parser.add_argument("--seconds", type=float, default=10, help="for each workload")
    parser.add_argument("--only", default="", help="part of a workload's name")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"no suite {', '.join(unknown)}; the suites are {', '.join(SUITES)}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", category=UserWarning)
    for suite in options.suites:
        SUITES[suite](options)
