"""Changes how a Linen layer computes, for one call."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def swapped(layer: Any, field: str, value: Any) -> Iterator[None]:
    """For an interceptor, whose layer is a private, bound copy and frozen only by convention."""
    own = getattr(layer, field)
    object.__setattr__(layer, field, value)
    try:
        yield
    finally:
        object.__setattr__(layer, field, own)
