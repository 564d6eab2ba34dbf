"""An autograd node that has just run, and how to run it again."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._cached import cached
from .._ops import rows
from .._ops.arguments import tensors_in
from .._ops.names import key_of_node
from .._site.site import Frame, Site
from .._torch_private import Node, PythonNode, function_of, is_transformed, saved_tensors
from .births import Details, described, located
from .graph import Note
from .microscope import Inner, Microscope, PrivateDraws, traceless
from .origins import Origin
from .screens import is_finite
from .value import Value


@dataclass
class NodeRun:
    """Its saved tensors are still there."""

    node: Node
    inputs: list[Value | None]
    outputs: list[Value | None]
    #: The gradients are plain tensors, so the node can be called on their contents.
    plain: bool = False
    note: Note | None = None
    #: Several outputs share one event.
    born: dict[str, Origin] = field(default_factory=dict)
    #: For a compiled graph: the origins that its replay has found.
    replayed: list[Origin] | None = None

    @cached
    def saved(self) -> dict[str, Tensor] | None:
        if not self.plain or isinstance(self.node, PythonNode):
            return None
        saved = saved_tensors(self.node)
        if saved is None or any(map(is_transformed, saved.values())):
            return None
        return {name: tensor.detach() for name, tensor in saved.items() if name not in rows.PADDED}

    @property
    def saw_non_finite(self) -> bool:
        return self.saved is None or not all(map(is_finite, self.saved.values()))

    def again(self, gradients: list[Tensor | None], around: Any) -> list[Tensor] | None:
        if self.saved is None or self.node.name().startswith("torch::autograd::CppNode"):
            return None
        try:
            with traceless(), PrivateDraws(), around:
                return tensors_in(self.node(*gradients))
        except Exception:  # the node cannot run twice, so there is no evidence from inside it
            return None

    @cached
    def microscope(self) -> Microscope:
        microscope = Microscope()
        self.again([value.numbers if value else None for value in self.inputs], microscope)
        return microscope

    @property
    def inner(self) -> Inner | None:
        return self.microscope.birth()

    def written_site(self, backward: Site) -> Site:
        """For a node that no checked call made: its `backward` method, or else the pass's call."""
        code = getattr(getattr(function_of(self.node), "backward", None), "__code__", None)
        if code is None:
            return backward
        frame = Frame(code.co_filename, code.co_firstlineno, code.co_name)
        return Site([frame, *backward.frames], backward.chain)

    @property
    def key(self) -> str:
        return self.note.op.key if self.note else key_of_node(self.node.name())

    def operands(self) -> list[Value]:
        """The gradients that came in, and the tensors that were saved."""
        saved = (Value.of(tensor, name) for name, tensor in (self.saved or {}).items())
        return [value for value in (*self.inputs, *saved) if value]

    def fields(self, output: Value, mask: Tensor) -> Details:
        return {
            "op": self.note.op.name if self.note else self.node.name(),
            "phase": "backward",
            "node": self.node.name() if self.note else None,
            **described(self.operands()),
            **located(output, mask),
        }
