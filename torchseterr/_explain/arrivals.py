"""Explains bad values that were not born where they were found."""

from weakref import WeakSet

from torch import UntypedStorage

from .._core.births import Details
from .._core.origins import RECEIVED
from .._core.parts import first_index
from .._core.value import Value
from .wording import because, best_effort

#: Storages that an asynchronous collective was to write, so that nobody could look at them.
IN_FLIGHT: WeakSet[UntypedStorage] = WeakSet()


@best_effort
def explain_bad_operand(value: Value) -> Details:
    if RECEIVED in value.marks or value.home.untyped_storage() in IN_FLIGHT:
        return explain_received()
    unexplained = value.unmarked
    index = value.first(unexplained)
    where = f" at {list(index)}" if index else ""
    return because(
        f"{value.name} already held {value.data[first_index(unexplained)].item()}{where}: it came from data, a "
        "checkpoint, a literal or code that was not checked",
        "remove it at its source, or replace it first with torch.nan_to_num or torch.where",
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
