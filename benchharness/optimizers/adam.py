"""Adam and its relatives."""

import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative
from benchharness.registry import optimizers


@optimizers.register("adam", traceable=True)
def adam(
    learning_rate: float,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """AdamW (Loshchilov and Hutter 2019)."""
    return optax.adamw(learning_rate, beta1, beta2, epsilon, weight_decay=weight_decay)
