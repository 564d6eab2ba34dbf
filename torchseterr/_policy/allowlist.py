"""Entries of the allowlist, each compiled to a test of a call and its site."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from .._categories import CATEGORIES, covered_by
from .._ops.names import canonical, is_torch_function, key_of
from .._site.site import Site

Entries = Iterable[Any] | Mapping[Any, str | Iterable[str]]
_Test = Callable[[str, Site], bool]

_FORMS = (
    "a torch function or its name, an nn.Module or its class, a glob over module paths, "
    "'file.py:line', or a Python package"
)


@dataclass(frozen=True)
class Rule:
    entry: Any
    categories: frozenset[str]
    matches: _Test


def compile_rules(entries: Entries | None) -> tuple[Rule, ...]:
    if entries is None:
        return ()
    if isinstance(entries, Mapping):
        return tuple(Rule(e, _categories(e, names), _test(e)) for e, names in entries.items())
    if isinstance(entries, str | torch.nn.Module) or not isinstance(entries, Iterable):
        entries = [entries]
    return tuple(Rule(entry, frozenset(CATEGORIES), _test(entry)) for entry in entries)


def as_entries(rules: Iterable[Rule]) -> list[Any] | dict[Any, tuple[str, ...]]:
    """The inverse of `compile_rules`: a list, unless an entry allows only some categories."""
    merged: dict[Any, set[str]] = {}
    for rule in rules:
        merged.setdefault(rule.entry, set()).update(rule.categories)
    if all(len(names) == len(CATEGORIES) for names in merged.values()):
        return list(merged)
    return {entry: tuple(c for c in CATEGORIES if c in names) for entry, names in merged.items()}


def _categories(entry: object, names: str | Iterable[str]) -> frozenset[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if not listed:
        raise ValueError(f"allow entry {entry!r} lists no category, so it can match nothing")
    if "all" in listed:
        return frozenset(CATEGORIES)
    return frozenset().union(*map(covered_by, listed))


def _test(entry: object) -> _Test:
    if isinstance(entry, str):
        return _text_test(entry.strip())
    if isinstance(entry, torch.nn.Module):
        return lambda op, site: any(module is entry for module in site.modules)
    if isinstance(entry, type) and issubclass(entry, torch.nn.Module):
        return lambda op, site: any(isinstance(module, entry) for module in site.modules)
    if isinstance(entry, ModuleType):
        return _package_test(entry)
    if is_torch_function(entry):
        key = key_of(entry)
        return lambda op, site: op == key
    raise TypeError(f"allow entry {entry!r} can match nothing; an entry is {_FORMS}")


def _text_test(text: str) -> _Test:
    if line := re.fullmatch(r"(.+?)\s*:\s*([1-9][0-9]*)", text):
        return _line_test(line[1], int(line[2]))
    if not text or text.endswith(".py") or re.search(r"[:/\\,()]|\.\.|^\.|\.$", text):
        raise ValueError(f"allow entry {text!r} can match nothing; an entry is {_FORMS}")
    if text.startswith(("torch.", "Tensor.")):
        try:
            return _test(reduce(getattr, text.removeprefix("torch.").split("."), torch))
        except AttributeError:
            raise ValueError(f"allow entry {text!r} can match nothing in torch") from None
    # A bare word may name a function, a module or a package: it stands for each.
    key = canonical(text.lower().removeprefix("f."))
    tests: list[_Test] = [
        lambda op, site: op == key,
        lambda op, site: any(fnmatchcase(path, text) for path in site.enclosing_paths),
    ]
    if folders := _package_folders(text):
        tests.append(_prefix_test(folders))
    return lambda op, site: any(test(op, site) for test in tests)


def _line_test(filename: str, lineno: int) -> _Test:
    wanted = os.path.normpath(filename)

    def same_file(name: str) -> bool:
        return name == filename or (os.sep + os.path.abspath(name)).endswith(os.sep + wanted)

    return lambda op, site: any(f.lineno == lineno and same_file(f.filename) for f in site.frames)


def _package_test(package: ModuleType) -> _Test:
    places = [os.path.join(folder, "") for folder in getattr(package, "__path__", ())]
    if not places and not getattr(package, "__file__", None):
        raise ValueError(f"allow entry {package!r} has no Python source, so it can match nothing")
    return _prefix_test(places or [str(package.__file__)])


def _package_folders(name: str) -> list[str]:
    """Where the package `name` lies, found without importing it."""
    top, *rest = name.split(".")
    try:
        spec = find_spec(top) if top.isidentifier() else None
    except ValueError:  # an imported module with no spec, such as __main__
        return []
    if spec is None:
        return []
    if spec.submodule_search_locations is None:
        return [spec.origin] if spec.has_location and spec.origin and not rest else []
    stems = [os.path.join(folder, *rest) for folder in spec.submodule_search_locations]
    return [stem + ending for stem in stems for ending in (os.sep, ".py")]


def _prefix_test(places: list[str]) -> _Test:
    prefixes = tuple(places)
    return lambda op, site: any(f.filename.startswith(prefixes) for f in site.responsible_frames)
