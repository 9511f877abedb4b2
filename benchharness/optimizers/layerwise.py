"""Optimizers that make each tensor's step proportional to that tensor's norm."""

import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative, Positive
from benchharness.optimizers.rates import Rate, decay_after
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers


@optimizers.register("lars", traceable=True)
def lars(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    momentum: BelowOne = 0.9,
    trust_coefficient: Positive = 0.001,
    epsilon: NonNegative = 0.0,
    nesterov: bool = False,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Momentum on gradients that are rescaled tensor by tensor (You et al. 2017)."""
    return optax.lars(
        learning_rate,
        weight_decay,
        decay_mask,
        trust_coefficient,
        epsilon,
        momentum=momentum,
        nesterov=nesterov,
    )


@optimizers.register("lamb", traceable=True)
def lamb(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """AdamW's direction, rescaled tensor by tensor (You et al. 2020)."""
    return optax.lamb(
        learning_rate, beta1, beta2, epsilon, weight_decay=weight_decay, mask=decay_mask
    )


@optimizers.register("fromage", traceable=True)
def fromage(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    min_norm: Positive = 1e-6,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Moves each tensor by the rate times its norm, less its growth (Bernstein et al. 2020)."""
    step = optax.fromage(learning_rate, min_norm)
    return optax.chain(step, decay_after(learning_rate, weight_decay, decay_mask))
