from types import SimpleNamespace

import pytest

from torchseterr._pytest_plugin import _fail

TESTS = """
    import pytest, torch, torchseterr
    from concurrent.futures import ThreadPoolExecutor

    def fault():
        return torch.zeros(1).log()

    @pytest.fixture
    def faulty():
        return fault()

    def test_leaks():
        torchseterr.seterr(all="ignore")
        torchseterr.set_default(all="ignore")

    def test_fault():
        fault()

    def test_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fault).result()

    def test_fixture(faulty):
        pass

    def test_swallows():
        try:
            torch.ones(1) / 0
        except Exception:
            pass

    @pytest.mark.errstate(divide="ignore")
    def test_excused(faulty):
        fault()

    @pytest.mark.errstate(over="raise")
    def test_marked():
        torch.tensor([99.0]).exp()
"""


def test_without_a_policy_only_markers_check(pytester):
    pytester.makepyfile(TESTS)
    pytester.runpytest_subprocess().assert_outcomes(passed=6, failed=1)


@pytest.mark.parametrize(
    "arguments", [["--torchseterr= Raise"], ["-o", "torchseterr=inf=raise", "-n1"]]
)
def test_a_policy_covers_tests_and_fixtures_and_is_summed_up(pytester, arguments):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess(*arguments)
    result.assert_outcomes(passed=3, failed=3, errors=1)
    result.stdout.fnmatch_lines(
        [
            "*3 x *.py:5: divide by zero*first in*test_fault",
            "*1 x *Tensor.div, first in*test_swallows",
        ]
    )


def test_a_wider_fixtures_settings_last_as_long_as_it_does(pytester):
    pytester.makepyfile("""
        import pytest, torch, torchseterr

        @pytest.fixture(scope="module", autouse=True)
        def lenient():
            with torchseterr.errstate(divide="ignore"):
                yield

        @pytest.mark.parametrize("number", range(2))
        def test(number):
            torch.zeros(1).log()
            assert torchseterr.geterr()["over"] == "raise"
    """)
    pytester.runpytest_subprocess("--torchseterr=raise").assert_outcomes(passed=2)


def test_unused_it_does_not_import_torch(pytester):
    pytester.makepyfile(
        "import sys\ndef test(): assert 'torchseterr._pytest_plugin' in sys.modules and 'torch' not in sys.modules"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_bad_policy_is_a_usage_error(pytester):
    result = pytester.runpytest_subprocess("--torchseterr=rase")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*cannot read 'rase'*"])


OLD_PYTEST = """
    import pytest

    mark = pytest.hookimpl

    def hookimpl(function=None, hookwrapper=False, optionalhook=False, tryfirst=False, trylast=False, specname=None):
        return mark(function, hookwrapper=hookwrapper, optionalhook=optionalhook, tryfirst=tryfirst, trylast=trylast, specname=specname)

    pytest.hookimpl = hookimpl
"""


def test_it_loads_with_the_hook_options_of_pluggy_1_0(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(old_pytest=OLD_PYTEST, test_nothing="def test(): pass")
    result = pytester.runpytest_subprocess("-p", "old_pytest", "-p", "torchseterr._pytest_plugin")
    result.assert_outcomes(passed=1)


def test_an_outcome_of_pluggy_1_0_can_be_made_to_fail():
    outcome, error = SimpleNamespace(_excinfo=None), ValueError()
    _fail(outcome, error)
    assert outcome._excinfo == (ValueError, error, None)


def test_a_fault_that_is_still_held_fails_its_own_test_and_other_wrappers_finish(pytester):
    (pytester.mkdir("site-packages") / "library.py").write_text("def ratio(x): return x / x")
    pytester.makeconftest("""
        import pytest

        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_runtest_call(item):
            yield
            open(item.name + ".finished", "w").close()
    """)
    pytester.makepyfile("""
        import sys, pytest, torch
        sys.path.append("site-packages")
        from library import ratio

        kept = []

        def test_held():
            kept.append(ratio(torch.zeros(1)))

        def test_skips():
            pytest.skip()

        def test_fails():
            assert 1 == 2

        def test_passes():
            pass
    """)
    result = pytester.runpytest_subprocess("--torchseterr=raise")
    result.assert_outcomes(passed=1, skipped=1, failed=2, warnings=0)
    result.stdout.fnmatch_lines(["FAILED *test_held*", "FAILED *test_fails*"])
    result.stdout.fnmatch_lines(["*NumericalError: invalid value*", "*assert 1 == 2"])
    assert len(list(pytester.path.glob("*.finished"))) == 4
