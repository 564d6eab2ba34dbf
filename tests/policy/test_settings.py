import asyncio
import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchseterr import NumericalError, errstate, geterr, seterr
from torchseterr._policy.grammar import parse


def raising(**settings):
    with errstate(**settings):
        return {category for category, action in geterr().items() if action == "raise"}


def test_umbrellas():
    assert raising(all="raise") == {"divide", "over", "invalid", "nan", "inf", "sparse"}
    assert raising(nan="raise") == {"nan", "invalid"}
    assert raising(inf="raise", over="warn") == {"inf", "divide"}
    assert raising(all="raise", inf="warn", divide="raise") == {
        "divide",
        "invalid",
        "nan",
        "sparse",
    }
    with errstate(under="raise", precision="raise"):
        assert raising(all="warn") == {"under", "precision"}
        assert raising(all="ignore") == set()


@pytest.mark.parametrize("function", [seterr, errstate])
def test_a_mistake_lists_what_is_valid(function):
    with pytest.raises(
        ValueError, match="nan='RAISE' is not an action; the actions are ignore, warn"
    ):
        function(all="warn", nan="RAISE")
    with pytest.raises(
        TypeError, match="'overflow' is not a category; the categories are all, divide"
    ):
        function(all="warn", overflow="raise")


def test_one_errstate_can_be_entered_within_itself():
    scope = errstate(over="warn")
    with scope:
        with errstate(over="raise"), scope:
            assert geterr()["over"] == "warn"
        assert geterr()["over"] == "warn"


def test_a_decorated_generator_is_in_the_scope_only_while_it_runs():
    @errstate(over="raise")
    def generate():
        try:
            received = yield geterr()["over"]
            yield received
        except KeyError:
            yield "thrown " + geterr()["over"]
        return "done"

    generator = generate()
    assert inspect.isgeneratorfunction(generate)
    assert (next(generator), geterr()["over"]) == ("raise", "ignore")
    assert generator.send(7) == 7
    assert generator.throw(KeyError()) == "thrown raise"
    with pytest.raises(StopIteration, match="done"):
        next(generator)


def test_decorated_coroutines_and_async_generators():
    @errstate(divide="raise")
    async def divide():
        await asyncio.sleep(0)
        return torch.ones(1) / 0

    @errstate(divide="warn")
    async def generate():
        yield geterr()["divide"]

    async def main():
        with pytest.raises(NumericalError):
            await divide()
        return [(inside, geterr()["divide"]) async for inside in generate()]

    assert asyncio.run(main()) == [("warn", "ignore")]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("raise", {"all": "raise"}),
        (" 1 ", {"all": "raise"}),
        ("0", {}),
        ("", {}),
        ("Off", {}),
        (" NaN = Raise , INF=warn,", {"nan": "raise", "inf": "warn"}),
        (
            "warn,Allow=log,allow = Enc.*,DEFERRED",
            {"all": "warn", "allow": ["log", "Enc.*"], "deferred": True},
        ),
    ],
)
def test_the_text_form(text, settings):
    assert parse(text, "X") == settings


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rase", "cannot read 'rase'.*the actions are"),
        ("nan=rase", "'rase' is not an action"),
        ("nan", "'nan' needs an action"),
        ("overflow=raise", "'overflow=raise'.*the categories are"),
        ("nan=raise;inf=warn", "'raise;inf=warn' is not an action"),
        ("deferred", "checks nothing"),
        ("call", "needs a handler"),
    ],
)
def test_a_mistake_in_the_text_is_named(text, words):
    with pytest.raises(ValueError, match=f"^X: .*{words}"):
        parse(text, "X")


WORDS = st.sampled_from(
    ["nan", "ALL", "raise", "Warn", "allow", "deferred", "=", ",", " ", "1", "log"]
)


@given(st.lists(WORDS | st.text(max_size=3), max_size=7).map("".join))
def test_any_text_gives_a_policy_or_a_message(text):
    try:
        errstate(**parse(text, "TORCHSETERR"))
    except ValueError as error:
        quoted = str(error).split("'")[1:2]
        assert str(error).startswith(("TORCHSETERR: ", "allow entry"))
        assert quoted or '"' in str(error)
