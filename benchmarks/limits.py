"""Prints what checking costs at the extremes: memory at a fault, and time as things grow.

python benchmarks/limits.py [--only NAME ...] [--scale FRACTION] [--list]

Each case runs in a process of its own, so a crash is a row. Peak memory is read from Linux's /proc.
"""

import argparse
import gc
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import best_times
from torch import nn

from torchseterr import errstate

#: At --scale 1: the elements of a large tensor, and the smaller size of what is timed twice.
ELEMENTS, TABLE_CELLS, GRAPH_NODES, TENSOR_ELEMENTS = 100_000_000, 2_000_000, 20_000, 2_000_000
COLUMNS = 1000
#: Freed memory goes back to the system at once, so that it cannot hide the next peak.
PLAIN_MALLOC = {"MALLOC_TRIM_THRESHOLD_": "131072", "MALLOC_MMAP_THRESHOLD_": "131072"}


def checking(found=None):
    found = [] if found is None else found
    return errstate(all="call", call=lambda kind, event: found.append(event.category))


# Each of these takes a large tensor of ones, which is the largest involved, and returns the call.


def spoiled(x, value):
    x.detach()[-1, 7] = value
    return x


def overflow(x):
    return spoiled(x, 200).exp


def overflow_in_place(x):
    return spoiled(x, 200).exp_


def cast_to_half(x):
    return spoiled(x, 1e6).half


def linear(x):
    hidden, weight = x.new_ones(len(x), 16), x.new_ones(COLUMNS, 16)
    return partial(F.linear, spoiled(hidden, 1e30), spoiled(weight, 1e30))


def softmax(x):
    x[-1] = -torch.inf
    return partial(x.softmax, -1)


def cross_entropy(x):
    return partial(F.cross_entropy, spoiled(x, torch.nan), torch.zeros(len(x), dtype=torch.long))


def all_nan(x):
    return partial(x.fill_(torch.nan).mul, 2)


def backward(x):
    spoiled(x, 0).requires_grad_()
    return lambda: x.sqrt().sum().backward()


def optimizer(x):
    adam = torch.optim.Adam([x.requires_grad_()])
    x.grad = torch.ones_like(x)
    adam.step()
    spoiled(x.grad, 1e30)
    return adam.step


def masked(x, value, reduce):
    mask = torch.arange(COLUMNS) % 2 == 1
    return lambda: reduce(x.masked_fill(mask, value) + 1, -1)


