"""Optimizers that make each tensor's step proportional to that tensor's norm."""

import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative, Positive
from benchharness.optimizers.core.rates import Rate, decay_after
from benchharness.optimizers.core.roles import layer_by_layer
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
    """Momentum on gradients scaled by each tensor's trust ratio (You et al. 2017).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        momentum: Decay rate of the momentum.
        trust_coefficient: Multiplies the trust ratio, which is |parameters| / |gradient|.
        epsilon: Added to the trust ratio's denominator.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: This times the parameters is added to the gradient.

    Example:
        >>> optimizer = bh.registry.optimizers.get("lars")(1.0)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    step = optax.lars(
        learning_rate,
        weight_decay,
        decay_mask,
        trust_coefficient,
        epsilon,
        momentum=momentum,
        nesterov=nesterov,
    )
    return layer_by_layer(step)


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
    """AdamW's update, rescaled to the norm of each tensor (You et al. 2020).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment.
        epsilon: Added to the square root of the second moment.
        weight_decay: This times the parameters is added to Adam's update before the rescaling.

    Example:
        >>> optimizer = bh.registry.optimizers.get("lamb")(1e-2)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    step = optax.lamb(
        learning_rate, beta1, beta2, epsilon, weight_decay=weight_decay, mask=decay_mask
    )
    return layer_by_layer(step)


@optimizers.register("fromage", traceable=True)
def fromage(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    min_norm: Positive = 1e-6,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Steps in proportion to each tensor's norm, and corrects its growth (Bernstein et al. 2020).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        min_norm: A lower bound on the norms of the parameters and the gradient.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("fromage")(1e-2)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    step = layer_by_layer(optax.fromage(learning_rate, min_norm))
    return optax.chain(step, decay_after(learning_rate, weight_decay, decay_mask))
