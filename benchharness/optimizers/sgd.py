"""Gradient descent, with and without momentum. Decay joins the gradient before the momentum."""

import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative
from benchharness.optimizers.rates import Rate
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers


@optimizers.register("sgd", traceable=True)
def sgd(
    learning_rate: Rate, decay_mask: Mask = None, *, weight_decay: NonNegative = 0.0
) -> optax.GradientTransformation:
    """Steps along the gradient."""
    decay = optax.add_decayed_weights(weight_decay, decay_mask)
    return optax.chain(decay, optax.sgd(learning_rate))


@optimizers.register("momentum", traceable=True)
def heavy_ball(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    momentum: BelowOne = 0.9,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Steps along m = momentum m + g."""
    decay = optax.add_decayed_weights(weight_decay, decay_mask)
    return optax.chain(decay, optax.sgd(learning_rate, momentum))


@optimizers.register("nesterov", traceable=True)
def nesterov(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    momentum: BelowOne = 0.9,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Steps along g + momentum m, where m = momentum m + g."""
    decay = optax.add_decayed_weights(weight_decay, decay_mask)
    return optax.chain(decay, optax.sgd(learning_rate, momentum, nesterov=True))
