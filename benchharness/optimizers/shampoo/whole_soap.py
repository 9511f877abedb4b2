"""SOAP as its authors' program has it: on whole matrices, with no merging and no blocks."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchharness.optimizers.core.matrices import is_matrix, per_stack, zero_stack
from benchharness.optimizers.core.protocol import Optimizer, as_optimizer
from benchharness.optimizers.core.rates import Rate
from benchharness.optimizers.core.roles import role_finder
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

_AUTHORS_MAX_SIDE = 10_000


def longest_rotated_side(tensor: TensorRole, max_precond_dim: int | None) -> int:
    if not is_matrix(tensor):
        return 0
    if max_precond_dim is not None:
        return max_precond_dim
    # With neither side rotated, a hidden matrix would get plain Adam.
    shorter = min(tensor.fan_in, tensor.fan_out) if tensor.role == "hidden" else 0
    return max(_AUTHORS_MAX_SIDE, shorter)


class WholeSoapState(NamedTuple):
    """`mu` is in parameter space, and `nu` in the eigenbases."""

    sides: Sides
    mu: jax.Array
    nu: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class WholeSoap:
    beta1: float
    beta2: float
    epsilon: float
    frequency: int
    max_size: int | None
    precision: lax.Precision

    def optimizer(self, rate: Rate, weight_decay: float, decay_mask: Mask) -> Optimizer:
        roles_of = role_finder()

        def precondition(state: Tree, params: Tree, vector: Tree) -> Tree:
            def divide(role: TensorRole, tensor: jax.Array, own: WholeSoapState) -> jax.Array:
                diagonal = self._diagonal(own.nu, jnp.maximum(state[0].count - 1, 1))
                rotated = into_bases(role.to_matrices(tensor), own.sides)
                return role.from_matrices(out_of_bases(rotated / jnp.sqrt(diagonal), own.sides))

            with jax.default_matmul_precision(self.precision.name.lower()):
                return roles_of(vector).map(divide, vector, state[0].tensors)

        chain = optax.chain(
            per_stack(self._init, self._update), step_then_decay(rate, weight_decay, decay_mask)
        )
        return as_optimizer(chain, precondition=precondition)

    def _init(self, role: TensorRole) -> WholeSoapState:
        sides = initial_sides(role, longest_rotated_side(role, self.max_size))
        return WholeSoapState(sides, zero_stack(role), zero_stack(role))

    def _update(self, role: TensorRole, grads: jax.Array, state: Tree, count: jax.Array) -> Tree:
        def one(grad: jax.Array, own: WholeSoapState) -> Tree:
            return lax.cond(
                count == 0, self._start, functools.partial(self._step, count), grad, own
            )

        with jax.default_matmul_precision(self.precision.name.lower()):
            return map_rows(one, grads, state)

    def _start(self, grad: jax.Array, state: WholeSoapState) -> Tree:
        sides = accumulated(state.sides, (grad, grad.T), self.beta2)
        sides = tuple(side and side.with_exact_basis() for side in sides)
        return jnp.zeros_like(grad), state._replace(sides=sides)

    def _step(self, count: jax.Array, grad: jax.Array, state: WholeSoapState) -> Tree:
        mu = self.beta1 * state.mu + (1 - self.beta1) * grad
        nu = self.beta2 * state.nu + (1 - self.beta2) * into_bases(grad, state.sides) ** 2
        mean = into_bases(mu, state.sides) / (1 - self.beta1**count)
        step = out_of_bases(mean / self._diagonal(nu, count), state.sides)
        state = WholeSoapState(accumulated(state.sides, (grad, grad.T), self.beta2), mu, nu)
        return step, lax.cond(count % self.frequency == 0, _refreshed, lambda same: same, state)

    def _diagonal(self, nu: jax.Array, count: jax.Array) -> jax.Array:
        """Unlike in AdamW, epsilon is added before the bias correction."""
        return (jnp.sqrt(nu) + self.epsilon) / jnp.sqrt(1 - self.beta2**count)


def _refreshed(state: WholeSoapState) -> WholeSoapState:
    """Sorts each basis and the second moment by estimated eigenvalue, then improves the basis."""
    sides, nu = list(state.sides), state.nu
    for axis, side in enumerate(state.sides):
        if side:
            eigenvalues = jnp.sum(side.basis * (side.statistic @ side.basis), axis=0)
            order = jnp.argsort(eigenvalues, descending=True)
            sides[axis] = side._replace(basis=side.basis[:, order]).after_power_iteration()
            nu = nu.take(order, axis)
    return WholeSoapState(tuple(sides), state.mu, nu)