FAULTS = (overflow, overflow_in_place, cast_to_half, linear, softmax, cross_entropy, all_nan)
FAULTS += (backward, optimizer)
HEALTHY = {
    "+inf mask": (partial(masked, value=torch.inf, reduce=torch.amin), torch.float32),
    "-inf mask": (partial(masked, value=-torch.inf, reduce=torch.softmax), torch.float32),
    "in place": (lambda x: partial(x.mul_, 2), torch.float32),
    "uint8 add": (lambda x: partial(x.mul_(100).add, x), torch.uint8),
    "uint8 add, near the limit": (lambda x: partial(spoiled(x, 250).add, x.flip(0)), torch.uint8),
    "int64 multiply": (lambda x: partial(x.mul, x), torch.int64),
    "int64 cumsum": (lambda x: partial(x.cumsum, -1), torch.int64),
}


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peaks(build, dtype, scale):
    """The tensor's bytes, the call's peak unchecked and checked, and the categories reported."""

    def peak(rows, scope):
        call = build(torch.ones(rows, COLUMNS, dtype=dtype))
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        with scope:
            call()
        return resident("VmHWM") - before

    rows, found = max(2, int(ELEMENTS * scale) // COLUMNS), []
    peak(64, checking())  # imports and caches are not the call's
    plain, checked = peak(rows, nullcontext()), peak(rows, checking(found))
    return rows * COLUMNS * dtype.itemsize, plain, checked, ", ".join(dict.fromkeys(found))


def megabytes(*counts):
    return [f"{count / 1e6:,.0f}" for count in counts]


def memory_at_a_fault(build, dtype, scale):
    size, plain, checked, found = peaks(build, dtype, scale)
    return [*megabytes(size, plain, checked), f"{(checked - plain) / size:.2f}", found or "NOTHING"]


def memory_when_healthy(build, dtype, scale):
    """A call in place takes no memory, so its extra is set against the tensor that it writes."""
    size, plain, checked, found = peaks(build, dtype, scale)
    own = plain if plain > size / 10 else size
    return [*megabytes(size, plain, checked), f"{(checked - plain) / own:.2f}", found or "nothing"]


# Each of these takes a size and returns the step to time. They are built inside the scope.


def inf_table(cells):
    table = torch.full((max(2, cells // COLUMNS), COLUMNS), torch.inf)
    table[0, 0] = 0
    return table


def one_cell(cells):
    table = inf_table(cells)

    def step():
        table[1, 1] = 1 + torch.minimum(table[0, 0], table[1, 0])

    return step


def row_read(cells):
    table = inf_table(cells)
    return lambda: (table[torch.tensor([1])] + 1, table[0] + 1)


def one_row(cells):
    table = torch.zeros(max(2, cells // COLUMNS), COLUMNS)
    return table, torch.tensor([1]), torch.ones(1, COLUMNS)


def index_put(cells):
    table, row, values = one_row(cells)
    return lambda: table.index_put_((row,), values, accumulate=True)


def index_add(cells):
    table, row, values = one_row(cells)
    return lambda: table.index_add_(0, row, values)


def sparse_adam(cells):
    embedding = nn.Embedding(max(64, cells // 16), 16, sparse=True)
    adam, ids = torch.optim.SparseAdam(embedding.parameters()), torch.arange(64)

    def step():
        adam.zero_grad()
        embedding(ids).sum().backward()
        adam.step()

    return step


def chain(nodes):
    """Building the graph, its backward, and freeing it."""

    def step():
        x = torch.ones(4, requires_grad=True)
        for _ in range(nodes):
            x = x * 1.0
        x.sum().backward()

    return step


def one_overflow(elements):
    return overflow(torch.ones(max(2, elements // COLUMNS), COLUMNS))


GROWING = {
    "table: one cell of inf": (one_cell, TABLE_CELLS),
    "table: a row read from inf": (row_read, TABLE_CELLS),
    "table: one-row index_put_": (index_put, TABLE_CELLS),
    "table: one-row index_add_": (index_add, TABLE_CELLS),
    "table: SparseAdam": (sparse_adam, TABLE_CELLS),
    "graph: a chain": (chain, GRAPH_NODES),
    "tensor: one overflow": (one_overflow, TENSOR_ELEMENTS),
}


def growth(build, size, scale):
    def best(size, scope):
        with scope():
            step, times = build(size), []
            while len(times) < 2 or (sum(times) < 0.5 and len(times) < 200):
                start = time.process_time()
                step()
                times.append(time.process_time() - start)
        return min(times)

    size = max(1, int(size * scale))
    times = [best(n, scope) for n in (size, 10 * size) for scope in (nullcontext, checking)]
    ratios = times[2] / times[0], times[3] / times[1]
    return [f"{size:,}", *(f"{t * 1e3:,.3f}" for t in times), *(f"{r:.2f}" for r in ratios)]


def beside_a_marked_tensor(scale):
    from workloads import mlp  # it imports transformers, which no other case needs

    def with_a_mark():
        with checking():
            marked = torch.zeros(4).log().mul(0)
            yield marked

    step = mlp().step
    scopes = {"unchecked": nullcontext, "checked": checking, "marked": contextmanager(with_a_mark)}
    times = best_times({name: (scope, step) for name, scope in scopes.items()}, 5 * scale)
    plain, checked, marked = times.values()
    return [f"{plain * 1e3:.3f}", *(f"{r:.3f}" for r in (checked / plain, marked / plain))]


MEMORY = ["tensor MB", "plain MB", "checked MB", "extra", "reported"]
#: A title, the columns, and each case's name and measurement.
TABLES = [
    (
        "Peak memory at a fault; the extra is a multiple of the largest tensor",
        MEMORY,
        {
            f"fault: {build.__name__}, {name}": partial(
                memory_at_a_fault, build, getattr(torch, name)
            )
            for build in FAULTS
            for name in ("bfloat16", "float32")
        },
    ),
    (
        "Peak memory when healthy; the extra is a multiple of the call's own, or of its target",
        MEMORY,
        {f"healthy: {name}": partial(memory_when_healthy, *row) for name, row in HEALTHY.items()},
    ),
    (
        "Milliseconds at a size and at ten times that, and how many times longer the second takes",
        ["size", "plain", "checked", "plain 10x", "checked 10x", "plain grows", "checked grows"],
        {name: partial(growth, *row) for name, row in GROWING.items()},
    ),
    (
        "Time over unchecked, without and with one live tensor whose fault was reported",
        ["plain ms", "checked", "marked"],
        {"marks: mlp": beside_a_marked_tensor},
    ),
]


def in_its_own_process(name, columns, options):
    command = [sys.executable, __file__, "--case", name, "--scale", str(options.scale)]
    environment = {key: value for key, value in os.environ.items() if key != "TORCHSETERR"}
    environment |= PLAIN_MALLOC if columns is MEMORY else {}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=options.timeout
        )
    except subprocess.TimeoutExpired:
        return [f"FAILED: not done in {options.timeout:g} s"]
    if done.returncode < 0:
        return [f"FAILED: killed by {signal.Signals(-done.returncode).name}"]
    if done.returncode:
        return ["FAILED: " + "".join(done.stderr.strip().splitlines()[-1:])[:120]]
    return json.loads(done.stdout.splitlines()[-1])


def print_row(name, cells):
    print(f"  {name:36}" + "".join(f" {cell:>13}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="the cases whose names hold this text"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each case")
    parser.add_argument("--list", action="store_true", help="print the names and run nothing")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = {name: measure for _, _, table in TABLES for name, measure in table.items()}
    if options.case:
        torch.set_num_threads(1)
        print(json.dumps(cases[options.case](options.scale)))
        return
    chosen = [name for name in cases if any(text in name for text in options.only or [""])]
    if not chosen:
        parser.error("no case has such a name: see --list")
    for title, columns, table in TABLES:
        if names := [name for name in table if name in chosen]:
            print(title)
            print_row("", columns)
            for name in names:
                print_row(name, [] if options.list else in_its_own_process(name, columns, options))


if __name__ == "__main__":
    main()
