"""Bounds the memory of a computation by running it on a slice of the positions at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchharness.params.paths import Tree


def map_slices(function: Callable[..., Tree], count: int, *arrays_BxL: jax.Array) -> Tree:
    """Joins `function(first_position, *slices)` over at most `count` slices of the second axis.

    The backward pass recomputes each slice. The batch axis is left alone, so it stays sharded.
    """
    length = arrays_BxL[0].shape[1]
    size = -(-length // count)
    starts = jnp.arange(0, length, size)

    def split(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)])
        return padded.reshape(len(x), len(starts), size, *x.shape[2:]).swapaxes(0, 1)

    def join(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :length]

    of_slice = jax.checkpoint(lambda arguments: function(*arguments), prevent_cse=False)
    return jax.tree.map(join, jax.lax.map(of_slice, (starts, *map(split, arrays_BxL))))
