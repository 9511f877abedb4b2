"""Sparse initialization, after Martens (2010)."""

import jax
import jax.numpy as jnp

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.initializers.context import InitContext
from benchharness.initializers.kernels import redraw_kernels
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.params.roles import head_kernel, is_convolution, is_kernel, matrix_shape
from benchharness.registry import initializers

_TANH_BIAS = 0.5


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
    dense = {
        path
        for path, tensor in by_path(params).items()
        if is_kernel(path, tensor) and not is_convolution(path, tensor)
    }
    if not dense:
        raise InputError("sparse_init changes dense layers, but the model has none. Use noop.")

    def thin(path: str, kernel: jax.Array, key: jax.Array) -> jax.Array:
        if path not in dense:
            return kernel
        kept = _connections(key, matrix_shape(path, kernel), non_zero_connection_weights)
        return jnp.where(kept.reshape(kernel.shape), kernel, 0)

    uses_tanh = getattr(context.model, "activation_function", None) == "tanh"
    head = head_kernel(params)
    biases = {
        path.rpartition("/")[0] + "/bias": _TANH_BIAS if uses_tanh and path != head else 0.0
        for path in dense
    }
    return map_with_path(
        lambda path, tensor: jnp.full_like(tensor, biases[path]) if path in biases else tensor,
        redraw_kernels(params, context.key, thin),
    )


def _connections(key: jax.Array, shape: tuple[int, int], count: int) -> jax.Array:
    """The union of `count` random entries of each column and `count` of each row."""
    in_columns, in_rows = (
        jax.random.permutation(own_key, jnp.indices(shape)[axis] < count, axis, independent=True)
        for axis, own_key in enumerate(jax.random.split(key))
    )
    return in_columns | in_rows
