"""KL-Shampoo: Shampoo whose two statistics jointly minimize a Kullback-Leibler divergence."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchharness.hyperparameters.bounds import BelowOne, Count, NonNegative, Positive, PositiveInt
from benchharness.optimizers.core.matrices import per_stack, with_adam_for_the_rest, zero_stack
from benchharness.optimizers.core.rates import Rate
from benchharness.optimizers.shampoo.sharding import map_rows
from benchharness.optimizers.shampoo.sides import (
    Sides,
    accumulated,
    initial_sides,
    into_bases,
    out_of_bases,
    step_then_decay,
)
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.params.roles import TensorRole
from benchharness.registry import optimizers


class KlState(NamedTuple):
    """`eigenvalues` has a vector for each side, whether or not that side is rotated."""

    sides: Sides
    eigenvalues: tuple[jax.Array, ...]
    mu: jax.Array


@optimizers.register("kl_shampoo", traceable=True)
def kl_shampoo(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.98,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    precondition_frequency: PositiveInt = 10,
    initial_eigenvalue: Positive = 0.1,
    max_precond_dim: Count = 10_000,
) -> optax.GradientTransformation:
    """Shampoo with coupled statistics and no grafting (Lin et al. 2025), and AdamW for vectors.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Decay rate of the momentum.
        beta2: Decay rate of the statistics, their eigenvalues and AdamW's second moment.
        epsilon: Added to the denominators of both KL-Shampoo and AdamW.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        precondition_frequency: Steps between updates of the eigenbases.
        initial_eigenvalue: The value at which all eigenvalues start.
        max_precond_dim: A longer side of a matrix gets a diagonal statistic.

    Example:
        >>> optimizer = bh.registry.optimizers.get("kl_shampoo")(3e-3, weight_decay=0.1)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """

    def init(role: TensorRole) -> KlState:
        sizes = role.fan_in, role.fan_out
        values = tuple(jnp.full((role.stack, n), initial_eigenvalue, jnp.float32) for n in sizes)
        return KlState(initial_sides(role, max_precond_dim), values, zero_stack(role))

    def start(grad: jax.Array, state: KlState, count: jax.Array) -> Tree:
        factors = [matrix / math.sqrt(matrix.shape[1]) for matrix in (grad, grad.T)]
        sides = tuple(s and s.with_exact_basis() for s in accumulated(state.sides, factors, beta2))
        return jnp.zeros_like(grad), state._replace(sides=sides)

    def advance(grad: jax.Array, state: KlState, count: jax.Array) -> Tree:
        mu = beta1 * state.mu + (1 - beta1) * grad
        left, right = map(jnp.sqrt, state.eigenvalues)
        diagonal = jnp.outer(left, right) + epsilon
        step = out_of_bases(into_bases(mu, state.sides) / diagonal, state.sides)
        sides, eigenvalues = _estimates(grad, state, beta2)
        sides = lax.cond(
            count % precondition_frequency == 0,
            lambda: tuple(side and side.after_power_iteration() for side in sides),
            lambda: sides,
        )
        return step, KlState(sides, eigenvalues, mu)

    def update(role: TensorRole, grads: jax.Array, state: Tree, count: jax.Array) -> Tree:
        with jax.default_matmul_precision("highest"):
            return map_rows(
                lambda grad, own: lax.cond(count == 0, start, advance, grad, own, count),
                grads,
                state,
            )

    matrices = optax.chain(
        per_stack(init, update), step_then_decay(learning_rate, weight_decay, decay_mask)
    )
    vectors = optax.adamw(
        learning_rate, beta1, beta2, epsilon, weight_decay=weight_decay, mask=decay_mask
    )
    return with_adam_for_the_rest("kl_shampoo", matrices, vectors)


def _estimates(
    grad: jax.Array, state: KlState, decay: float
) -> tuple[Sides, tuple[jax.Array, ...]]:
    """Updates each side's statistic and eigenvalues from the gradient, whitened by the other."""
    factors, eigenvalues = [], []
    for axis, matrix in enumerate((grad, grad.T)):
        size, other_size = matrix.shape
        factor = into_bases(matrix, (None, state.sides[1 - axis]))
        factor *= lax.rsqrt(other_size * state.eigenvalues[1 - axis])
        observed = jnp.sum(into_bases(factor, (state.sides[axis], None)) ** 2, axis=1)
        floor = min(max(size, 10), 4000) ** -2  # The authors' cap on the inverse square root.
        factors.append(factor)
        average = decay * state.eigenvalues[axis] + (1 - decay) * observed
        eigenvalues.append(jnp.maximum(average, floor))
    return accumulated(state.sides, factors, decay), tuple(eigenvalues)
