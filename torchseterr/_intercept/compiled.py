"""A compiled graph is one call. A check inside it would change fusion, and so the results."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from .. import _torch_private as private
from .._actions import handling, report
from .._event import NumericalError
from .._judge import marks
from .._judge.backlog import drain
from .._judge.notes import NOTE, Note
from .._ops.arguments import tensors_in
from .._ops.names import namespace
from .._ops.table import Kind, Op
from .._policy.scopes import current
from .._site.graphs import Place, place_of
from .._site.site import here
from .._site.tracebacks import end_at_the_call
from .._torch_private import Node
from .._when_imported import when_imported
from .graph_replay import EagerGraph, GraphCall
from .mode import Checker, checker_in_place, present_checker
from .patches import Patch, Undo, wrap

_OP = Op(torch.compile, "compile", Kind.ARITHMETIC)


class _CheckedGraph:
    def __init__(self, compiled: Callable[..., Any], graph: EagerGraph) -> None:
        self.compiled, self.graph = compiled, graph

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "compiled":
            raise AttributeError(name)
        return getattr(self.compiled, name)

    def __call__(self, *args: Any) -> Any:
        policy = current()
        if policy.nansafe:  # whose repairs cannot reach inside generated code
            with checker_in_place(present_checker() or Checker()):
                return self.graph.run(here(), *args)
        with checker_in_place(None):  # or it would see the calls that generated code makes
            if not policy.checking or handling.active or private.is_building_a_graph():
                return self.compiled(*args)
            call = GraphCall(self.graph, args, here(), policy)
            first = private.next_sequence_number()
            returned = self.compiled(*args)
            try:
                report(drain())
                with private.no_torch_function():
                    outputs = tensors_in(returned)
                    spoiled = call.spoiled(outputs)
                    marked = bool(marks.MARKED) and marks.any_marked(tensors_in(args))
                # A checkpoint's recomputation has been judged already.
                if (spoiled or (marked and call.uses_held_fault())) and private.graph_task() == -1:
                    call.judge_forward(outputs)
            except NumericalError as error:
                end_at_the_call(error)
                raise
            if torch.is_grad_enabled():
                with private.no_torch_function():
                    _leave_note(call, outputs, first, policy.deferred)
        return returned


def _leave_note(call: GraphCall, outputs: list[Tensor], first: int, deferred: bool) -> None:
    note = Note(_OP, call.site, first, call.policy.allow, replay=call.judge_backward)
    for position, output in enumerate(outputs):
        node: Node = output.grad_fn
        direct = private.is_compiled_node(node)
        if not direct and (base := private.view_base(output)) is not None and base.grad_fn:
            node = base.grad_fn
        if node is None or private.sequence_number(node) < first:
            continue
        node.metadata.setdefault(NOTE, note)
        if direct and not deferred:
            call.slots[position] = output.output_nr
        else:  # the node's own gradients will not be those of the graph's outputs
            output.register_hook(call.gradient_keeper(position))


def _eager_copy(module: fx.GraphModule, scopes: dict[str, Any]) -> EagerGraph:
    """Taken before the backend rewrites the graph."""
    graph = copy.deepcopy(module.graph)
    places: dict[fx.Node, Place] = {}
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


def _checked_compiler(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_user_compiler(self: Any, module: fx.GraphModule, inputs: Any) -> Any:
        if self.export:
            return original(self, module, inputs)
        graph = _eager_copy(module, {"L": self.local_scope, "G": self.global_scope})
        return _CheckedGraph(original(self, module, inputs), graph)

    return call_user_compiler


def _overlooking_ours(original: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would otherwise trace other branches, such as attention's slow path."""

    def in_torch_function_mode(state: Any) -> bool:
        return bool(original(state)) and private.traced_mode_types(state) != [Checker]

    return in_torch_function_mode


def _install() -> list[Undo]:
    undo: list[Undo] = []

    def patch() -> None:
        undo.append(wrap(*private.compiler_entry(), _checked_compiler))
        undo.append(wrap(*private.traced_modes_entry(), _overlooking_ours))

    undo.append(when_imported(private.COMPILER_MODULE, patch))
    return undo


COMPILER = Patch(_install)
