"""Lets trials and studies of format 1 go on as they began, where a later release fixed a fault.

Their state or data would not fit the corrected behaviour. Every such place calls `keeps` or
`refuse`, so a search for `legacy.` finds them all.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

from benchharness.errors import InputError

_is_format_1 = contextvars.ContextVar("is_format_1", default=False)


@contextlib.contextmanager
def reading(is_format_1: bool) -> Iterator[None]:
    """Says whether the work inside is for format 1. Other threads do not inherit this."""
    token = _is_format_1.set(is_format_1)
    try:
        yield
    finally:
        _is_format_1.reset(token)


def is_active() -> bool:
    return _is_format_1.get()


def keeps(fault: str) -> bool:
    """Call it where the fault would change the result. If True, it has warned: keep the fault."""
    if is_active():
        warn(fault)
    return is_active()


def refuse(message: str) -> None:
    """Refuses input that format 1 accepted, or warns if the work is for format 1."""
    if not keeps(message):
        raise InputError(message)


def warn(fault: str) -> None:
    warnings.warn(
        f"{fault.rstrip('.')}. This run was begun by an earlier release, and goes on as it began. "
        "A new directory gets the corrected behaviour.",
        stacklevel=1,
    )
