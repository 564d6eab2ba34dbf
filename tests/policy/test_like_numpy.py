"""What numpy documents for its four functions, checked on both side by side."""

import asyncio
import io
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torchseterr

SHARED = ("divide", "over", "under", "invalid")


@pytest.fixture(params=["numpy", "torchseterr"])
def lib(request):
    module, array = (np, np.array) if request.param == "numpy" else (torchseterr, torch.tensor)
    with module.errstate(all="ignore", call=None):
        yield SimpleNamespace(
            seterr=module.seterr,
            geterr=lambda: {key: module.geterr()[key] for key in SHARED},
            errstate=module.errstate,
            seterrcall=module.seterrcall,
            geterrcall=module.geterrcall,
            divide=lambda: array([1.0]) / 0,
            divide_and_invalid=lambda: array([0.0, 1.0]) / 0,
        )


def test_seterr_returns_the_old_settings_which_restore_exactly(lib):
    lib.seterr(over="warn", under="print")
    before = lib.geterr()
    old = lib.seterr(all="raise")
    assert lib.geterr() != before
    lib.seterr(**old)
    assert lib.geterr() == before


def test_a_keyword_beats_all_and_none_changes_nothing(lib):
    lib.seterr("warn", "raise", None, "print")
    lib.seterr()
    assert lib.geterr() == {"divide": "raise", "over": "warn", "under": "print", "invalid": "warn"}


def test_a_bad_action_changes_nothing(lib):
    with pytest.raises(ValueError, match="rase"):
        lib.seterr(divide="warn", over="rase")
    assert set(lib.geterr().values()) == {"ignore"}


def test_raise_and_warn(lib):
    with (
        lib.errstate(divide="raise"),
        pytest.raises(FloatingPointError, match="^divide by zero encountered in"),
    ):
        lib.divide()
    with (
        lib.errstate(divide="warn"),
        pytest.warns(RuntimeWarning, match="^divide by zero encountered in") as caught,
    ):
        lib.divide()
    assert caught[0].filename == __file__


def test_print_goes_to_stderr(lib, capfd):
    with lib.errstate(divide="print"):
        lib.divide()
    assert "divide by zero encountered in" in capfd.readouterr().err


def test_call_gets_each_kind_in_order(lib):
    kinds = []

    def handler(kind, details):
        kinds.append(kind)

    assert lib.seterrcall(handler) is None
    assert lib.geterrcall() is handler
    with lib.errstate(all="call"):
        lib.divide_and_invalid()
    assert kinds == ["divide by zero", "invalid value"]


def test_call_without_a_handler_is_an_error(lib):
    with lib.errstate(all="call"), pytest.raises(NameError):
        lib.divide()


def test_log_writes_to_the_handler(lib):
    log = io.StringIO()
    with lib.errstate(all="log", call=log):
        lib.divide()
    assert "divide by zero encountered in" in log.getvalue()
    assert lib.geterrcall() is None


def test_a_handler_must_be_callable_or_writable(lib):
    with pytest.raises(TypeError):
        lib.seterrcall(3)


def test_errstate_undoes_seterr_also_after_an_exception(lib):
    with pytest.raises(KeyError), lib.errstate(over="warn"):
        lib.seterr(divide="raise")
        raise KeyError
    assert set(lib.geterr().values()) == {"ignore"}


def test_errstate_decorates(lib):
    decorated = lib.errstate(divide="raise")(lib.divide)
    for _ in range(2):
        with pytest.raises(FloatingPointError):
            decorated()
    lib.divide()


def test_settings_belong_to_the_thread(lib):
    seen = []
    lib.seterr(divide="raise")
    thread = threading.Thread(
        target=lambda: (seen.append(lib.geterr()["divide"]), lib.seterr(over="log"))
    )
    thread.start()
    thread.join()
    assert seen != ["raise"]
    assert lib.geterr()["over"] == "ignore"


def test_settings_belong_to_the_task(lib):
    async def task(action):
        with lib.errstate(divide=action):
            await asyncio.sleep(0)
            try:
                lib.divide()
            except FloatingPointError:
                return "raised"
            await asyncio.sleep(0)
            return lib.geterr()["divide"]

    async def main():
        return await asyncio.gather(task("ignore"), task("raise"), task("ignore"))

    assert asyncio.run(main()) == ["ignore", "raised", "ignore"]
