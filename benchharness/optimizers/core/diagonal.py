"""Exposes the diagonal preconditioner of Adam-like optimizers, for curvature measurements."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from benchharness.optimizers.core.protocol import Optimizer, as_optimizer
from benchharness.params.paths import Tree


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
