"""The command line: `torchseterr run` and `torchseterr replay`."""

import argparse
import os
import runpy
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import TracebackType

from ._accept import listener_for, seeing_every_fault, start_file, tidy, unused
from ._autoload import load
from ._policy.grammar import as_text, parse
from ._record.formats import format_of
from ._when_imported import when_imported


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="torchseterr", description="Names where a NaN, an infinity or an overflow was born."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a program with checking on", allow_abbrev=False)
    run.add_argument("--policy", default="raise", help="as in TORCHSETERR (default: raise)")
    run.add_argument("--report", type=Path, metavar="FILE", help="write events to .html or .json")
    run.add_argument("--ranges", action="store_true", help="add each module's range to the report")
    run.add_argument("--accept", type=Path, metavar="FILE", help="add an entry for each fault seen")
    run.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    replay = commands.add_parser("replay", help="run a bundle's failing call again")
    replay.add_argument("file", type=Path)
    options = parser.parse_args()
    if options.command == "replay":
        return _replay(options.file)
    try:
        argv = _checked_command(options)
    except (ValueError, OSError) as error:
        run.error(str(error))
    return _run(argv, options)


def _checked_command(options: argparse.Namespace) -> list[str]:
    """Whatever is wrong should be said now, and not after the program has run for an hour."""
    settings = parse(options.policy, "--policy")
    argv = (options.module or []) + options.script
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if not argv:
        raise ValueError("give a script, or a module with -m")
    if options.module is None and not os.path.exists(argv[0]):
        raise ValueError(f"there is no script {argv[0]}")
    if options.ranges and not options.report:
        raise ValueError("--ranges needs --report")
    if options.report:
        format_of(options.report)
        options.report = _for_this_rank(options.report.expanduser().absolute())
        _require_writable(options.report)
    if options.accept:
        options.accept = start_file(options.accept)
        options.policy = as_text(seeing_every_fault(settings, "warn"))
    return argv


def _for_this_rank(path: Path) -> Path:
    rank = os.environ.get("RANK", "") if os.environ.get("WORLD_SIZE", "1") != "1" else ""
    return path.with_stem(f"{path.stem}-rank{rank}") if rank.isdecimal() else path


def _require_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error}") from None


def _run(argv: list[str], options: argparse.Namespace) -> int:
    os.environ["TORCHSETERR"] = options.policy  # for child processes too
    endings: list[Callable[[], None]] = []
    # Not before the program imports torch: it may have variables to set first.
    when_imported("torch", lambda: endings.append(_start(options)))
    sys.argv = argv
    try:
        try:
            _execute(argv[0], is_module=options.module is not None)
        finally:
            if install := sys.modules.get("torchseterr._install.lifetime"):
                install.report_held()
    except Exception as error:
        sys.excepthook(type(error), error.with_traceback(_own_part(error)), error.__traceback__)
        return 1
    finally:
        if options.report:
            import_module("torch")
        for end in endings:
            end()
    return 0


def _start(options: argparse.Namespace) -> Callable[[], None]:
    """Turns checking on. Returns what to do when the program has ended."""
    load()
    from ._actions import LISTENERS
    from ._policy.allowlist import USED
    from ._policy.scopes import DEFAULT
    from ._record.recording import ProcessRecording

    entries = [rule.text for rule in DEFAULT.policy.allow]
    recording = ProcessRecording(options.ranges) if options.report else None
    if options.accept:
        LISTENERS.append(listener_for(options.accept))

    def end() -> None:
        if recording:
            recording.save(options.report)
        if options.accept:
            print(
                f"torchseterr: {options.accept} has {tidy(options.accept):,} entries",
                file=sys.stderr,
            )
        for line in unused(entries, USED):
            print(line, file=sys.stderr)

    return end


def _execute(target: str, *, is_module: bool) -> None:
    if is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        runpy.run_path(target, run_name="__main__")


def _own_part(error: Exception) -> TracebackType | None:
    """The traceback as Python would show it, without our frames and runpy's on top."""
    entry = error.__traceback__
    while entry and (
        entry.tb_frame.f_globals is globals() or entry.tb_frame.f_globals is vars(runpy)
    ):
        entry = entry.tb_next
    return entry


def _replay(path: Path) -> int:
    import_module("torch")
    from ._bundle.file import BundleError, load_bundle
    from ._reproduce import replay

    try:
        bundle = load_bundle(path)
        event = replay(bundle)
    except (BundleError, OSError) as error:
        print(f"torchseterr: {error}", file=sys.stderr)
        return 2
    print(bundle.event)
    if event:
        print(f"\nThe fault recurs: {event.headline}")
    elif bundle.call:
        print("\nThe fault does not recur.")
    else:
        print("\nNo single call is to blame, so there is none to run again.")
    return 0 if event else 1


if __name__ == "__main__":
    sys.exit(main())
