"""Shampoo's statistics and their inverse roots, for all the blocks of a model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from benchharness.optimizers.shampoo import sharding
from benchharness.optimizers.shampoo.blocking import Blocking, Factors
from benchharness.optimizers.shampoo.roots import ROOT_METHODS
from benchharness.optimizers.shampoo.statistics import accumulate, gram_matrices, scaled_identities
from benchharness.params.paths import Tree

Stacks = Mapping[str, sharding.Stack]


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
                root, error = ROOT_METHODS[self.root_method](matrix, p, self.epsilon)
            return root, (error < self.max_error) & jnp.isfinite(root).all()

        return root_of


def full_roots(matrices: Matrices) -> Factors:
    """The inverse roots, replicated. Sharded ones are gathered, but stay sharded in the state."""
    return {name: sharding.gathered(stack) for name, stack in matrices.roots.items()}


def _every(period: int, step: jax.Array, change: Callable[[Tree], Tree], old: Tree) -> Tree:
    """Applies `change` at every `period`-th step."""
    return change(old) if period == 1 else lax.cond(step % period == 0, change, lambda x: x, old)
