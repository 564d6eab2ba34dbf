"""The line and module of each node of a graph that Dynamo has captured."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import ref

from torch import fx
from torch.nn import Module

from .._torch_private import compiled_original
from .modules import Chain, chain_to, known_models
from .site import Frame, Site


class NodePlace(NamedTuple):
    frames: list[Frame]
    #: The module that the compiled code knew by a name, and the path from it to the node's own.
    anchor: "ref[Module] | None"
    path: str
    anchor_type: str = ""

    def site(self, outside: Site) -> Site:
        return Site([*self.frames, *outside.frames], (*self._chain(outside), *outside.chain))

    def _chain(self, outside: Site) -> Chain:
        anchor = self.anchor() if self.anchor else None
        # Compiled code is shared by the instances of a class, so the running one comes first.
        running = [compiled_original(module) for module in outside.modules[:1]]
        if running and (anchor is None or type(running[0]) is type(anchor)):
            anchor = running[0]
        elif anchor is None:
            anchor = next(
                (m for m in reversed(known_models()) if type(m).__qualname__ == self.anchor_type),
                None,
            )
        try:
            return () if anchor is None else chain_to(anchor, self.path)
        except AttributeError:
            return ()


def place_of(node: fx.Node, scopes: Mapping[str, Mapping[str, Any]]) -> NodePlace:
    """`scopes` are the compiled frame's variables, under Dynamo's names `L` and `G`."""
    lines = re.findall(r'File "(.+)", line (\d+), in (.+)', node.meta.get("stack_trace") or "")
    frames = [Frame(filename, int(lineno), name) for filename, lineno, name in reversed(lines)]
    for source, _ in reversed(node.meta.get("nn_module_stack", {}).values()):
        modules = [each for each in _objects_along(source, scopes) if isinstance(each, Module)]
        if modules:
            paths = {id(module): path for path, module in modules[0].named_modules()}
            return NodePlace(
                frames,
                ref(modules[0]),
                paths.get(id(modules[-1]), ""),
                type(modules[0]).__qualname__,
            )
    return NodePlace(frames, None, "")


def _objects_along(source: str, scopes: Mapping[str, Mapping[str, Any]]) -> list[object]:
    """For `L['self'].layers.0`: `self`, its `layers` and their first."""
    found: list[Any] = [scopes.get(source[0], {})]
    for name, key, index in re.findall(r"\.([^.\[]+)|\['([^']+)'\]|\[(\d+)\]", source):
        try:
            found.append(getattr(found[-1], name) if name else found[-1][key or int(index)])
        except (AttributeError, LookupError, TypeError):
            break
    return found
