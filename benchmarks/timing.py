"""Times variants of one step side by side: interleaved runs, best of N."""

import gc
import time

import torch


def best_times(variants, seconds, device="cpu"):
    """`variants` maps a name to `(scope, step)`; `scope()` is entered outside the timing."""
    clock = time.process_time if device == "cpu" else time.perf_counter

    def run(scope, step, repeats):
        with scope():
            step()  # the first step in a scope warms caches that the others have cooled
            best = float("inf")
            for _ in range(repeats):
                wait(device)
                start = clock()
                step()
                wait(device)
                best = min(best, clock() - start)
            return best

    warm = {name: run(*variant, 2) for name, variant in variants.items()}
    repeats = max(2, min(50, int(0.02 / min(warm.values()))))
    best = dict.fromkeys(variants, float("inf"))
    deadline, rounds = time.monotonic() + seconds, 0
    while rounds < 3 or time.monotonic() < deadline:
        gc.collect()
        for name, variant in variants.items():
            best[name] = min(best[name], run(*variant, repeats))
        rounds += 1
    return best


def wait(device):
    if device != "cpu":
        torch.accelerator.synchronize()


def print_ratios(title, times):
    (_, base), *others = times.items()
    print(f"{title} (unchecked: {base * 1e3:.3g} ms)")
    for name, seconds in others:
        print(f"  {name:34} {seconds / base:6.3f}", flush=True)
