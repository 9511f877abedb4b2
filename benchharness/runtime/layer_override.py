"""Changes how a Linen layer computes, for one call."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def swapped(layer: Any, field: str, value: Any) -> Iterator[None]:
    """Temporarily sets a field of a frozen layer. Safe in an interceptor, which gets a copy."""
    original = getattr(layer, field)
    object.__setattr__(layer, field, value)
    try:
        yield
    finally:
        object.__setattr__(layer, field, original)
