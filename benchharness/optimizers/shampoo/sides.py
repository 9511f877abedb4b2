"""What SOAP and KL-Shampoo share when they take whole matrices: an eigenbasis for each side."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchharness.optimizers.core.rates import Rate, rate_at
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.params.roles import TensorRole


class Side(NamedTuple):
    """The statistic of a matrix's rows or columns. Its eigenvectors are the columns of `basis`."""

    statistic: jax.Array
    basis: jax.Array

    def with_exact_basis(self) -> "Side":
        return self._replace(basis=jnp.linalg.eigh(self.statistic).eigenvectors[:, ::-1])

    def after_power_iteration(self) -> "Side":
        return self._replace(basis=jnp.linalg.qr(self.statistic @ self.basis).Q)


Sides = tuple[Side | None, ...]
"""For the fan-in, then the fan-out. A side that is not rotated is None."""


def initial_sides(tensor: TensorRole, max_size: int) -> Sides:
    def side(size: int) -> Side:
        identities = jnp.tile(jnp.eye(size, dtype=jnp.float32), (tensor.stack, 1, 1))
        return Side(jnp.zeros_like(identities), identities)

    return tuple(side(n) if n <= max_size else None for n in (tensor.fan_in, tensor.fan_out))


def accumulated(sides: Sides, factors: Sequence[jax.Array], decay: float) -> Sides:
    """Moves each side's statistic towards F F^T, for its own factor F."""
    return tuple(
        side and side._replace(statistic=decay * side.statistic + (1 - decay) * factor @ factor.T)
        for side, factor in zip(sides, factors, strict=True)
    )


def into_bases(matrix: jax.Array, sides: Sides) -> jax.Array:
    left, right = sides
    matrix = left.basis.mT @ matrix if left else matrix
    return matrix @ right.basis if right else matrix


def out_of_bases(matrix: jax.Array, sides: Sides) -> jax.Array:
    left, right = sides
    matrix = left.basis @ matrix if left else matrix
    return matrix @ right.basis.mT if right else matrix


def step_then_decay(rate: Rate, weight_decay: float, mask: Mask) -> optax.GradientTransformation:
    """w <- (1 - r decay) (w - r u), in the authors' order. Their first step has no decay."""

    def init(params: Tree) -> optax.ScaleByScheduleState:
        return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))

    def update(steps: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        shrinkage = jnp.where(state.count > 0, rate_at(rate, state.count) * weight_decay, 0)
        steps = jax.tree.map(lambda u, w: (u - shrinkage * (w + u)).astype(u.dtype), steps, params)
        return steps, optax.ScaleByScheduleState(optax.safe_increment(state.count))

    decay = optax.GradientTransformation(init, update)
    return optax.chain(
        optax.scale_by_learning_rate(rate), decay if mask is None else optax.masked(decay, mask)
    )
