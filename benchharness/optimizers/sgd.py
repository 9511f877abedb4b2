"""Gradient descent, with and without momentum. Decay joins the gradient before the momentum."""

import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative
from benchharness.registry import optimizers


@optimizers.register("sgd", traceable=True)
def sgd(learning_rate: float, *, weight_decay: NonNegative = 0.0) -> optax.GradientTransformation:
    """Steps along the gradient."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate))


@optimizers.register("momentum", traceable=True)
def heavy_ball(
    learning_rate: float, *, momentum: BelowOne = 0.9, weight_decay: NonNegative = 0.0
) -> optax.GradientTransformation:
    """Steps along m = momentum m + g."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate, momentum))


@optimizers.register("nesterov", traceable=True)
def nesterov(
    learning_rate: float, *, momentum: BelowOne = 0.9, weight_decay: NonNegative = 0.0
) -> optax.GradientTransformation:
    """Steps along g + momentum m, where m = momentum m + g."""
    return optax.chain(
        optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate, momentum, nesterov=True)
    )
