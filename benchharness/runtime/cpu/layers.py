"""Gives Linen's layers products that are the same to rounding, and faster to train on a CPU."""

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
    # Among several devices the batch is divided, and a loop over it would gather it again.
    helps = devices.platform() == "cpu" and devices.mesh().size == 1
    return nn.intercept_methods(_call) if helps else contextlib.nullcontext()


def _call(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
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
    """`lax.dot_general`, whose gradient is slower with more axes, as over tokens and heads."""
    (of_x, of_kernel), (batched, _) = axes
    kept = x.ndim - len(of_x)
    if batched or (*of_x, *of_kernel) != (*range(kept, x.ndim), *range(len(of_x))):
        return lax.dot_general(x, kernel, axes, **options)
    rows, summed, columns = x.shape[:kept], x.shape[kept:], kernel.shape[len(of_x) :]
    left = x.reshape(math.prod(rows), math.prod(summed))
    right = kernel.reshape(math.prod(summed), math.prod(columns))
    return lax.dot(left, right, **options).reshape(*rows, *columns)
