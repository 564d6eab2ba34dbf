"""Runs a callback once a module is there, without paying for its import."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


class _Watcher:
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name, self.callback = name, callback
        self.searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    self.cancel()
                    self.callback()

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec

    def cancel(self) -> None:
        # A new list: an import further up the stack may be iterating over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def when_imported(name: str, callback: Callable[[], None]) -> Callable[[], None]:
    """Calls `callback` now or right after `name` is imported. Returns how to call that off."""
    watcher = _Watcher(name, callback)
    if name in sys.modules:
        callback()
    else:
        sys.meta_path = [watcher, *sys.meta_path]
    return watcher.cancel
