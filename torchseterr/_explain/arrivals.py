"""Explains bad values that were not born where they were found."""

import cmath
from collections.abc import Iterator
from weakref import WeakSet

import numpy
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from .._core.births import Details
from .._core.origins import RECEIVED
from .._core.parts import first_index, some
from .._core.screens import non_finite
from .._core.value import Value
from .._site.modules import offset_in, outermost_call, without_wrappers
from .._site.site import Site
from .._torch_private import keystr, tree_flatten_with_path
from .wording import because, best_effort

#: Storages that an asynchronous collective was to write, so that nobody could look at them.
IN_FLIGHT: WeakSet[UntypedStorage] = WeakSet()


@best_effort
def explain_bad_operand(value: Value, site: Site | None = None) -> Details:
    if RECEIVED in value.marks or value.home.untyped_storage() in IN_FLIGHT:
        return explain_received()
    unexplained = value.unmarked & (
        value.nan if some(value.unmarked & value.nan) else ~value.neginf
    )
    unexplained = unexplained if some(unexplained) else value.unmarked
    index, held = value.first(unexplained), value.data[first_index(unexplained)].item()
    said = f"{value.name} already held {held}{f' at {list(index)}' if index else ''}"
    if source := _source_of((value.whole or value).home, index, cmath.isnan(held), site):
        return because(f"{said}: {source[0]}", source[1])
    return because(
        f"{said}: it came from data, a checkpoint, a literal or code that was not checked",
        "remove it at its source, or replace it first with torch.nan_to_num or torch.where",
    )


_ADVICE = {
    "parameter": "find what wrote it, such as a checkpoint, an initialisation or an update",
    "buffer": "find what wrote it, such as a checkpoint or an earlier batch",
    "model's argument": "look at that sample, and at the code that made the batch",
}


def _source_of(
    tensor: Tensor, index: tuple[int, ...], is_nan: bool, site: Site | None
) -> tuple[str, str] | None:
    """Finds the bad value among the model's arguments, parameters and buffers.

    Unreported values carry no marks, so through a copy there is only its likeness to go by.
    """
    candidates, likely = list(_named_tensors(site)), []
    element = tensor[index] if len(index) == tensor.dim() else tensor
    for kind, name, holder in candidates:
        if (offset := offset_in(holder, element)) is not None and holder.is_contiguous():
            place = numpy.unravel_index(offset // holder.itemsize, tuple(holder.shape))
            return f"it is the {kind} {name}{list(map(int, place)) or ''}", _ADVICE[kind]
    bad = set(map(id, non_finite([holder for _, _, holder in candidates])))
    for kind, name, holder in candidates:
        if id(holder) in bad and (value := Value.of(holder)):
            if some(mask := value.unmarked & (value.nan if is_nan else value.inf & ~value.neginf)):
                likely.append((kind, f"the {kind} {name}{list(value.first(mask)) or ''}"))
    if not likely:
        return None
    places = ", and in ".join(text for _, text in likely[:3])
    return (
        f"the same is in {places}, which is the likely source",
        _ADVICE[likely[0][0]],
    )


def _named_tensors(site: Site | None) -> Iterator[tuple[str, str, Tensor]]:
    if call := outermost_call():
        for path, leaf in tree_flatten_with_path(call[1])[0]:
            if isinstance(leaf, Tensor):
                yield "model's argument", f"{path[0].key}{keystr(path[1:])}", leaf
    for model in site.modules[-1:] if site else ():
        for kind, named in (
            ("parameter", model.named_parameters()),
            ("buffer", model.named_buffers()),
        ):
            yield from (
                (kind, without_wrappers(name), each) for name, each in named if not is_lazy(each)
            )


def explain_received() -> Details:
    return because(
        "the value came from a collective, and was not born on this rank",
        "look at the other ranks' reports for its birth",
    )


def explain_loss(*, from_sentinel: bool) -> Details:
    if not from_sentinel:
        return because("the loss was already like this, from code that was not checked")
    return because(
        "the loss takes in an infinite mask or fill value, or a -inf from the data",
        "see that no target or chosen entry is masked out, and that the data has no -inf",
    )
