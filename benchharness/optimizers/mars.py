"""MARS: AdamW on a variance-reduced gradient."""

import jax
import jax.numpy as jnp
import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative
from benchharness.optimizers.core.matrices import (
    norms,
    per_stack,
    with_adam_for_the_rest,
    zero_stack,
)
from benchharness.optimizers.core.rates import Rate, scaled
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.params.roles import TensorRole
from benchharness.registry import optimizers


@optimizers.register("mars", traceable=True)
def mars(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.95,
    beta2: BelowOne = 0.99,
    gamma: NonNegative = 0.025,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    adam_lr_ratio: NonNegative = 1.0,
    adam_beta1: BelowOne = 0.9,
    adam_beta2: BelowOne = 0.95,
    adam_weight_decay: NonNegative | None = None,
) -> optax.GradientTransformation:
    """AdamW on a variance-reduced gradient (Yuan et al. 2024), with plain AdamW for vectors.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment.
        gamma: Weight of the correction by the previous gradient.
        epsilon: Added to the square root of the second moment.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        adam_lr_ratio: The vectors' learning rate, as a multiple of the matrices'.
        adam_beta1: Decay rate of the vectors' first moment.
        adam_beta2: Decay rate of the vectors' second moment.
        adam_weight_decay: The vectors' weight decay, if it differs from `weight_decay`.

    Example:
        >>> optimizer = bh.registry.optimizers.get("mars")(3e-3, weight_decay=0.1)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """

    def correct(role: TensorRole, grad: jax.Array, previous: jax.Array, _: jax.Array) -> Tree:
        corrected = grad + gamma * beta1 / (1 - beta1) * (grad - previous)
        return corrected / jnp.maximum(norms(corrected), 1), grad

    matrices = optax.chain(
        per_stack(zero_stack, correct),
        optax.adamw(
            learning_rate, beta1, beta2, epsilon, weight_decay=weight_decay, mask=decay_mask
        ),
    )
    adam_rate = scaled(learning_rate, adam_lr_ratio)
    adam_decay = weight_decay if adam_weight_decay is None else adam_weight_decay
    vectors = optax.adamw(
        adam_rate, adam_beta1, adam_beta2, epsilon, weight_decay=adam_decay, mask=decay_mask
    )
    return with_adam_for_the_rest("mars", matrices, vectors)
