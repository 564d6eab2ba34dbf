"""Makes an error's traceback end at the user's call."""

from .owners import Owner, owner_of


def end_at_the_call(error: BaseException) -> None:
    """Call in an `except` block, and follow with a bare `raise`, which adds no frame."""
    head = last = entry = error.__traceback__
    while entry:
        if owner_of(entry.tb_frame.f_code.co_filename) in (Owner.USER, Owner.LIBRARY):
            last = entry
        entry = entry.tb_next
    if head and last:
        last.tb_next = None
        error.__traceback__ = head.tb_next
