"""How long to wait for other machines."""

import os

from benchharness.errors import InputError

JOIN_TIMEOUT_VARIABLE = "BENCHHARNESS_JOIN_TIMEOUT_SECS"


def join_timeout(default: int = 60) -> int:
    text = os.environ.get(JOIN_TIMEOUT_VARIABLE, str(default))
    if not text.isdecimal():
        raise InputError(f"{JOIN_TIMEOUT_VARIABLE} must be a whole number, not {text!r}.")
    return int(text)
