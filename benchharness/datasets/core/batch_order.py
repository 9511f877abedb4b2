"""The order of training examples: a new permutation each epoch, computed rather than stored.

The same code runs in NumPy for streamed data and inside the compiled step for data on the device.
Stored trials resume through it, so its results must never change.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROUNDS = 4
_FIXED_SEED = 0x5EED


def training_indices(seed: int, start: int, count: int, size: int) -> np.ndarray:
    """The examples at positions `start` to `start + count` of an endless run of epochs."""
    epochs, offsets = np.divmod(np.arange(start, start + count, dtype=np.uint64), np.uint64(size))
    keys = _epoch_keys(np.array([seed], np.uint32), epochs.astype(np.uint32))
    return _permute(offsets, keys, size).astype(np.int64)


def traced_training_indices(
    seed: jax.Array, step: jax.Array, count: int, size: int, with_loop: bool = True
) -> jax.Array:
    """`training_indices(seed, step * count, count, size)`, for sizes below 2^31."""
    epoch, offset = _divmod_product(step.astype(jnp.uint32), count, size)
    later, offsets = jnp.divmod(offset + jnp.arange(count, dtype=jnp.uint32), jnp.uint32(size))
    if with_loop:
        return _permute(offsets, _epoch_keys(seed, epoch + later), size).astype(jnp.int32)
    epochs = epoch + jnp.arange(-(-count // size) + 1, dtype=jnp.uint32)
    return _permute_by_table(offsets, later, _epoch_keys(seed, epochs), size).astype(jnp.int32)


def fixed_shuffle(positions: np.ndarray, size: int) -> np.ndarray:
    """The examples at `positions` of a shuffle that ignores the seed, for subsets and splits."""
    keys = _mix(np.array([_FIXED_SEED], np.uint32))
    return _permute(positions.astype(np.uint64), keys, size).astype(np.int64)


def example_seeds(seed: int, start: int, count: int) -> np.ndarray:
    """For each position, a row of numbers that seeds that example's augmentation."""
    positions = np.arange(start, start + count, dtype=np.uint64)
    return np.stack([np.full(count, seed, np.uint64), positions], axis=1)


def _mix(x: Any) -> Any:
    """A 32-bit hash: MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _epoch_keys(seed: Any, epochs: Any) -> Any:
    return _mix(_mix(seed + np.uint32(0x9E3779B9)) + epochs)


def _grid(size: int) -> tuple[int, int]:
    columns = math.isqrt(size - 1) + 1
    return -(-size // columns), columns


def _shuffle(x: Any, keys: Any, size: int) -> Any:
    """A Feistel network over a grid just larger than `size`."""
    (rows, columns), index = _grid(size), x.dtype.type
    row, column = (part.astype(np.uint32) for part in divmod(x, index(columns)))
    for number in range(_ROUNDS):
        key = _mix(keys + np.uint32(number))
        # The top bit is dropped so that the sums cannot wrap.
        row = (row + (_mix(column ^ key) >> 1)) % np.uint32(rows)
        column = (column + (_mix(~row ^ key) >> 1)) % np.uint32(columns)
    return row.astype(x.dtype) * index(columns) + column.astype(x.dtype)


def _permute(offsets: Any, keys: Any, size: int) -> Any:
    """Shuffles again and again, until the result is below `size`."""
    shuffle = functools.partial(_shuffle, keys=keys, size=size)
    if isinstance(offsets, np.ndarray):
        x = shuffle(offsets)
        while (outside := x >= size).any():
            x = np.where(outside, shuffle(x), x)
        return x

    def walk(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x = jnp.where(carry[1], shuffle(carry[0]), carry[0])
        return x, x >= size

    start = offsets, jnp.ones(offsets.shape, bool)
    return jax.lax.while_loop(lambda carry: carry[1].any(), walk, start)[0]


def _permute_by_table(
    offsets: jax.Array, epochs: jax.Array, keys: jax.Array, size: int
) -> jax.Array:
    """`_permute(offsets, keys[epochs], size)`, in a number of operations that is known beforehand.

    Fewer than sqrt(size) points of the grid lie outside. A table has where each of them leads,
    and looking the table up in itself doubles the length of the walks that it covers.
    """
    x = _shuffle(offsets, keys[epochs], size)
    if not (outside := math.prod(_grid(size)) - size):
        return x
    table = _shuffle(jnp.arange(size, size + outside, dtype=jnp.uint32), keys[:, None], size)

    def followed(points: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.where(points >= size, table[rows, jnp.maximum(points, size) - size], points)

    for _ in range((outside - 1).bit_length()):
        table = followed(table, jnp.arange(len(keys))[:, None])
    return followed(x, epochs)


def _divmod_product(step: jax.Array, count: int, size: int) -> tuple[jax.Array, jax.Array]:
    """`divmod(step * count, size)` by long multiplication, since the product can exceed 32 bits."""
    modulus = jnp.uint32(size)
    base = 2**32 // size  # The largest for which remainder * base cannot wrap.
    digits = []
    remaining = count
    while remaining:
        remaining, digit = divmod(remaining, min(base, 2**31))
        digits.append(digit)
    whole, part = jnp.divmod(step, modulus)
    quotient = remainder = jnp.uint32(0)
    for digit in reversed(digits):
        shift = jnp.uint32(min(base, 2**31))
        shifted, remainder = jnp.divmod(remainder * shift, modulus)
        added, rest = jnp.divmod(part * jnp.uint32(digit), modulus)
        carried, remainder = jnp.divmod(remainder + rest, modulus)
        quotient = quotient * shift + shifted + added + carried
    return whole * jnp.uint32(count) + quotient, remainder
