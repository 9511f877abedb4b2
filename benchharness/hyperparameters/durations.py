"""Durations written in epochs ("5ep") or as a percentage of the run ("10%")."""

import re
from fractions import Fraction
from typing import Any

_DURATION = re.compile(r"\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(ep|%)\s*", re.IGNORECASE)


def is_duration(value: Any) -> bool:
    return isinstance(value, str) and _DURATION.fullmatch(value) is not None


def in_steps(value: Any, num_steps: int, steps_per_epoch: Fraction) -> Any:
    """Converts a duration, or each one in a list, to a number of steps, rounding down."""
    if isinstance(value, tuple | list):
        return tuple(in_steps(item, num_steps, steps_per_epoch) for item in value)
    match = _DURATION.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        return value
    unit = Fraction(num_steps, 100) if match[2] == "%" else steps_per_epoch
    return int(Fraction(match[1]) * unit)
