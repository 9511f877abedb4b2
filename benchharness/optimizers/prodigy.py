"""Prodigy, which estimates its own step size."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative, Positive
from benchharness.optimizers.core.rates import Rate, rate_at
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers

_TINY = 1e-30


@optimizers.register("prodigy", traceable=True, suggests={"lr_hparams.base_lr": 1.0})
def prodigy(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    initial_estimate: Positive = 1e-6,
    estimate_coefficient: Positive = 1.0,
    safeguard_warmup: bool = False,
    weight_decay: NonNegative = 0.0,
    bias_correction: bool = False,
) -> optax.GradientTransformation:
    """AdamW scaled by an estimate of the distance to the solution (Mishchenko and Defazio 2024).

    Args:
        learning_rate: A number or an optax schedule. It multiplies the estimate, so use 1.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment.
        epsilon: Added to the square root of the second moment.
        initial_estimate: The first estimate of the distance, which can only grow.
        estimate_coefficient: Multiplies each new estimate.
        safeguard_warmup: Leaves the learning rate out of the estimate's denominator, for use with a
            warm-up.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        bias_correction: Whether to correct the moments as Adam does, which the paper does not.

    Example:
        >>> optimizer = bh.registry.optimizers.get("prodigy")(1.0)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """

    def uncorrected(count: Any) -> jax.Array:
        """Cancels the bias correction that optax always puts into the rate."""
        correction = jnp.sqrt(1 - beta2 ** (count + 1)) / (1 - beta1 ** (count + 1))
        return rate_at(learning_rate, count) / correction

    inner = optax.contrib.prodigy(
        learning_rate if bias_correction else uncorrected,
        (beta1, beta2),
        eps=epsilon,
        estim_lr0=initial_estimate,
        estim_lr_coef=estimate_coefficient,
        weight_decay=weight_decay,
        safeguard_warmup=safeguard_warmup,
        weight_decay_mask=decay_mask,
    )

    def init(params: Tree) -> optax.OptState:
        # The state holds the initial parameters. Copy them: jit cannot donate a buffer twice.
        return inner.init(jax.tree.map(jnp.copy, params))

    def update(grads: Tree, state: Tree, params: Tree = None) -> Tree:
        # Optax divides by the norm of this sum, which is 0 if the first step's update was 0.
        nonzero = jax.tree.map(lambda total: jnp.where(total == 0, _TINY, total), state.grad_sum)
        return inner.update(grads, state._replace(grad_sum=nonzero), params)

    return optax.GradientTransformation(init, update)
