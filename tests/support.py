"""What many tests share."""

import linecache
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest
import torch

from torchseterr import NumericalError, errstate


@contextmanager
def events(**settings):
    """Collects what would be reported, and lets the program go on."""
    found = []
    with errstate(**{"all": "call", **settings}, call=lambda kind, event: found.append(event)):
        yield found


def first_event(program, **settings):
    # The error is not kept: in torch 2.11 its traceback would keep a checkpoint's hooks in force.
    try:
        with errstate(**(settings or {"all": "raise"})):
            program()
    except NumericalError as error:
        return error.event
    pytest.fail("no fault was reported")


def source_of(event):
    return linecache.getline(event.filename, event.lineno).strip()


def is_here(event):
    """Whether the event points at a line that ends in `# here`."""
    return source_of(event).endswith("# here")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def random_states():
    device = torch.get_default_device()
    on_device = (
        [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    )
    return [torch.get_rng_state(), *on_device]


def assert_silent_and_unchanged(program, **settings):
    torch.manual_seed(0)
    expected, expected_random = program(), random_states()
    torch.manual_seed(0)
    with errstate(all="raise", **settings):
        actual = program()
    assert_identical(actual, expected)
    assert_identical(random_states(), expected_random)


def python(*arguments, cwd=None, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TORCHSETERR"} | variables
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=240
    )
    assert "an error in torchseterr itself" not in done.stderr, done.stderr
    return done


def write_script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path
