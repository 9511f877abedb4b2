"""How much of a GPU's memory JAX takes. It reads these variables as it starts."""

import os

from benchharness.errors import InputError

_FRACTION, _FORMER_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def fraction() -> float:
    name = _FRACTION if os.environ.get(_FRACTION) else _FORMER_FRACTION
    try:
        return float(os.environ.get(name) or 0.75)
    except ValueError:
        raise InputError(f"{name} must be a number, not {os.environ[name]!r}.") from None


def environment_for(gpus: float) -> dict[str, str]:
    """For a process that has this many GPUs. Part of one gets that part of the memory."""
    if not 0 < gpus < 1:
        return {}
    # JAX refuses to start if both names have a value.
    return {_FRACTION: f"{fraction() * gpus:g}", _FORMER_FRACTION: "", _PREALLOCATE: "false"}


def take_only_as_needed() -> None:
    os.environ.setdefault(_PREALLOCATE, "false")
