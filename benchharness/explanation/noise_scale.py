"""The gradient noise scale of McCandlish et al. 2018: tr(covariance) / |gradient|^2."""

import math

import jax.numpy as jnp

from benchharness.curvature.basis import dot
from benchharness.curvature.batches import FixedBatches
from benchharness.curvature.landscape import Landscape
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import TrainState

_MIN_BATCHES, _MAX_BATCHES = 32, 512
_EXAMPLES_PER_SCALE = 128
"""With n noise scales drawn, the estimate's relative error is up to 2 / sqrt(n)."""


def gradient_noise_scale(setup: TrialSetup, state: TrainState) -> float:
    """In examples. NaN if it is larger than all the examples that were drawn."""
    workload, size = setup.workload, setup.config.training.batch_size
    landscape = Landscape(setup, FixedBatches(workload, setup.options, 1, seed=0), state)
    # One batch from each epoch, since batches of one epoch are not independent.
    per_epoch = -(-len(workload.train_split) // size)
    mean, squares, scale = jnp.zeros(()), 0.0, math.inf
    for count in range(1, _MAX_BATCHES + 1):
        deviation = landscape.batch_gradient(count * per_epoch % 2**31) - mean
        mean += deviation / count
        squares += dot(deviation, deviation) * (count - 1) / count
        if count % _MIN_BATCHES == 0:
            variance = squares / (count - 1)
            signal = dot(mean, mean) - variance / count
            scale = size * variance / signal if signal > 0 else math.inf
            if count * size >= _EXAMPLES_PER_SCALE * scale:
                break
    return scale if scale <= count * size else math.nan
