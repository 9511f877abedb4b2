"""Replaces Linen's matmuls and convolutions with equivalents that train faster on a CPU."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax import lax

from benchharness.runtime import devices
from benchharness.runtime.cpu.convolution import convolution
from benchharness.runtime.layer_override import swapped


def intercepting() -> contextlib.AbstractContextManager:
    # On several devices the batch is sharded, and a loop over it would gather it.
    helps = devices.platform() == "cpu" and devices.mesh().size == 1
    return nn.intercept_methods(_intercept) if helps else contextlib.nullcontext()


def _intercept(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    swap: contextlib.AbstractContextManager = contextlib.nullcontext()
    # Not subclasses, which may lay out their products in other ways.
    if type(layer) is nn.Conv and layer.conv_general_dilated is None:
        swap = swapped(layer, "conv_general_dilated", convolution)
    elif isinstance(layer, nn.Dense | nn.DenseGeneral) and layer.dot_general is None:
        swap = swapped(layer, "dot_general", _as_matrices)
    with swap:
        return method(*args, **kwargs)


def _as_matrices(x: jax.Array, kernel: jax.Array, axes: Any, **options: Any) -> jax.Array:
    """`lax.dot_general` as a 2-D matmul, whose gradient is faster than with more axes."""
    (x_axes, kernel_axes), (batched, _) = axes
    kept = x.ndim - len(x_axes)
    if batched or (*x_axes, *kernel_axes) != (*range(kept, x.ndim), *range(len(x_axes))):
        return lax.dot_general(x, kernel, axes, **options)
    rows, contracted, columns = x.shape[:kept], x.shape[kept:], kernel.shape[len(x_axes) :]
    left = x.reshape(math.prod(rows), math.prod(contracted))
    right = kernel.reshape(math.prod(contracted), math.prod(columns))
    return lax.dot(left, right, **options).reshape(*rows, *columns)
