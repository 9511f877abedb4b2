"""The optimizer interface: optax's `init` and `update`, optional methods, and learning rates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask

EvalParams = Callable[[optax.OptState, Tree], Tree]
Preconditioner = Callable[[optax.OptState, Tree, Tree], Tree]
Rate = float | jax.Array | Callable[[Any], Any]


class Optimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation with optional attributes.

    Attributes:
        eval_params: `(state, params) -> params` to evaluate, if they differ from the trained ones.
        precondition: `(state, params, vector) -> P^(-1/2) vector`, with P the symmetric matrix for
            which the optimizer's step is `-learning_rate P^(-1) momentum`.
        group_names: `(params) -> {path: name}`, if tensors follow different update rules.
    """

    eval_params: EvalParams | None = None
    precondition: Preconditioner | None = None
    group_names: Callable[[Tree], dict[str, str]] | None = None


def as_optimizer(
    transformation: optax.GradientTransformation,
    *,
    eval_params: EvalParams | None = None,
    precondition: Preconditioner | None = None,
) -> Optimizer:
    """Wraps `transformation`, keeping its own optional methods unless others are given."""
    optimizer = Optimizer(*optax.with_extra_args_support(transformation))
    optimizer.eval_params = eval_params or getattr(transformation, "eval_params", None)
    optimizer.precondition = precondition or getattr(transformation, "precondition", None)
    return optimizer


def is_off(value: Any) -> bool:
    """Whether an hparam is None or 0. Those are never traced, so Python may branch on this."""
    return not isinstance(value, jax.Array) and not value


def with_diagonal(
    transformation: optax.GradientTransformation, diagonal: Callable[[Tree], Tree]
) -> Optimizer:
    """Adds a `precondition` method for the diagonal matrix with entries `diagonal(state)`."""

    def precondition(state: optax.OptState, params: Tree, vector: Tree) -> Tree:
        return jax.tree.map(lambda v, entry: v * jax.lax.rsqrt(entry), vector, diagonal(state))

    return as_optimizer(transformation, precondition=precondition)


def adam_diagonal(moment: Tree, count: jax.Array, beta2: float, epsilon: float) -> Tree:
    """Adam's denominator after `count` steps: sqrt(bias-corrected second moment) + epsilon."""
    corrected = optax.tree.bias_correction(moment, beta2, jnp.maximum(count, 1))
    return jax.tree.map(lambda v: jnp.sqrt(v) + epsilon, corrected)


def rate_at(rate: Rate, step: jax.Array) -> float | jax.Array:
    return rate(step) if callable(rate) else rate


def scaled(rate: Rate, factor: float) -> Rate:
    return (lambda step: factor * rate(step)) if callable(rate) else factor * rate


def decay_after(rate: Rate, weight_decay: float, mask: Mask) -> optax.GradientTransformation:
    """Decoupled weight decay, for an update that already includes the learning rate."""
    if is_off(weight_decay):
        return optax.identity()
    return optax.add_decayed_weights(scaled(rate, -weight_decay), mask)
