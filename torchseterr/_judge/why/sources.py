"""Explains bad values that were not born where they were found."""

from weakref import WeakSet

from torch import UntypedStorage

from ..fault import RECEIVED
from ..masks import first_index
from ..value import Value
from .wording import Explanation, because, best_effort

#: Storages that an asynchronous collective was to write, so that nobody could look at them.
IN_FLIGHT: WeakSet[UntypedStorage] = WeakSet()


@best_effort
def explain_bad_operand(value: Value) -> Explanation:
    if RECEIVED in value.marks or value.home.untyped_storage() in IN_FLIGHT:
        return explain_received()
    unexplained = value.bad
    for mask in value.marks.values():
        unexplained = unexplained & ~mask
    index = first_index(unexplained)
    where = f" at {list(index)}" if index and not value.stand_in else ""
    return because(
        f"{value.name} already held {value.data[index].item()}{where}: it came from data, a "
        "checkpoint, a literal or code that was not checked",
        "remove it at its source, or replace it first with torch.nan_to_num or torch.where",
    )


def explain_received() -> Explanation:
    return because(
        "the value came from a collective, and was not born on this rank",
        "look at the other ranks' reports for its birth",
    )


def explain_loss(*, from_sentinel: bool) -> Explanation:
    if not from_sentinel:
        return because("the loss was already like this, from code that was not checked")
    return because(
        "the loss takes in an infinite mask or fill value, or a -inf from the data",
        "see that no target or chosen entry is masked out, and that the data has no -inf",
    )
