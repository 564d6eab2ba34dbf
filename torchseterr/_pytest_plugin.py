"""`pytest --torchseterr=raise`, the `torchseterr` ini option and `@pytest.mark.errstate(...)`."""

from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from ._policy.grammar import parse

_SCOPES = pytest.StashKey[ExitStack]()
_SITES = pytest.StashKey[list[str]]()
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
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.counts: Counter[str] = Counter()
        self.first_test: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        marks = list(item.iter_markers("errstate"))
        if self.settings or marks:
            self._enter(item, marks)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if _SCOPES not in item.stash:
            return (yield)
        from . import errstate
        from ._policy.scopes import current

        with errstate(deferred=current().deferred):  # so that what is still held fails the test
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        with item.stash.get(_SCOPES, ExitStack()):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if sites := item.stash.get(_SITES, None):  # on the report, which also crosses xdist
            report.torchseterr, sites[:] = list(sites), []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for site in getattr(report, "torchseterr", ()):
            self.counts[site] += 1
            self.first_test.setdefault(site, report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.counts:
            terminalreporter.section("torchseterr")
        for site, count in self.counts.most_common():
            terminalreporter.line(f"{count:>5} x {site}, first in {self.first_test[site]}")

    def _enter(self, item: pytest.Item, marks: list[pytest.Mark]) -> None:
        from . import Event, errstate, set_default
        from ._actions import LISTENERS
        from ._intercept.install import restoring_default

        def listen(event: Event) -> None:
            sites.append(f"{event.location}: {event.headline}")

        sites = item.stash[_SITES] = []
        stack = item.stash[_SCOPES] = ExitStack()
        LISTENERS.append(listen)
        stack.callback(LISTENERS.remove, listen)
        stack.enter_context(restoring_default())
        set_default(**self.settings)  # for the threads that the test starts
        stack.enter_context(errstate(**self.settings))
        for mark in reversed(marks):
            from_text = parse(",".join(mark.args), "pytest.mark.errstate")
            stack.enter_context(errstate(**from_text | dict(mark.kwargs)))
