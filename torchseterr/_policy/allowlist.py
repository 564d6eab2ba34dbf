"""Entries of the allowlist, each compiled to a test of a call and its site."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .._categories import CATEGORIES, covered_by
from .._ops.names import canonical, is_torch_function, key_of
from .._site.owners import Owner
from .._site.site import Frame, Site
from .._site.source import function_at, ignored_at, project_path

Entries = Iterable[Any] | Mapping[Any, str | Iterable[str]]
_Test = Callable[[str, Site], bool]

_FORMS = (
    "a torch function or its name, an nn.Module or its class, a glob over module paths, "
    "'file.py:line', 'in file.py:function', 'op in file.py:function', a Python package, or '@file'"
)


@dataclass(frozen=True)
class Rule:
    entry: object
    categories: frozenset[str]
    matches: _Test

    @property
    def text(self) -> str:
        names = [] if len(self.categories) == len(CATEGORIES) else sorted(self.categories)
        return f"{self.entry} [{'+'.join(names)}]" if names else str(self.entry)


#: The texts of the rules that have allowed something in this process.
USED: set[str] = set()


def allows(rules: Iterable[Rule], category: str, op: str, site: Site) -> bool:
    matching = [rule for rule in rules if category in rule.categories and rule.matches(op, site)]
    USED.update(rule.text for rule in matching if isinstance(rule.entry, str))
    return bool(matching) or any(
        _is_ignored(category, frame)
        for frame in site.responsible_frames
        if frame.owner is not Owner.PLUMBING
    )


def _is_ignored(category: str, frame: Frame) -> bool:
    """By a comment in the source. A name there that is no category ignores nothing."""
    names = ignored_at(frame.filename, frame.lineno)
    return "all" in names or any(
        category in covered_by(name) for name in names if name in CATEGORIES
    )


def entry_for(category: str, op: str, site: Site) -> str:
    """The entry for one category of one op in one function. Moving lines does not outdate it."""
    filename, lineno, _ = site.line
    return f"{op} in {project_path(filename)}:{function_at(filename, lineno)} [{category}]"


def compile_rules(entries: Entries | None) -> tuple[Rule, ...]:
    if entries is None:
        return ()
    if isinstance(entries, Mapping):
        return tuple(
            rule for e, names in entries.items() for rule in _rules(e, _categories(e, names))
        )
    if isinstance(entries, str | torch.nn.Module) or not isinstance(entries, Iterable):
        entries = [entries]
    return tuple(rule for entry in entries for rule in _rules(entry, frozenset(CATEGORIES)))


def _rules(entry: object, categories: frozenset[str]) -> list[Rule]:
    if not isinstance(entry, str):
        return [Rule(entry, categories, _test(entry))]
    if entry.strip().startswith("@"):
        return _rules_in(Path(entry.strip()[1:].strip()).expanduser(), categories)
    # In a glob, brackets hold characters, and there is no space before them.
    if (match := re.fullmatch(r"(.*?\S)(\s*)\[([^\]]*)\]\s*", entry)) and (
        names := re.findall(r"[^\s,+]+", match[3].lower())
    ):
        if match[2] or all(name in (*CATEGORIES, "all") for name in names):
            entry, categories = (
                match[1].strip(),
                categories & _named(entry, names, exactly=" in " in entry),
            )
    return [Rule(entry, categories, _test(entry))]


def _named(entry: str, names: list[str], *, exactly: bool) -> frozenset[str]:
    """In an entry for one op in one function, `nan` and `inf` are no umbrellas."""
    categories = _categories(entry, names)
    return frozenset(names) if exactly and "all" not in names else categories


def _rules_in(path: Path, categories: frozenset[str]) -> list[Rule]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"the allowlist {path} cannot be read: {error}") from None
    rules = []
    for lineno, line in enumerate(lines, 1):
        try:
            if (text := without_comment(line)).startswith("@"):
                raise ValueError("one file cannot name another")
            rules += _rules(text, categories) if text else []
        except ValueError as error:
            raise ValueError(f"{path}, line {lineno}: {error}") from None
    return rules


def without_comment(line: str) -> str:
    return re.sub(r"(^|\s)#.*", "", line).strip()


def as_entries(rules: Iterable[Rule]) -> list[object] | dict[object, tuple[str, ...]]:
    """The inverse of `compile_rules`: a list, unless an entry allows only some categories."""
    merged: dict[object, set[str]] = {}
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
    if place := re.fullmatch(r"(?:([\w. ]+?)\s+)??in\s+(.+?)\s*:\s*([^\W\d][\w.]*|<module>)", text):
        return _function_test(*place.groups())
    if kind := re.fullmatch(r"class\s+(\w+)", text):
        return lambda op, site: any(
            cls.__name__ == kind[1] for m in site.modules for cls in type(m).__mro__
        )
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


def _function_test(key: str | None, filename: str, function: str) -> _Test:
    """With an op, that op in the function itself. Without, all that it does and calls."""
    wanted = filename.replace("\\", "/").removeprefix("./")

    def is_there(frame: Frame) -> bool:
        same_file = wanted in (
            project_path(frame.filename),
            Path(frame.filename).absolute().as_posix(),
        )
        return same_file and function_at(frame.filename, frame.lineno) == function

    if key is None:
        return lambda op, site: any(map(is_there, site.frames))
    keys = (key, canonical(key.rpartition(".")[2].lower()))
    return lambda op, site: op in keys and is_there(site.line)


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
