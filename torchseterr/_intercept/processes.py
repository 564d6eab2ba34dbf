"""Spawned processes start with the policy of the thread that made them. Forked ones just do."""

import multiprocessing
import pickle
from types import ModuleType
from typing import Any

import torch

from .._autoload import inherit
from .._policy.scopes import current
from .patches import Undo


class Inheritance:
    """Sits in the settings that multiprocessing pickles for each new process."""

    def __reduce__(self) -> Any:
        policy = current()
        handler = _pickled(policy.handler)
        # A handler that cannot travel cannot be called, and the worker must not fall silent.
        actions = {
            category: "warn" if action == "call" and not handler else action
            for category, action in policy.actions.items()
        }
        entries = ((_pickled(_portable(rule.entry)), rule.categories) for rule in policy.allow)
        allow = [(entry, categories) for entry, categories in entries if entry]
        return inherit, (actions, handler, allow, policy.deferred)


def _portable(entry: object) -> object:
    if isinstance(entry, torch.nn.Module):  # its copy in the child would be another instance
        return None
    return entry.__name__ if isinstance(entry, ModuleType) else entry


def _pickled(value: object) -> bytes | None:
    try:
        return None if value is None else pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None


def inheritance() -> Undo:
    def settings() -> dict[str, object]:
        return multiprocessing.current_process()._config  # type: ignore[attr-defined]

    settings()["torchseterr"] = Inheritance()
    return lambda: settings().pop("torchseterr", None)
