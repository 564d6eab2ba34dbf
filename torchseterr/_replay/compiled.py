"""A compiled graph is one call. A check inside it would change fusion, and so the results."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from .. import _torch_private as private
from .._actions import contained, paused, report
from .._core.graph import NOTE, Note, metadata_of
from .._core.steps import MOMENTS
from .._core.unwritten import UNWRITTEN
from .._forward.mode import Checker, present_checker, with_checker
from .._ops.arguments import tensors_in
from .._ops.names import namespace
from .._ops.table import Kind, Op
from .._policy.scopes import current
from .._policy.settings import Policy
from .._site.graphs import NodePlace, place_of
from .._site.site import here
from .._site.tracebacks import entry_point
from .._torch_private import Function, Node
from .graph_call import EagerGraph, GraphCall
from .watch import Watch

_OP = Op(torch.compile, "compile", Kind.ARITHMETIC)


class _CheckedGraph:
    def __init__(self, compiled: Function, graph: EagerGraph) -> None:
        self.compiled, self.graph = compiled, graph

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "compiled":
            raise AttributeError(name)
        return getattr(self.compiled, name)

    @entry_point
    def __call__(self, *args: Any) -> Any:
        policy, checker = current(), present_checker()
        if checker and isinstance(checker.detour, Watch):  # a replay of the model would recompile
            checker.detour.is_unfit = True
        if policy.nansafe:  # whose repairs cannot reach inside generated code
            return with_checker(checker or Checker(), self.graph.run, here(), *args)
        # The mode is off, or it would see the calls that generated code makes.
        if not policy.checking or paused.active or private.is_building_a_graph():
            return with_checker(None, self.compiled, *args)
        return with_checker(None, self._run_checked, args, policy)

    def _run_checked(self, args: tuple[object, ...], policy: Policy) -> object:
        call = None
        with contained(_OP.name), private.unobserved():
            call = GraphCall(self.graph, args, policy)
        next(MOMENTS)
        UNWRITTEN.clear()  # what it writes goes unseen
        first = private.next_sequence_number()
        returned = self.compiled(*args)
        with contained(_OP.name):
            if call and private.graph_task() == -1:  # a checkpoint's recomputation has been judged
                report(call.check(tensors_in(returned)))
            if call and torch.is_grad_enabled():
                with private.no_torch_function():
                    _leave_note(call, tensors_in(returned), first)
        return returned


def _leave_note(call: GraphCall, outputs: list[Tensor], first: int) -> None:
    note = Note(_OP, call.site, first, call.policy.allow, replay=call.explain_gradient)
    for position, output in enumerate(outputs):
        node: Node = output.grad_fn
        direct = private.is_compiled_node(node)
        if not direct and (base := private.view_base(output)) is not None and base.grad_fn:
            node = base.grad_fn
        if node is None or private.sequence_number(node) < first:
            continue
        metadata_of(node).setdefault(NOTE, note)
        if direct:
            call.slots[position] = output.output_nr
        else:  # the node's own gradients will not be those of the graph's outputs
            output.register_hook(partial(call.gradients.__setitem__, position))


def _eager_copy(module: fx.GraphModule, scopes: dict[str, Any]) -> EagerGraph:
    """Taken before the backend rewrites the graph."""
    graph = copy.deepcopy(module.graph)
    places: dict[fx.Node, NodePlace] = {}
    attributes: dict[str, Any] = {}
    communicates = False
    for original, node in zip(module.graph.nodes, graph.nodes, strict=True):
        places[node], node.meta = place_of(original, scopes), {}
        communicates |= "c10d" in (namespace(node.target) or "")
        if node.op in ("get_attr", "call_module"):
            value = private.require(node.target, module)
            is_part = node.op == "get_attr" and isinstance(value, fx.GraphModule)
            attributes[node.target] = _eager_copy(value, scopes) if is_part else value
            communicates |= is_part and attributes[node.target].communicates
    return EagerGraph(graph, places, attributes, communicates)


def checked_compiler(original: Function) -> Function:
    def call_user_compiler(self: Any, module: fx.GraphModule, inputs: Any) -> Any:
        if self.export:
            return original(self, module, inputs)
        graph = _eager_copy(module, {"L": self.local_scope, "G": self.global_scope})
        return _CheckedGraph(original(self, module, inputs), graph)

    return call_user_compiler


def overlooking_our_mode(original: Function) -> Function:
    """Dynamo would otherwise trace other branches, such as attention's slow path."""

    def in_torch_function_mode(state: object) -> bool:
        return bool(original(state)) and private.traced_mode_types(state) != [Checker]

    return in_torch_function_mode
