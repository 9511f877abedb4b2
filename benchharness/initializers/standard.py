"""The model's own initialization, variance scaling, orthogonal, and sparse (Martens 2010)."""

from typing import Literal

import jax
import jax.numpy as jnp

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Positive, PositiveInt
from benchharness.initializers.context import InitContext, redraw_kernels
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.roles import TensorRole
from benchharness.registry import initializers

_TANH_BIAS = 0.5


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


@initializers.register("sparse_init")
def sparse_init(
    params: Tree, context: InitContext, *, non_zero_connection_weights: PositiveInt = 15
) -> Tree:
    """Keeps a few random entries in each row and column of the dense kernels.

    Args:
        params: The model's initial parameters.
        context: The model, its data and a random key.
        non_zero_connection_weights: The number of entries kept in each row, and in each column.
    """
    roles = context.for_tree(params).roles
    dense = {path for path, role in roles.items() if role.is_kernel and not role.window}
    if not dense:
        raise InputError("sparse_init changes dense layers, but the model has none. Use noop.")

    def sparsify(role: TensorRole, matrix: jax.Array, key: jax.Array) -> jax.Array:
        if role.window:
            return matrix
        return jnp.where(_connections(key, matrix.shape, non_zero_connection_weights), matrix, 0)

    uses_tanh = getattr(context.model, "activation_function", None) == "tanh"
    biases = {
        path: _TANH_BIAS if uses_tanh and roles[role.bias_of].role != "head" else 0.0
        for path, role in roles.items()
        if role.bias_of in dense
    }
    return map_with_path(
        lambda path, tensor: jnp.full_like(tensor, biases[path]) if path in biases else tensor,
        redraw_kernels(params, context, sparsify),
    )


def _connections(key: jax.Array, shape: tuple[int, ...], count: int) -> jax.Array:
    """The union of `count` random entries of each column and `count` of each row."""
    in_columns, in_rows = (
        jax.random.permutation(axis_key, jnp.indices(shape)[axis] < count, axis, independent=True)
        for axis, axis_key in enumerate(jax.random.split(key))
    )
    return in_columns | in_rows
