import pytest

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
