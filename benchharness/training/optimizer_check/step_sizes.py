"""How far an optimizer moves a small matrix whose gradient is noise. It imports no JAX."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

_WIDTH, _WEIGHT_RMS, _GRADIENT_RMS = 64, 0.1, 0.005
STEPS, _MEASURED_STEPS = 160, 40
"""Past the warm-up and the first refresh that second-order methods tend to have."""
RATE, DECAY, _NO_DECAY = 2e-3, 1e-2, 1e-9
_SMALLEST_STEP = 5e-5
"""For a rate of 1. Only an optimizer that has yet to find its own step size moves less."""

_Path = Callable[[float, dict[str, float]], np.ndarray]
"""From a rate and hparams to the kernel after each step."""


@dataclasses.dataclass(frozen=True)
class Traits:
    """
    Attributes:
        step: How far a weight moves in a step at a rate of 1. None if it finds its own step size.
        shrinkage: The share that a weight loses in a step, at a rate and a weight decay of 1.
        is_schedule_free: Whether it averages its iterates in place of a decay of the rate.
        takes_mask: Whether one instance of it can spare some tensors from its weight decay.
    """

    step: float | None
    shrinkage: float | None
    is_schedule_free: bool
    takes_mask: bool


def step_and_shrinkage(path: _Path, decay_name: str | None) -> tuple[float | None, float | None]:
    def run(rate: float, decay: float) -> np.ndarray:
        return path(rate, {decay_name: decay} if decay_name else {}).astype(np.float64)

    def step(kernels: np.ndarray) -> float:
        return math.sqrt(np.mean(np.diff(kernels, axis=0)[-_MEASURED_STEPS:] ** 2))

    plain = run(RATE, _NO_DECAY)
    size, slower = step(plain) / RATE, step(run(RATE / 4, _NO_DECAY)) / (RATE / 4)
    if not (size > _SMALLEST_STEP and 0.5 < slower / size < 2):
        return None, None
    if not decay_name:
        return size, None
    lost = plain - run(RATE, DECAY)
    start = plain[-1 - _MEASURED_STEPS]
    share = np.vdot(lost[-1] - lost[-1 - _MEASURED_STEPS], start) / np.vdot(start, start)
    return size, float(share) / (_MEASURED_STEPS * RATE * DECAY) if share > 0 else None


def layer_and_gradients() -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """A kernel and a bias, and their gradients at all the steps."""
    rng, shapes = np.random.default_rng(0), {"kernel": (_WIDTH, _WIDTH), "bias": (_WIDTH,)}

    def draw(rms: float, *steps: int) -> dict[str, np.ndarray]:
        return {k: rms * rng.standard_normal((*steps, *s), np.float32) for k, s in shapes.items()}

    return draw(_WEIGHT_RMS), draw(_GRADIENT_RMS, STEPS)
