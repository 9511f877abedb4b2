"""The preconditioners of optimizers that divide each coordinate by the root of a second moment."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from benchharness.optimizers.protocol import Optimizer, offering
from benchharness.params.paths import Tree


def with_diagonal(
    transformation: optax.GradientTransformation, diagonal: Callable[[Tree], Tree]
) -> Optimizer:
    """Offers the preconditioner whose entries are `diagonal(state)`."""

    def precondition(state: optax.OptState, params: Tree, vector: Tree) -> Tree:
        return jax.tree.map(lambda v, entry: v * jax.lax.rsqrt(entry), vector, diagonal(state))

    return offering(transformation, precondition=precondition)


def adam_diagonal(moment: Tree, count: jax.Array, beta2: float, epsilon: float) -> Tree:
    """sqrt(v) + epsilon, with v the second moment of `count` steps, corrected for its bias."""
    corrected = optax.tree.bias_correction(moment, beta2, jnp.maximum(count, 1))
    return jax.tree.map(lambda v: jnp.sqrt(v) + epsilon, corrected)
