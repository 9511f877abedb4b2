"""Adam and its relatives. Decay is decoupled: it joins the direction, before the rate."""

import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative
from benchharness.optimizers.diagonal import adam_diagonal, with_diagonal
from benchharness.optimizers.rates import Rate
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
    """AdamW (Loshchilov and Hutter 2019)."""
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
    """AdamW with Nesterov momentum (Dozat 2016)."""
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
    """AdamW that divides by the gradient's deviation from its mean (Zhuang et al. 2020)."""
    scale = optax.scale_by_belief(beta1, beta2, epsilon, eps_root=epsilon)
    return _adam_like(scale, learning_rate, weight_decay, decay_mask, beta2, epsilon)


@optimizers.register("ademamix", traceable=True)
def ademamix(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    beta3: BelowOne = 0.9999,
    alpha: NonNegative = 5.0,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """AdamW plus `alpha` times a second, slow momentum (Pagliardini et al. 2024)."""
    scale = optax.contrib.scale_by_ademamix(beta1, beta2, beta3, alpha, epsilon)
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
    """Steps along the sign of a momentum (Chen et al. 2023)."""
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
