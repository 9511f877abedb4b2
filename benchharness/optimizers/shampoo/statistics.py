"""Computes the statistics of blocks, and multiplies blocks by their preconditioners."""

import jax
import jax.numpy as jnp
from jax import lax

from benchharness.optimizers.shampoo.blocking import Blocking, Factors
from benchharness.params.paths import Tree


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
