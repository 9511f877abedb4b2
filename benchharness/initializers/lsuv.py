"""Layer-sequential unit-variance initialization (Mishkin and Matas 2016)."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Positive, PositiveInt
from benchharness.initializers.context import InitContext
from benchharness.initializers.kernels import redraw_kernels
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.params.roles import matrix_shape
from benchharness.registry import initializers

_NO_RESPONSE = 1e-3


@initializers.register("lsuv")
def lsuv(
    params: Tree,
    context: InitContext,
    *,
    lsuv_tolerance: Positive = 0.01,
    lsuv_max_steps: PositiveInt = 10,
) -> Tree:
    """Draws orthonormal kernels, then rescales each in turn until its output has variance 1.

    Args:
        params: The model's initial parameters.
        context: The model, its data and a random key.
        lsuv_tolerance: How far from 1 the variance may stay.
        lsuv_max_steps: The most rescalings of one layer.
    """
    sample = jax.nn.initializers.orthogonal()
    params = redraw_kernels(
        params, context.key, lambda path, kernel, key: sample(key, matrix_shape(path, kernel))
    )
    inputs = context.batch(0)["inputs"]
    in_order: list[str] = []

    @jax.jit
    def measure(params: Tree, inputs: Tree) -> dict[str, jax.Array]:
        by_kernel = _output_variances(context.apply, params, inputs)
        in_order[:] = by_kernel  # Saves the call order, since jit sorts the keys of a dict.
        return by_kernel

    variances = jax.device_get(measure(params, inputs))
    if not variances:
        raise InputError("lsuv needs Linen layers with a parameter named kernel, and found none.")
    for path in tuple(in_order):
        before = variance = float(variances[path])
        for _ in range(lsuv_max_steps):
            if abs(variance - 1) <= lsuv_tolerance or not 0 < variance < math.inf:
                break
            rescaled = _rescaled(params, path, variance**-0.5)
            measured = jax.device_get(measure(rescaled, inputs))
            if abs(measured[path] - variance) < _NO_RESPONSE * abs(variance - 1):
                break  # The layer standardizes its weights, so their scale does not matter.
            params, variances, variance = rescaled, measured, float(measured[path])
        context.record(path=path, variance_before=before, variance_after=variance)
    return params


def _output_variances(
    apply: Callable[[Tree, Tree], jax.Array], params: Tree, inputs: Tree
) -> dict[str, jax.Array]:
    """Maps each kernel's path to the variance of its layer's output, in the order of the calls."""
    paths = by_path(params)
    variances: dict[str, jax.Array] = {}

    def observe(method: Callable[..., Any], args: Any, kwargs: Any, call: Any) -> Any:
        output = method(*args, **kwargs)
        if call.method_name == "__call__" and isinstance(output, jax.Array):
            path = "/".join(("", *call.module.path, "kernel"))
            if path in paths and path not in variances:
                variances[path] = jnp.var(
                    output.astype(jnp.float32), where=_real_rows(args, output)
                )
        return output

    with nn.intercept_methods(observe):
        apply(params, inputs)
    return variances


def _real_rows(args: Any, output: jax.Array) -> jax.Array | None:
    """Masks out all-zero input rows: they are padding (as for graphs), and lower the variance."""
    if not args or not isinstance(args[0], jax.Array) or (args[0].ndim, output.ndim) != (2, 2):
        return None
    return (args[0] != 0).any(1, keepdims=True) if len(args[0]) == len(output) else None


def _rescaled(params: Tree, target: str, factor: float) -> Tree:
    return map_with_path(lambda path, tensor: factor * tensor if path == target else tensor, params)
