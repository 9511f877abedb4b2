"""Max-pooling whose gradient has no scatter on a GPU."""

import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.runtime import devices


def max_pool(x_BxHxWxC: jax.Array, size: int, stride: int, padding: Any) -> jax.Array:
    """`nn.max_pool` with a square window. `padding` is `SAME`, or a pair for each spatial axis.

    XLA's own gradient is a scatter on a GPU, whose deterministic form sorts all its indices.
    """
    window, strides = (size, size), (stride, stride)
    if devices.platform() != "gpu":
        return nn.max_pool(x_BxHxWxC, window, strides, padding)
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x_BxHxWxC.shape[1:3], window, strides, padding)
    padded = jnp.pad(x_BxHxWxC, ((0, 0), *padding, (0, 0)), constant_values=-jnp.inf)
    count, height, width, channels = padded.shape
    largest, *others = (
        jax.lax.slice(
            padded,
            (0, row, column, 0),
            (count, height - size + row + 1, width - size + column + 1, channels),
            (1, *strides, 1),
        )
        for row, column in itertools.product(range(size), repeat=2)
    )
    for other in others:
        # The first of equal values gets the whole gradient, as in XLA. `maximum` would split it.
        largest = jnp.where((other > largest) | jnp.isnan(other), other, largest)
    return largest
