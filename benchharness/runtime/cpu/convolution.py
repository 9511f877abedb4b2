"""A convolution as matrix products, for the layers that XLA is slow at on a CPU.

Those have a small kernel, and few channels or an even smaller image. The products take a few images
at a time, so that they stay in the processor's cache. JAX derives every derivative.
"""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Padding = tuple[tuple[int, int], ...]

_MAX_CHANNELS = 32
_MAX_TAPS = 7
_NUMBERS_PER_CORE = 2**19


def convolution(x: Any, kernel: Any, strides: Any, padding: Any, **options: Any) -> jax.Array:
    """`lax.conv_general_dilated` as Linen calls it, which is with the channels last."""
    dilations_and_groups = (
        *options["lhs_dilation"],
        *options["rhs_dilation"],
        options["feature_group_count"],
    )
    # In half precision, the sum over the groups of images would round too much.
    is_plain = (
        x.ndim == 4
        and x.size
        and {*dilations_and_groups} == {1}
        and x.dtype in ("float32", "float64")
    )
    if is_plain:
        image, pads = x.shape[1:3], padding
        if isinstance(padding, str):
            pads = lax.padtype_to_pads(image, kernel.shape[:2], strides, padding)
        if _is_faster_as_matmul(image, kernel.shape, strides, pads):
            outputs = _convolve_by_matmul(x, *_trim_kernel(image, kernel, strides, pads))
            return outputs[:, :: strides[0], :: strides[1]]
    return lax.conv_general_dilated(x, kernel, strides, padding, **options)


def _is_faster_as_matmul(
    image: tuple[int, ...], kernel: tuple[int, ...], strides: Any, padding: Any
) -> bool:
    rows, columns, *channels = kernel
    height = image[0] + sum(padding[0]) - rows + 1
    width = image[1] + sum(padding[1]) - columns + 1
    if min(height, width) < 1 or max(rows, columns) > _MAX_TAPS:
        return False
    is_narrow = max(channels) <= _MAX_CHANNELS and rows * columns > 1 and max(strides) == 1
    wastes_little = 2 * width >= image[1]  # Every column of the image is multiplied.
    return (is_narrow and wastes_little) or (image[0] < rows and image[1] < columns)


def _trim_kernel(
    image: tuple[int, ...], kernel: jax.Array, strides: Any, padding: Any
) -> tuple[jax.Array, Padding]:
    """Drops the kernel's outer rows and columns that only ever multiply padding."""
    remaining = []
    for axis, (size, stride, (before, after)) in enumerate(
        zip(image, strides, padding, strict=True)
    ):
        taps = kernel.shape[axis]
        after -= (before + size + after - taps) % stride  # Padding that no window reaches.
        first = min(max(taps - size - after, 0), taps - 1)
        stop = max(min(size + before, taps), first + 1)
        kernel = lax.slice_in_dim(kernel, first, stop, axis=axis)
        remaining.append((before - first, after - (taps - stop)))
    return kernel, tuple(remaining)


@functools.partial(jax.jit, static_argnums=2)  # Layers of one shape are then traced once.
def _convolve_by_matmul(x_BxHxWxI: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """Shifts rows before the product and columns after it: a 3x3 kernel copies 3 images, not 9."""
    rows, columns, inputs, outputs = kernel.shape
    vertical, (left, right) = padding
    if columns > 1 and columns * inputs <= outputs:  # The inputs are then the cheaper to shift.
        shifted = _shifted_copies(x_BxHxWxI, 2, columns, (left, right))
        return _convolve_by_matmul(
            shifted, kernel.reshape(rows, 1, -1, outputs), (vertical, (0, 0))
        )
    batch, height, width, _ = x_BxHxWxI.shape
    matrix = kernel.swapaxes(1, 2).reshape(rows * inputs, columns * outputs)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or the backward pass keeps all copies.
    def convolve(images: jax.Array) -> jax.Array:
        joined = _shifted_copies(images, 1, rows, vertical)
        products = joined.reshape(-1, rows * inputs) @ matrix
        parts = jnp.split(products.reshape(*joined.shape[:-1], -1), columns, -1)
        terms = [_pad_or_crop(part, 2, columns - 1 - j, j) for j, part in enumerate(parts)]
        wide = lax.optimization_barrier(functools.reduce(jnp.add, terms))
        return _pad_or_crop(wide, 2, left + 1 - columns, right + 1 - columns)

    # `cpu_count`, not the affinity: the group size affects rounding, so pinning must not change it.
    max_group_size = max(
        _NUMBERS_PER_CORE * (os.cpu_count() or 1) // (height * width * max(matrix.shape)), 1
    )
    size = next(n for n in range(max_group_size, 0, -1) if batch % n == 0)
    groups = lax.map(convolve, x_BxHxWxI.reshape(-1, size, height, width, inputs))
    return groups.reshape(batch, *groups.shape[2:])


def _shifted_copies(images: jax.Array, axis: int, taps: int, ends: tuple[int, int]) -> jax.Array:
    """im2col along `axis`: a shifted copy per tap, concatenated along the channels."""
    # The barrier keeps padding out of the copies, which it would make twice as slow.
    padded = lax.optimization_barrier(_pad_or_crop(images, axis, *ends))
    return jnp.concatenate([_pad_or_crop(padded, axis, -i, i + 1 - taps) for i in range(taps)], -1)


def _pad_or_crop(images: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    """Pads `axis` with zeros at each end, or crops it where the amount is negative."""
    amounts = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(images.ndim)]
    return lax.pad(images, jnp.zeros((), images.dtype), amounts)
