"""Layer-sequential unit-variance initialization (Mishkin and Matas 2016)."""

import collections
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Positive, PositiveInt
from benchharness.initializers.context import InitContext
from benchharness.initializers.kernels import redraw_kernels
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.roles import Roles
from benchharness.registry import initializers
from benchharness.runtime import devices
from benchharness.runtime.layout import Layout
from benchharness.runtime.observing import Report, observed

_NO_RESPONSE = 1e-3

Layer = tuple[str, int]
"""A kernel's path, and a position in its stack."""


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
    context = context.for_tree(params)
    if Layout.holding(params).shards > 1:  # Ordered callbacks work only on a single device.
        params = jax.tree.map(lambda tensor: jnp.asarray(devices.to_host(tensor)), params)
    sample = jax.nn.initializers.orthogonal()
    params = redraw_kernels(params, context, lambda _, matrix, key: sample(key, matrix.shape))
    inputs, roles = context.batch(0)["inputs"], context.roles
    measure = functools.partial(_variance_meter(context), inputs=inputs)
    variances = measure(params)
    if not variances:
        raise InputError(
            "lsuv measures the outputs of Linen layers that each hold one kernel, and found none. "
            "Use orthogonal."
        )
    measured_paths = {path for path, _ in variances}
    if missed := [p for p, role in roles.items() if role.is_kernel and p not in measured_paths]:
        warnings.warn(
            f"lsuv leaves {', '.join(missed[:5])} orthogonal and unscaled: it can only measure "
            "Linen layers that each hold one kernel."
        )
    for layer in tuple(variances):
        before = variance = variances[layer]
        for _ in range(lsuv_max_steps):
            if abs(variance - 1) <= lsuv_tolerance or not 0 < variance < math.inf:
                break
            rescaled = _rescaled(params, roles, layer, variance**-0.5)
            measured = measure(rescaled)
            if abs(measured[layer] - variance) < _NO_RESPONSE * abs(variance - 1):
                break  # The layer standardizes its weights, so their scale does not matter.
            params, variances, variance = rescaled, measured, measured[layer]
        path, index = layer
        name = f"{path}[{index}]" if roles[path].stack > 1 else path
        context.record(path=name, variance_before=before, variance_after=variance)
    return params


def _variance_meter(context: InitContext) -> Callable[..., dict[Layer, float]]:
    """`(params, inputs) ->` the output variance of each layer, in the order of their calls."""
    calls: list[tuple[str, float]] = []

    def forward(report: Report, params: Tree, inputs: Tree) -> Tree:
        def observe(method: Callable[..., Any], args: Any, kwargs: Any, call: Any) -> Any:
            output = method(*args, **kwargs)
            is_output = call.method_name == "__call__" and isinstance(output, jax.Array)
            if is_output and (path := _only_kernel(call.module.path, context.roles)):
                report(path, jnp.var(output.astype(jnp.float32), where=_real_rows(args, output)))
            return output

        with nn.intercept_methods(observe):
            return context.apply(params, inputs)

    run = observed(forward, lambda path, variance: calls.append((path, float(variance))))

    def measure(params: Tree, inputs: Tree) -> dict[Layer, float]:
        calls.clear()
        run(params, inputs)
        seen: collections.Counter[str] = collections.Counter()
        variances = {}
        for path, variance in calls:
            variances[path, seen[path]] = variance
            seen[path] += 1
        stacks = {path: context.roles[path].stack for path in seen}
        return {(p, i): v for (p, i), v in variances.items() if i < stacks[p] <= seen[p]}

    return measure


def _only_kernel(module_path: tuple[str, ...], roles: Roles) -> str | None:
    """The kernel of a module that has just one, and no modules with parameters inside it."""
    prefix = "/".join(("", *module_path, ""))
    inside = [path for path in roles if path.startswith(prefix)]
    # Flax's partitioning puts each tensor in a box named `value`.
    is_leaf = not any("/" in path.removeprefix(prefix).removesuffix("/value") for path in inside)
    kernels = [path for path in inside if roles[path].is_kernel]
    return kernels[0] if is_leaf and len(kernels) == 1 else None


def _real_rows(args: Any, output: jax.Array) -> jax.Array | None:
    """Masks out all-zero input rows: they are padding (as for graphs), and lower the variance."""
    if not args or not isinstance(args[0], jax.Array) or (args[0].ndim, output.ndim) != (2, 2):
        return None
    return (args[0] != 0).any(1, keepdims=True) if len(args[0]) == len(output) else None


def _rescaled(params: Tree, roles: Roles, layer: Layer, factor: float) -> Tree:
    target, index = layer

    def rescale(path: str, tensor: jax.Array) -> jax.Array:
        if path != target:
            return tensor
        return roles[path].from_layers(roles[path].to_layers(tensor).at[index].multiply(factor))

    return map_with_path(rescale, params)
