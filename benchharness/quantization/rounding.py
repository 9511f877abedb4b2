"""Fake quantization with a straight-through gradient, which is 0 for clipped values."""

import jax
import jax.numpy as jnp

_EPSILON = 2.0**-23


def quantize(
    x: jax.Array, bound: jax.Array | float, bits: int, unsigned: bool = False
) -> jax.Array:
    """Rounds `x` to a grid over [-bound, bound], or [0, bound) if unsigned. Keeps its dtype.

    Signed values round to the nearest of 2^bits - 1 levels. Unsigned ones round down, to 2^bits.
    """
    exact = jax.lax.stop_gradient(x).astype(jnp.promote_types(x.dtype, jnp.float32))
    limit = jax.lax.stop_gradient(bound) + _EPSILON
    if unsigned:
        scale = 2**bits / limit
        levels = jnp.clip(jnp.floor(exact * scale), 0, 2**bits - 1)
        unclipped = (exact >= 0) & (exact < limit)
    else:
        top = 2 ** (bits - 1) - 1
        scale = top / limit
        levels = jnp.floor(jnp.clip(exact * scale, -top, top) + 0.5)
        unclipped = jnp.abs(exact) <= limit
    # The second term is exactly 0, and only carries the gradient. jnp.clip would halve it on the
    # grid's first and last level.
    return (levels / scale).astype(x.dtype) + jnp.where(unclipped, x - jax.lax.stop_gradient(x), 0)


def largest_magnitude(x: jax.Array, channel_axes: tuple[int, ...]) -> jax.Array:
    """The largest absolute value per channel, in a shape that broadcasts against `x`."""
    others = tuple(axis for axis in range(x.ndim) if axis not in channel_axes)
    largest = jnp.abs(jax.lax.stop_gradient(x)).max(others, keepdims=True)
    return largest.astype(jnp.promote_types(x.dtype, jnp.float32))
