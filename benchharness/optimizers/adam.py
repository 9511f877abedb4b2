"""Adam and its variants, with decoupled weight decay."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, NonNegative, Steps
from benchharness.optimizers.core.diagonal import adam_diagonal, with_diagonal
from benchharness.optimizers.core.rates import Rate
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers


@optimizers.register("adam", traceable=True)
def adam(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """AdamW (Loshchilov and Hutter 2019).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment.
        epsilon: Added to the square root of the second moment.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("adam")(1e-3, weight_decay=0.1)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    scale = optax.scale_by_adam(beta1, beta2, epsilon)
    return _adam_like(scale, learning_rate, weight_decay, decay_mask, beta2, epsilon)


@optimizers.register("nadamw", traceable=True)
def nadamw(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """AdamW with Nesterov momentum (Dozat 2016).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment.
        epsilon: Added to the square root of the second moment.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("nadamw")(1e-3, beta2=0.99)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    scale = optax.scale_by_adam(beta1, beta2, epsilon, nesterov=True)
    return _adam_like(scale, learning_rate, weight_decay, decay_mask, beta2, epsilon)


@optimizers.register("adabelief", traceable=True)
def adabelief(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-16,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """AdamW that divides by the gradient's deviation from its mean (Zhuang et al. 2020).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the gradient's variance.
        epsilon: Added to the variance, and again to its square root.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("adabelief")(1e-3)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    scale = optax.scale_by_belief(beta1, beta2, epsilon, eps_root=epsilon)
    return _adam_like(scale, learning_rate, weight_decay, decay_mask, beta2, epsilon)


@optimizers.register("ademamix", traceable=True)
def ademamix(
    learning_rate: Rate,
    decay_mask: Mask = None,
    num_steps: float | None = None,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    beta3: BelowOne = 0.9999,
    alpha: NonNegative = 5.0,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    alpha_warmup_steps: Steps | None = None,
    beta3_warmup_steps: Steps | None = None,
) -> optax.GradientTransformation:
    """AdamW plus `alpha` times a second, slow momentum (Pagliardini et al. 2024).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        num_steps: The length of the run, which the harness supplies.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment.
        beta3: Decay rate of the slow momentum.
        alpha: Weight of the slow momentum.
        epsilon: Added to the square root of the second moment.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        alpha_warmup_steps: Steps over which `alpha` grows linearly from 0. By default the whole
            run, as in the paper; 0 turns it off.
        beta3_warmup_steps: Steps over which the slow momentum's half-life grows linearly from
            that of `beta1`. By default the whole run; 0 turns it off.

    Example:
        >>> optimizer = bh.registry.optimizers.get("ademamix")(1e-3, num_steps=10_000)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """

    def progress_of(warmup_steps: int | None, count: Any) -> jax.Array:
        length = num_steps if warmup_steps is None else warmup_steps
        if length is None:
            raise InputError(
                "ademamix warms up over the whole run, whose length it does not know. Pass "
                "num_steps, or alpha_warmup_steps and beta3_warmup_steps."
            )
        return (count + 1) / length

    def warm_alpha(count: Any) -> jax.Array:
        return alpha * jnp.minimum(progress_of(alpha_warmup_steps, count), 1)

    def warm_beta3(count: Any) -> jax.Array:
        # A half-life is proportional to 1 / log(beta).
        first, last = (1 / jnp.log(jnp.maximum(beta, 1e-8)) for beta in (beta1, beta3))
        progress = progress_of(beta3_warmup_steps, count)
        return jnp.where(progress < 1, jnp.exp(1 / (first + progress * (last - first))), beta3)

    scale = optax.contrib.scale_by_ademamix(
        beta1,
        beta2,
        beta3 if beta3_warmup_steps == 0 else warm_beta3,
        alpha if alpha_warmup_steps == 0 else warm_alpha,
        epsilon,
    )
    return _adam_like(scale, learning_rate, weight_decay, decay_mask, beta2, epsilon)


@optimizers.register("lion", traceable=True)
def lion(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.99,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Steps along the sign of a momentum (Chen et al. 2023).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Weight of the momentum, against the gradient, inside the sign.
        beta2: Decay rate of the momentum.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("lion")(1e-4, weight_decay=1.0)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    return optax.lion(learning_rate, beta1, beta2, weight_decay=weight_decay, mask=decay_mask)


def _adam_like(
    scale: optax.GradientTransformation,
    rate: Rate,
    weight_decay: float,
    decay_mask: Mask,
    beta2: float,
    epsilon: float,
) -> optax.GradientTransformation:
    chain = optax.chain(
        scale,
        optax.add_decayed_weights(weight_decay, decay_mask),
        optax.scale_by_learning_rate(rate),
    )
    return with_diagonal(
        chain, lambda state: adam_diagonal(state[0].nu, state[0].count, beta2, epsilon)
    )
