"""The categories of fault, the actions, and how keywords turn into one action per category."""

from collections.abc import Mapping
from typing import Literal, get_args

Action = Literal["ignore", "warn", "raise", "print", "call", "log", "debug"]
Category = Literal["divide", "over", "under", "invalid", "nan", "inf", "sparse", "precision"]

ACTIONS: tuple[Action, ...] = get_args(Action)
CATEGORIES: tuple[Category, ...] = get_args(Category)
OPT_IN = ("under", "precision")
#: The settings beside the actions, the handler and the allowlist.
SWITCHES = ("deferred", "skip", "lenient")
OPTIONS = (*SWITCHES, "every", "bundle")

KINDS = {
    "divide": "divide by zero",
    "over": "overflow",
    "under": "underflow",
    "invalid": "invalid value",
    "nan": "NaN",
    "inf": "infinity",
    "sparse": "broken sparse invariant",
    "precision": "precision loss",
}
_UMBRELLAS = {"invalid": "nan", "divide": "inf", "over": "inf"}


def require_category(name: object) -> None:
    if name not in CATEGORIES:
        raise ValueError(f"{name!r} is not a category; the categories are {', '.join(CATEGORIES)}")


def expand(keywords: Mapping[str, object]) -> dict[str, Action]:
    """The categories that `keywords` set: a keyword beats its umbrella, which beats `all`."""
    given: dict[str, Action] = {}
    for name, action in keywords.items():
        if name in ("allow", "call", *OPTIONS):
            raise TypeError(f"seterr takes only categories: give {name}= to errstate instead")
        if name != "all" and name not in CATEGORIES:
            raise TypeError(
                f"{name!r} is not a category; the categories are all, {', '.join(CATEGORIES)}"
            )
        if action is None:
            continue
        if not isinstance(action, str) or action not in ACTIONS:
            raise ValueError(
                f"{name}={action!r} is not an action; the actions are {', '.join(ACTIONS)}"
            )
        given[name] = action
    actions: dict[str, Action] = {}
    for category in CATEGORIES:
        chosen = given.get(category) or given.get(_UMBRELLAS.get(category, category))
        if not chosen and (category not in OPT_IN or given.get("all") == "ignore"):
            chosen = given.get("all")
        if chosen:
            actions[category] = chosen
    return actions


def covered_by(name: str) -> set[str]:
    """The category and those under its umbrella."""
    require_category(name)
    return set(expand({name: "raise"}))
