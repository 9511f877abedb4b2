"""The standard initializers: the model's own, variance scaling and orthogonal."""

from typing import Literal

import jax
import jax.numpy as jnp

from benchharness.hyperparameters.bounds import Positive
from benchharness.initializers.context import InitContext
from benchharness.initializers.kernels import redraw_kernels
from benchharness.params.paths import Tree
from benchharness.params.roles import TensorRole
from benchharness.registry import initializers


@initializers.register("noop")
def noop(params: Tree, context: InitContext) -> Tree:
    """Keeps the model's own initial parameters.

    Args:
        params: The model's initial parameters.
        context: The model, its data and a random key.
    """
    return params


@initializers.register("variance_scaling")
def variance_scaling(
    params: Tree,
    context: InitContext,
    *,
    init_scale: Positive = 2.0,
    init_mode: Literal["fan_in", "fan_out", "fan_avg"] = "fan_in",
    init_distribution: Literal["truncated_normal", "normal", "uniform"] = "truncated_normal",
) -> Tree:
    """Draws each kernel with variance `init_scale` / fan. The defaults give He initialization.

    Args:
        params: The model's initial parameters.
        context: The model, its data and a random key.
        init_scale: 2 for He, and 1 for Glorot or LeCun.
        init_mode: The fan: `fan_in` (He, LeCun), `fan_out` or `fan_avg` (Glorot).
        init_distribution: `truncated_normal`, `normal` or `uniform`.
    """
    sample = jax.nn.initializers.variance_scaling(init_scale, init_mode, init_distribution)

    def draw(role: TensorRole, matrix: jax.Array, key: jax.Array) -> jax.Array:
        # A convolution keeps its shape, since both fans include the size of its window.
        return sample(key, matrix.reshape(*role.window, -1, role.fan_out).shape)

    return redraw_kernels(params, context, draw)


@initializers.register("orthogonal")
def orthogonal(params: Tree, context: InitContext, *, init_gain: Positive = 1.0) -> Tree:
    """Draws orthogonal kernels (Saxe et al. 2014).

    Convolutions are delta-orthogonal (Xiao et al. 2018): zero except at the centre of the window.

    Args:
        params: The model's initial parameters.
        context: The model, its data and a random key.
        init_gain: The singular values of each kernel.
    """
    sample = jax.nn.initializers.orthogonal(init_gain)

    def draw(role: TensorRole, matrix: jax.Array, key: jax.Array) -> jax.Array:
        kernel = matrix.reshape(*role.window, -1, role.fan_out)
        # JAX's own delta_orthogonal refuses layers with more inputs than outputs.
        centre = tuple((side - 1) // 2 for side in role.window)
        return jnp.zeros_like(kernel).at[centre].set(sample(key, kernel.shape[-2:]))

    return redraw_kernels(params, context, draw)
