"""Writes a file whole or not at all, and clears away what killed writers have left.

A file is written under a hidden name and then renamed. Its writer holds a lock on it, which the
kernel drops however the process ends. A free lock proves a writer dead only on the writer's own
host, since many network file systems keep locks to each host. So the hidden name says which host
that is, and another host's file is removed only when nobody has written to it for a day.
"""

import os
import platform
import re
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_PARTIAL = re.compile(
    r"\..+\.torchseterr-(?P<host>[0-9a-f]{8})-[0-9a-f]{16}\.partial"
    r"|\.fault-\d{19}-step.+\.pt\.\d+\.partial"  # as torchseterr 0.1 names them
)
_ABANDONED_AFTER_SECONDS = 24 * 3600


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    _remove_abandoned(path.parent)
    partial, file = _create_partial(path)
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _create_partial(path: Path) -> tuple[Path, BinaryIO]:
    """Until it is locked, a new file looks abandoned. If it is removed just then, try again."""
    while True:
        writer = f"torchseterr-{_host()}-{os.urandom(8).hex()}"
        partial = path.with_name(f".{path.name[:48]}.{writer}.partial")
        file = partial.open("xb")
        with suppress(BlockingIOError):
            _lock(file)
            if partial.exists():
                return partial, file
        file.close()
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(".*.partial"):
        if match := _PARTIAL.fullmatch(partial.name):
            # It may be locked, gone already, or another user's.
            with suppress(OSError), partial.open("r+b") as file:
                is_dead = _lock(file) and match["host"] == _host()
                if is_dead or time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    if sys.platform == "win32":  # which removes no open file
                        file.close()
                    partial.unlink()


def _lock(file: BinaryIO) -> bool:
    """False if the file system has no locks. Raises `BlockingIOError` if the lock is taken."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _host() -> str:
    """The kernel that keeps our locks. Containers share one, and two hosts may share a name."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        name = os.fsencode(platform.node())
    return f"{zlib.crc32(name):08x}"
