"""`pytest --torchseterr=raise`, the `torchseterr` ini option and `@pytest.mark.errstate(...)`.

pytest loads this wherever the package is installed, used or not. So it has to work with old
versions too: pluggy 1.0 has only the wrappers that are sent an outcome, `hookwrapper=True`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from ._policy.grammar import parse

_HELP = "check torch calls for NaN, inf and overflow: a policy as in TORCHSETERR, such as raise"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--torchseterr", metavar="POLICY", help=_HELP)
    parser.addini("torchseterr", _HELP)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "errstate(**settings): run under torchseterr.errstate")
    given = config.getoption("torchseterr")
    try:
        settings = parse(config.getini("torchseterr") if given is None else given, "torchseterr")
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(_Checking(settings))


class _Checking:
    """The option is the session's default. Each test has a scope inside its wider fixtures'."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.session: ExitStack | None = None
        self.item: pytest.Item | None = None  # which has yet to get its scope
        self.sites: list[str] = []
        self.counts: Counter[str] = Counter()
        self.first_test: dict[str, str] = {}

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

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for site in getattr(report, "torchseterr", ()):
            self.counts[site] += 1
            self.first_test.setdefault(site, report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.counts:
            terminalreporter.section("torchseterr")
        for site, count in self.counts.most_common():
            terminalreporter.line(f"{count:>5} x {site}, first in {self.first_test[site]}")

    def _start(self) -> None:
        from . import Event, set_default
        from ._actions import LISTENERS
        from ._install.lifetime import restoring_default

        def listen(event: Event) -> None:
            self.sites.append(f"{event.location}: {event.headline}")

        self.session = ExitStack()
        LISTENERS.append(listen)
        self.session.callback(LISTENERS.remove, listen)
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
