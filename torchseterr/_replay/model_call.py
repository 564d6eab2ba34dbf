"""A model's call as a unit."""

from contextlib import ExitStack
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Module

from .._actions import report
from .._core import holds
from .._core.births import Details, arrived_as
from .._core.holds import awaiting_use
from .._core.streams import Streams, devices_in_use
from .._core.value import Value
from .._explain.wording import because
from .._ops.arguments import Args, Kwargs
from .._policy.settings import Policy
from .._torch_private import PARAMETERS, Function, unobserved, version
from .habits import Habits
from .saved import Attributes, modules_under, state_of
from .structures import Copy, tensors_inside
from .unit import Alias, Results, UnitCall

#: A tensor this small inside an argument, such as a cache's length, may be counted up in place.
_TINY = 16


class ModelCall(UnitCall):
    def __init__(
        self,
        call: Function,
        model: Module,
        args: Args,
        kwargs: Kwargs,
        habits: Habits,
        policy: Policy,
    ) -> None:
        # Weak, so that a call which never comes to backward does not keep a model alive.
        self.call, self.model, self.name = call, ref(model), f"{type(model).__name__}.forward"
        self.inputs = inputs = Copy((args, kwargs))
        self.versions = list(map(version, inputs.tensors))
        modules = modules_under(model)
        self.attributes = Attributes(
            modules, habits.is_stateful if habits.stateful else None, tables=torch.is_grad_enabled()
        )
        self.buffers = habits.keep_buffers(modules, policy)
        saved = self.buffers.saved
        if inputs.in_objects:
            saved.add(each for each in inputs.in_objects if each.numel() <= _TINY)
        torch_only = habits.only_torch_draws and not model.training
        super().__init__(
            policy, saved, Streams(devices_in_use(), habits.generators, torch_only=torch_only)
        )

    def outputs(self, returned: object) -> list[Tensor]:
        """A cache that was passed in is left out: what is bad in it shows in the other outputs."""
        return (
            [returned]
            if isinstance(returned, Tensor)
            else tensors_inside(returned, self.inputs.copies)
        )

    def run_again(self, alias: Alias, undo: ExitStack, *, for_backward: bool) -> Results:
        model = self.model()
        assert model is not None
        with unobserved():
            if self.has_lost_an_input():
                raise RuntimeError("an input has been overwritten")
            now = Attributes(modules_under(model), lambda _: True).with_those_of(self.attributes)
            undo.callback(now.restore)
            self.attributes.restore()
            for module in modules_under(model) if for_backward else ():
                table = vars(module)[PARAMETERS]
                if isinstance(table, dict):
                    table.update(
                        {name: alias(each) for name, each in table.items() if each is not None}
                    )
        copied = Copy(self.inputs.value, alias)
        args, kwargs = copied.value
        returned = self.call(model, *args, **kwargs)
        outputs = (
            [returned]
            if isinstance(returned, Tensor)
            else tensors_inside(returned, map(id, copied.copies.values()))
        )
        release_returned(outputs)
        return Results(outputs, [] if for_backward else state_of(model, args, kwargs))

    def has_lost_an_input(self) -> bool:
        state = set(map(id, self.inputs.in_objects))
        pairs = zip(self.inputs.tensors, self.versions, strict=True)
        return any(version(tensor) != old and id(tensor) not in state for tensor, old in pairs)

    def blame(self, value: Value) -> tuple[str, Details]:
        details = because(
            "nondeterministic: the fault did not recur when the model ran again",
            "run it without deferred; look for state outside the model, a race, or bad hardware",
        )
        return arrived_as(value), {"op": self.name, **details}


def release_returned(outputs: list[Tensor]) -> None:
    """To return a held fault from a model is to use it."""
    if holds.HELD:
        with unobserved():
            due = holds.release(awaiting_use(outputs))
        report(due)
