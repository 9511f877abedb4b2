"""SGD, with and without momentum. Weight decay is added to the gradient, as L2 would be."""

import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative
from benchharness.optimizers.core.rates import Rate
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers


@optimizers.register("sgd", traceable=True)
def sgd(
    learning_rate: Rate, decay_mask: Mask = None, *, weight_decay: NonNegative = 0.0
) -> optax.GradientTransformation:
    """Stochastic gradient descent.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        weight_decay: This times the parameters is added to the gradient.

    Example:
        >>> optimizer = bh.registry.optimizers.get("sgd")(0.1)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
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
    """SGD with heavy-ball momentum: steps along m, where m = momentum m + g.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        momentum: Decay rate of the momentum.
        weight_decay: This times the parameters is added to the gradient.

    Example:
        >>> optimizer = bh.registry.optimizers.get("momentum")(0.1, momentum=0.9)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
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
    """SGD with Nesterov momentum: steps along g + momentum m, where m = momentum m + g.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        momentum: Decay rate of the momentum.
        weight_decay: This times the parameters is added to the gradient.

    Example:
        >>> optimizer = bh.registry.optimizers.get("nesterov")(0.1, momentum=0.9)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    decay = optax.add_decayed_weights(weight_decay, decay_mask)
    return optax.chain(decay, optax.sgd(learning_rate, momentum, nesterov=True))
