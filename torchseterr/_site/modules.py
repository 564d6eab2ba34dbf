"""Finds the modules that are running, from the Python stack, with no hook on any of them."""

import sys
from types import FrameType
from weakref import WeakValueDictionary, ref

from torch.nn import Module

from .._torch_private import MODULE_CALL, MODULE_ENTRY

#: Innermost first. Weak, because autograd graphs keep chains and modules can keep graphs.
Chain = tuple["ref[Module]", ...]

_CACHE = "<torchseterr modules>"
_never_a_module: dict[int, object] = {}  # by id, as hashing code is slow; the value pins the id
_roots: WeakValueDictionary[int, Module] = WeakValueDictionary()


def running_modules(frame: FrameType | None) -> Chain:
    """Every module that is `self` in `frame` or in a frame that led to it."""
    found: list[ref[Module]] = []
    while frame is not None:
        code, back = frame.f_code, frame.f_back
        if code is MODULE_CALL:
            # Kept among the call's own variables, so each module call walks its callers once.
            # Those of `__call__` are few and all bound, which makes them far quicker to get.
            variables = (back if back and back.f_code is MODULE_ENTRY else frame).f_locals
            chain = variables.get(_CACHE)
            if chain is None:
                outer = running_modules(back and back.f_back)
                chain = variables[_CACHE] = (ref(variables["self"]), *outer)
                if not outer:
                    remember(variables["self"])
            return (*found, *chain) if found else chain
        if id(code) not in _never_a_module and (back is None or back.f_code is not MODULE_CALL):
            is_method = code.co_argcount and code.co_varnames[0] == "self"
            owner = local_variable(frame, "self") if is_method else None
            if isinstance(owner, Module):
                found.append(ref(owner))
                remember(owner)
            else:
                _never_a_module[id(code)] = code
        frame = back
    return tuple(found)


def local_variable(frame: FrameType, name: str) -> object:
    variables = frame.f_locals
    value = variables.get(name)
    # Before Python 3.13 this was a snapshot, which would keep the frame's tensors alive.
    # It is ours to empty unless the program holds it too, from `locals()`.
    if sys.version_info < (3, 13) and sys.getrefcount(variables) <= 3:
        variables.clear()
    return value


def remember(module: Module) -> None:
    if _roots.get(id(module)) is not module:
        _roots[id(module)] = module


def paths_in(root: Module) -> dict[int, str]:
    """The path of each module under `root`, by id, without `torch.compile`'s wrappers."""
    return {id(module): without_wrappers(path) for path, module in root.named_modules()}


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def owner_of_parameter(parameter: object) -> tuple[Chain, str] | None:
    """The modules around a parameter and its name, among the models that were seen to run."""
    best = None
    for root in list(_roots.values()):
        for name, candidate in root.named_parameters():
            if candidate is parameter and (best is None or len(name) > len(best[1])):
                best = root, name
    if best is None:
        return None
    root, name = best
    return chain_to(root, name.rpartition(".")[0]), without_wrappers(name)


def chain_to(root: Module, path: str) -> Chain:
    parts = path.split(".") if path else []
    return tuple(ref(root.get_submodule(".".join(parts[:n]))) for n in range(len(parts), -1, -1))
