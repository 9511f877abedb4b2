"""A convolution whose kernel gradient is several times faster on a CPU.

XLA computes it as a convolution whose window is the whole image. Here it is a matrix product, over
a few images at a time so that they stay in the processor's cache. The rule is for forward mode, and
JAX transposes it, so Hessian and Gauss-Newton products work too.
"""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

Padding = tuple[tuple[int, int], ...]

_NUMBERS_PER_CORE = 2**19


def convolution(x: Any, kernel: Any, strides: Any, padding: Any, **options: Any) -> jax.Array:
    """`lax.conv_general_dilated` as Linen calls it, which is with the channels last."""
    spacings = *strides, *options["lhs_dilation"], *options["rhs_dilation"]
    is_plain = x.ndim == 4 and {*spacings, options["feature_group_count"]} == {1}

    def usual(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    is_empty = 0 in (x.size, jax.eval_shape(usual, x, kernel).size)
    # In half precision, the sum over the groups of images would round too much.
    if not is_plain or is_empty or x.dtype not in (jnp.float32, jnp.float64):
        return usual(x, kernel)
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    return _plain(x, kernel, tuple(map(tuple, padding)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _plain(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    return _by_xla(x, kernel, padding)


@functools.partial(_plain.defjvp, symbolic_zeros=True)
def _plain_jvp(padding: Padding, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (x_dot, kernel_dot) = primals, tangents
    terms = []
    if not isinstance(x_dot, SymbolicZero):
        terms.append(_by_xla(x_dot, kernel, padding))
    if not isinstance(kernel_dot, SymbolicZero):
        terms.append(_by_products(x, kernel_dot, padding))
    return _plain(x, kernel, padding), functools.reduce(jnp.add, terms)


def _by_xla(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=layout)


@functools.partial(jax.jit, static_argnums=2)  # Layers of one shape are then traced once.
def _by_products(x_BxHxWxI: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """Shifts rows before the product and columns after it: a 3x3 kernel copies 3 images, not 9."""
    batch, height, width, _ = x_BxHxWxI.shape
    rows, columns, inputs, outputs = kernel.shape
    (top, bottom), (left, right) = padding
    matrix = kernel.swapaxes(1, 2).reshape(rows * inputs, columns * outputs)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or every group's copies are kept.
    def convolve(images: jax.Array) -> jax.Array:
        # The barriers keep padding out of the copies, which it would make twice as slow.
        tall = lax.optimization_barrier(_window(images, 1, top, bottom))
        joined = jnp.concatenate([_window(tall, 1, -i, i + 1 - rows) for i in range(rows)], -1)
        products = joined.reshape(-1, rows * inputs) @ matrix
        parts = jnp.split(products.reshape(*joined.shape[:-1], -1), columns, -1)
        terms = [_window(part, 2, columns - 1 - j, j) for j, part in enumerate(parts)]
        wide = lax.optimization_barrier(functools.reduce(jnp.add, terms))
        return _window(wide, 2, left + 1 - columns, right + 1 - columns)

    # All the machine's cores, not the process's: the size decides the rounding.
    most = max(_NUMBERS_PER_CORE * (os.cpu_count() or 1) // (height * width * max(matrix.shape)), 1)
    size = next(n for n in range(most, 0, -1) if batch % n == 0)
    groups = lax.map(convolve, x_BxHxWxI.reshape(-1, size, height, width, inputs))
    return groups.reshape(batch, *groups.shape[2:])


def _window(images: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    """Pads `axis` with zeros at each end, or crops it where the amount is negative."""
    amounts = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(images.ndim)]
    return lax.pad(images, jnp.zeros((), images.dtype), amounts)
