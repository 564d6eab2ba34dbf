"""Compiles the C++ in this folder, once for each state of the sources and of torch."""

import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock  # torch depends on it

#: torch's C++ interface for backends changes from one release to the next.
SUPPORTED_TORCH = "2.13"

_SOURCES = Path(__file__).parent
_CACHE = _SOURCES.parent.parent / "build" / "simulated_device"
_TORCH = Path(torch.__file__).parent
_COMPILER = os.environ.get("CXX", "g++")
# The work is done by torch's own kernels, so optimising this code would only slow the build.
_FLAGS = ["-std=c++20", "-O0", "-shared", "-fPIC", "-isystem", str(_TORCH / "include")]
_LINKED = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]


def why_unavailable() -> str | None:
    """The reason why the device cannot be built here. If there is none, the build has to work."""
    if not torch.__version__.startswith(f"{SUPPORTED_TORCH}."):
        return (
            f"the simulated device is written for torch {SUPPORTED_TORCH}, not {torch.__version__}"
        )
    if sys.platform != "linux":
        return "the simulated device is built on Linux only"
    if not shutil.which(_COMPILER):
        return f"the simulated device needs a C++ compiler, and {_COMPILER} was not found"
    return None


def libraries() -> list[Path]:
    """The compiled kernels and autocast lists, which are built side by side if need be."""
    _CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        kernels = pool.submit(_library, _SOURCES / "kernels.cpp", *sorted(_SOURCES.glob("*.h")))
        autocast = pool.submit(_library, _SOURCES / "autocast.cpp")
    return [kernels.result(), autocast.result()]


def _library(source: Path, *headers: Path) -> Path:
    inputs = [torch.__version__, _COMPILER, *_FLAGS, *map(Path.read_text, (source, *headers))]
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    library = _CACHE / f"{source.stem}-{digest}.so"
    with FileLock(_CACHE / f"{source.stem}.lock"):  # one process builds, and the others wait
        if not library.exists():
            unfinished = library.with_suffix(".unfinished")  # in case the build is interrupted
            command = [_COMPILER, *_FLAGS, source, "-o", unfinished, *_LINKED]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"{source.name} does not compile:\n{result.stderr}")
            unfinished.replace(library)
    return library
