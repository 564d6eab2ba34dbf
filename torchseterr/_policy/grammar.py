"""The text form of a policy, as in `TORCHSETERR=nan=raise,inf=warn,allow=log,deferred,every=50`."""

import re
from typing import Any

from .._categories import ACTIONS, CATEGORIES, OPTIONS, SWITCHES

_SWITCH = dict.fromkeys(("1", "true", "on", "yes"), True)
_SWITCH |= dict.fromkeys(("0", "false", "off", "no"), False)


def parse(text: str, source: str) -> dict[str, Any]:
    """Keywords for `set_default` or `errstate`; none for "off". Errors name `source`."""
    settings: dict[str, Any] = {}
    for item in filter(None, map(str.strip, re.split(r",(?![^\[]*\])", text))):
        key, equals, value = (part.strip() for part in item.partition("="))
        key, word = key.lower(), value.lower()
        if not equals and key in ACTIONS:
            settings["all"] = key
        elif not equals and key in _SWITCH:
            settings |= {"all": "raise"} if _SWITCH[key] else {}
        elif key in SWITCHES and (not equals or word in _SWITCH):
            settings[key] = _SWITCH.get(word, True)
        elif key == "every" and value.isdecimal() and int(value):
            settings[key] = int(value)
        elif key == "bundle" and value:
            settings[key] = value
        elif key == "allow" and value:
            settings.setdefault("allow", []).append(value)
        elif (key == "all" or key in CATEGORIES) and word in ACTIONS:
            settings[key] = word
        else:
            raise ValueError(f"{source}: {_complaint(item, key, value)}")
    if settings and not settings.keys() - {"allow", *OPTIONS}:
        if settings.get("skip"):
            return settings | {"all": "warn"}
        raise ValueError(f"{source}: {text.strip()!r} checks nothing; add an action, such as raise")
    if "call" in settings.values():
        raise ValueError(f"{source}: 'call' needs a handler, which only a program can give")
    return settings


def _complaint(item: str, key: str, value: str) -> str:
    actions = f"the actions are {', '.join(ACTIONS)}"
    if key == "all" or key in CATEGORIES:
        wrong = f"{value!r} is not an action" if value else f"{item!r} needs an action"
        return f"{wrong}; {actions}"
    if key == "every":
        return f"every needs a positive whole number, as in every=100, not {item!r}"
    if key == "bundle":
        return f"bundle needs a folder, as in bundle=faults, not {item!r}"
    return (
        f"cannot read {item!r}. Separate with commas any of: ACTION, CATEGORY=ACTION, allow=ENTRY, "
        f"deferred, every=N, skip, bundle=DIR, lenient; {actions}; "
        f"the categories are all, {', '.join(CATEGORIES)}"
    )


def as_text(settings: dict[str, Any]) -> str:
    """The inverse of `parse`."""
    pairs = (
        (key, each)
        for key, value in settings.items()
        for each in (value if key == "allow" else [value])
    )
    return ",".join(f"{key}={value}" for key, value in pairs)
