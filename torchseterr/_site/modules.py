"""Finds the modules that are running, from the Python stack, with no hook on any of them."""

import inspect
import sys
import traceback
from collections.abc import Callable
from functools import partial
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType
from typing import TypeVar, cast
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._torch_private import COMPILED_CHILD, MODULE_CALL, MODULE_ENTRY, is_transformed, storage_key

#: Innermost first. Weak, because autograd graphs keep chains and modules can keep graphs.
Chain = tuple["ref[Module]", ...]

_T = TypeVar("_T")
#: Before Python 3.13, `f_locals` is a copy of a frame's variables, which stays with the frame.
_SNAPSHOTS = sys.version_info < (3, 13)
_CACHE = "<torchseterr modules>"
#: For a method of a class that is no module: its code, which pins the id, and that class.
_plain_methods: dict[int, tuple[CodeType, "ref[type]"]] = {}
_roots: dict[int, "ref[Module]"] = {}


def running_modules(frame: FrameType | None, methods: bool = True) -> Chain:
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
                outer = running_modules(back and back.f_back, methods)
                chain = variables[_CACHE] = (ref(variables["self"]), *outer)
                if not outer:
                    remember(variables["self"])
            return (*found, *chain) if found else chain
        if code.co_argcount and code.co_varnames[0] == "self":
            if methods and (back is None or back.f_code is not MODULE_CALL):
                if (owner := _module_of_method(frame)) is not None:
                    found.append(ref(owner))
                    remember(owner)
        elif not code.co_flags & CO_OPTIMIZED and _SNAPSHOTS:
            # `exec`, `eval` or a debugger's prompt. It may be working on its caller's snapshot,
            # and to read that again would undo its assignments.
            methods = False
        elif code is START_OF_REPLAY:
            break
        frame = back
    return tuple(found)


def _module_of_method(frame: FrameType) -> Module | None:
    code = frame.f_code
    if (known := _plain_methods.get(id(code))) and (home := known[1]()):
        if home is Tensor or not type.__subclasses__(home):  # of which one could be a module
            return None
    owner = _self_in(frame)
    kind = type(owner)
    if issubclass(kind, Module):
        return cast(Module, owner)
    kind = Tensor if issubclass(kind, Tensor) else kind
    if getattr(vars(kind).get(code.co_name), "__code__", None) is code:
        _plain_methods[id(code)] = code, ref(kind)
    return None


def _self_in(frame: FrameType) -> object:
    variables = frame.f_locals
    owner = variables.get("self")
    # The snapshot that we have just caused would keep the method's tensors alive after it has let
    # go of them. Python fills these entries in again whenever the program asks for them. What
    # `exec` has added stays, and so does a snapshot that the program or a debugger is holding.
    if _SNAPSHOTS and frame.f_trace is None and sys.getrefcount(variables) <= 3:
        for name in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            variables.pop(name, None)
    return owner


def start_of_replay(function: Callable[[], _T]) -> _T:
    """Marks the stack: what lies outside this frame is no part of a replayed call's site."""
    return function()


START_OF_REPLAY = start_of_replay.__code__


def remember(module: Module) -> None:
    if (known := _roots.get(key := id(module))) is None or known() is not module:
        _roots[key] = ref(module, partial(_roots.pop, key))


def known_models() -> list[Module]:
    """The outermost modules that were seen to run, oldest first."""
    return [root for link in list(_roots.values()) if (root := link()) is not None]


def paths_in(root: Module) -> dict[int, str]:
    """The path of each module under `root`, by id, without `torch.compile`'s wrappers."""
    return {id(module): without_wrappers(path) for path, module in root.named_modules()}


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != COMPILED_CHILD)


def owner_of_parameter(parameter: object) -> tuple[Chain, str] | None:
    """The modules around a parameter and its name, among the models that were seen to run."""
    best = None
    for root in known_models():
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


def is_in_a_module_call() -> bool:
    return bool(running_modules(sys._getframe(), methods=False))


def is_kept_by(module: Module, tensor: Tensor) -> bool:
    """Whether the tensor is, or views, one of the module's own parameters or buffers."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return any(offset_in(each, tensor) is not None for each in own)


def offset_in(holder: Tensor, tensor: Tensor) -> int | None:
    """If `tensor` starts inside `holder`'s memory, how many bytes in."""
    if (
        type(holder) not in (Tensor, Parameter)
        or holder.layout is not torch.strided
        or holder.is_nested
    ):
        return None
    if storage_key(holder) != storage_key(tensor) or not holder.numel():
        return None
    offset = tensor.storage_offset() * tensor.itemsize - holder.storage_offset() * holder.itemsize
    return int(offset) if 0 <= offset < holder.nbytes else None


def path_of_parameter(tensor: Tensor) -> str | None:
    """The path of the parameter that the tensor is or views, in the models seen to run."""
    named = (each for root in known_models() for each in root.named_parameters())
    paths = [
        without_wrappers(name)
        for name, each in named
        if not is_transformed(each) and offset_in(each, tensor) is not None
    ]
    return max(paths, key=len, default=None)


def outermost_call() -> tuple[Module, dict[str, object]] | None:
    """The outermost module that is being called, and its arguments by name."""
    frames = [
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is MODULE_CALL
    ]
    for frame in reversed(frames):
        module, args, kwargs = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        if len(names) >= len(args) or frame is frames[0]:  # or else it is a wrapper, such as DDP
            names += [f"args[{position}]" for position in range(len(names), len(args))]
            return module, dict(zip(names, args, strict=False), **kwargs)
    return None
