"""`pytest --torchseterr=raise`, the `torchseterr` ini option and `@pytest.mark.errstate(...)`.

pytest loads this wherever the package is installed, used or not. So it has to work with old
versions too: pluggy 1.0 has only the wrappers that are sent an outcome, `hookwrapper=True`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from ._accept import listener_for, seeing_every_fault, start_file, tidy, unused
from ._policy.grammar import parse

_HELP = "check torch calls for NaN, inf and overflow: a policy as in TORCHSETERR, such as raise"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--torchseterr", metavar="POLICY", help=_HELP)
    parser.addini("torchseterr", _HELP)
    parser.addoption(
        "--torchseterr-accept", metavar="FILE", help="add an entry for each fault seen"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "errstate(**settings): run under torchseterr.errstate")
    given = config.getoption("torchseterr")
    try:
        settings = parse(config.getini("torchseterr") if given is None else given, "torchseterr")
        accept = config.getoption("torchseterr_accept")
        accept = start_file(Path(accept)) if accept else None
        if "allow" in settings:  # so that a bad entry is named now, and a file is found from here
            from ._policy.allowlist import compile_rules

            settings["allow"] = [rule.text for rule in compile_rules(settings["allow"])]
    except (ValueError, OSError) as error:
        raise pytest.UsageError(str(error)) from None
    # A test may have turned warnings into errors, so they are logged.
    config.pluginmanager.register(
        _Checking(seeing_every_fault(settings, "log") if accept else settings, accept)
    )


class _Checking:
    """The option is the session's default. Each test has a scope inside its wider fixtures'."""

    def __init__(self, settings: dict[str, Any], accept: Path | None) -> None:
        self.settings, self.accept = settings, accept
        #: The entries that have allowed something, in any of xdist's workers.
        self.used: set[str] = set()
        self.session: ExitStack | None = None
        self.item: pytest.Item | None = None  # which has yet to get its scope
        self.sites: list[str] = []
        self.counts: Counter[str] = Counter()
        self.first_test: dict[str, str] = {}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self) -> Generator[None, Any, None]:
        if self.accept:  # what a module does at import is checked when the program runs
            self._start()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, None]:
        self.item = item if self.settings or item.get_closest_marker("errstate") else None
        if self.item and self.session is None:
            self._start()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        if fixturedef.scope == "function":
            self._enter()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        if not (self.settings or item.get_closest_marker("errstate")):
            yield
            return
        from . import errstate

        self._enter()
        outcome = None
        try:
            with errstate():  # so that what is still held fails the test
                outcome = yield
                outcome.get_result()
        except BaseException as error:
            if outcome is None:
                raise
            if not outcome.excinfo or outcome.excinfo[1] is not error:
                _fail(outcome, error)

    def pytest_unconfigure(self) -> None:
        if self.session:
            self.session.close()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        outcome = yield
        if self.sites and not outcome.excinfo:  # on the report, which also crosses xdist
            outcome.get_result().torchseterr, self.sites = self.sites, []
        if "allow" in self.settings and not outcome.excinfo:
            from ._policy.allowlist import USED

            outcome.get_result().torchseterr_used = sorted(USED - self.used)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.used.update(getattr(report, "torchseterr_used", ()))
        for site in getattr(report, "torchseterr", ()):
            self.counts[site] += 1
            self.first_test.setdefault(site, report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = unused(self.settings.get("allow", ()), self.used)
        if self.accept and not hasattr(terminalreporter.config, "workerinput"):
            lines.append(f"{self.accept} has {tidy(self.accept):,} entries")
        if self.counts or lines:
            terminalreporter.section("torchseterr")
        for site, count in self.counts.most_common():
            terminalreporter.line(f"{count:>5} x {site}, first in {self.first_test[site]}")
        for line in lines:
            terminalreporter.line(line)

    def _start(self) -> None:
        from . import Event, set_default
        from ._actions import LISTENERS
        from ._install.lifetime import restoring_default

        def listen(event: Event) -> None:
            self.sites.append(f"{event.location}: {event.headline}")

        self.session = ExitStack()
        for listener in (listen, *([listener_for(self.accept)] if self.accept else ())):
            LISTENERS.append(listener)
            self.session.callback(LISTENERS.remove, listener)
        self.session.enter_context(restoring_default())
        set_default(**self.settings)

    def _enter(self) -> None:
        item, self.item = self.item, None
        if item is None:
            return
        from . import errstate
        from ._install.lifetime import restoring_default

        stack = ExitStack()
        item.addfinalizer(stack.close)
        stack.enter_context(restoring_default())
        stack.enter_context(errstate())
        for mark in reversed(list(item.iter_markers("errstate"))):
            from_text = parse(",".join(mark.args), "pytest.mark.errstate")
            stack.enter_context(errstate(**from_text | dict(mark.kwargs)))


def _fail(outcome: Any, error: BaseException) -> None:
    """A wrapper that raised instead would keep the others, such as capture's, from finishing."""
    if hasattr(outcome, "force_exception"):
        outcome.force_exception(error)
    else:  # pluggy 1.0 has no public way
        outcome._excinfo = type(error), error, error.__traceback__
