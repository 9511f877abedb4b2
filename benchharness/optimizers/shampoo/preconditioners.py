"""Shampoo's statistics and their inverse roots, for all the blocks of a model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchharness.optimizers.shampoo import sharding
from benchharness.optimizers.shampoo.blocking import Blocking, Factors
from benchharness.params.paths import Tree

Stacks = Mapping[str, sharding.Stack]
_MIN_EIGENVALUE = 1e-25
"""A floor for lambda_max: the statistics of a block without gradients decay to 0."""

_POWER_STEPS = 100
_MAX_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-5


class Matrices(NamedTuple):
    statistics: Stacks
    roots: Stacks
    failed_roots: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preconditioners:
    beta2: float
    epsilon: float
    statistics_period: int
    root_period: int
    root_method: str
    exponent_override: int
    max_error: float
    precision: lax.Precision
    is_sharded: bool

    def init(self, blocking: Blocking) -> Matrices:
        stacks = scaled_identities(blocking, self.epsilon), scaled_identities(blocking, 1.0)
        statistics, roots = jax.tree.map(sharding.sharded, stacks) if self.is_sharded else stacks
        return Matrices(statistics, roots, jnp.zeros((), jnp.int32))

    def update(self, blocking: Blocking, old: Matrices, grads: Tree, step: jax.Array) -> Matrices:
        new = _every(self.statistics_period, step, lambda m: self._add_to(blocking, m, grads), old)
        roots, failed = _every(
            self.root_period,
            step,
            lambda _: self._take_roots(blocking, new),
            (old.roots, old.failed_roots),
        )
        return Matrices(new.statistics, roots, failed)

    def _add_to(self, blocking: Blocking, old: Matrices, grads: Tree) -> Matrices:
        statistics = {}
        for name, grams in gram_matrices(blocking, grads, self.precision).items():
            stack = old.statistics[name]
            new_rows = sharding.rows_of(sharding.stored_like(stack, grams))
            rows = accumulate(sharding.rows_of(stack), new_rows, self.beta2)
            statistics[name] = sharding.stored_like(stack, rows)
        return old._replace(statistics=statistics)

    def _take_roots(self, blocking: Blocking, old: Matrices) -> tuple[Stacks, jax.Array]:
        roots, failed = {}, old.failed_roots
        for kind, count in blocking.counts.items():
            statistics, stale = old.statistics[kind.name], old.roots[kind.name]
            root_of = self._root_function(self.exponent_override or 2 * kind.rank)
            fresh, is_good = sharding.map_sharded(root_of, sharding.rows_of(statistics))
            is_good &= jnp.arange(len(fresh)) < count  # Padding stays 0, as checkpoints restore it.
            rows = jnp.where(is_good[:, None, None], fresh, sharding.rows_of(stale))
            roots[kind.name] = sharding.stored_like(stale, rows)
            failed += count - is_good.sum(dtype=jnp.int32)
        return roots, failed

    def _root_function(self, p: int) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
        def root_of(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
            with jax.default_matmul_precision(self.precision.name.lower()):
                root, error = _ROOT_METHODS[self.root_method](matrix, p, self.epsilon)
            return root, (error < self.max_error) & jnp.isfinite(root).all()

        return root_of


def full_roots(matrices: Matrices) -> Factors:
    """The inverse roots, replicated. Sharded ones are gathered, but stay sharded in the state."""
    return {name: sharding.gathered(stack) for name, stack in matrices.roots.items()}


def _every(period: int, step: jax.Array, change: Callable[[Tree], Tree], old: Tree) -> Tree:
    """Applies `change` at every `period`-th step."""
    return change(old) if period == 1 else lax.cond(step % period == 0, change, lambda x: x, old)


def in_float32(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), tree)


def scaled_identities(blocking: Blocking, scale: float) -> Factors:
    return {
        kind.name: jnp.tile(scale * jnp.eye(kind.size, dtype=jnp.float32), (count, 1, 1))
        for kind, count in blocking.counts.items()
    }


def accumulate(old: jax.Array, new: jax.Array, beta2: float) -> jax.Array:
    """An exponential moving average, or a sum if `beta2` is 1."""
    return beta2 * old + jnp.where(beta2 == 1, 1, 1 - beta2) * new


def gram_matrices(blocking: Blocking, grads: Tree, precision: lax.Precision) -> Factors:
    """G G^T, with G each block unfolded along each of its axes."""

    def gram(blocks: jax.Array, axis: int) -> jax.Array:
        unfolded = jnp.moveaxis(blocks, axis, 1).reshape(len(blocks), blocks.shape[axis], -1)
        return jnp.einsum("nik,njk->nij", unfolded, unfolded, precision=precision)

    return blocking.measure(grads, gram)


def multiply(blocking: Blocking, tree: Tree, matrices: Factors, precision: lax.Precision) -> Tree:
    """Each block times a matrix along each axis: L^T G R for a block G of rank 2."""

    def along(blocks: jax.Array, matrix: jax.Array, axis: int) -> jax.Array:
        last = jnp.moveaxis(blocks, axis, -1)
        product = jnp.einsum("n...i,nij->n...j", last, matrix, precision=precision)
        return jnp.moveaxis(product, -1, axis)

    return blocking.transform(tree, matrices, along)


def _root_by_eigh(matrix: jax.Array, p: int, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """Uses an eigendecomposition. The error is its largest residual, relative to lambda_max."""
    values, vectors = jnp.linalg.eigh(matrix)
    largest = jnp.maximum(values[-1], _MIN_EIGENVALUE)
    error = jnp.abs(matrix @ vectors - vectors * values).max() / largest
    # Rounding can make the eigenvalues of a singular matrix slightly negative.
    ridged = jnp.maximum(values, 0) + epsilon * largest
    return (vectors * ridged ** (-1 / p)) @ vectors.T, error


def _root_by_newton(matrix: jax.Array, p: int, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """The coupled iteration of Guo and Higham (2006), which needs only matrix products.

    Its invariant is M = root^p (S + ridge). The error is the largest entry of |M - I|.
    """
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    largest = jnp.maximum(_largest_eigenvalue(matrix), _MIN_EIGENVALUE)
    ridged = matrix / largest + epsilon * identity
    # It converges if the eigenvalues of the first M lie between 0 and p + 1.
    start = (p + 1) / (2 * jnp.linalg.norm(ridged))

    def error(m: jax.Array) -> jax.Array:
        return jnp.abs(m - identity).max()

    def is_unfinished(carry: tuple[jax.Array, ...]) -> jax.Array:
        steps, m, _ = carry
        return (steps < _MAX_NEWTON_STEPS) & (error(m) > _NEWTON_TOLERANCE)

    def improve(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        steps, m, root = carry
        correction = identity + (identity - m) / p
        return steps + 1, jnp.linalg.matrix_power(correction, p) @ m, root @ correction

    first: tuple[jax.Array, ...] = jnp.int32(0), start * ridged, start ** (1 / p) * identity
    _, m, root = jax.lax.while_loop(is_unfinished, improve, first)
    return root * largest ** (-1 / p), error(m)


def square_root(matrix: jax.Array) -> jax.Array:
    """The symmetric square root of a positive semi-definite matrix."""
    values, vectors = jnp.linalg.eigh(matrix)
    return jnp.matmul(vectors * jnp.sqrt(jnp.maximum(values, 0)), vectors.T, precision="highest")


def _largest_eigenvalue(matrix: jax.Array) -> jax.Array:
    # With entries near 1, the squares in a norm neither overflow nor underflow.
    scale = jnp.maximum(matrix.diagonal().max(), _MIN_EIGENVALUE)
    unit = matrix / scale

    def iterate(_: int, vector: jax.Array) -> jax.Array:
        image = unit @ vector
        return image / jnp.maximum(jnp.linalg.norm(image), _MIN_EIGENVALUE)

    start = jnp.asarray(np.random.RandomState(0).normal(size=len(matrix)), matrix.dtype)
    vector = jax.lax.fori_loop(0, _POWER_STEPS, iterate, start)
    return scale * (vector @ unit @ vector)


# Each gives the inverse root (S + epsilon lambda_max I)^(-1/p), and its error.
_ROOT_METHODS = {"eigh": _root_by_eigh, "newton": _root_by_newton}
