"""Sparse initialization, after Martens (2010)."""

import jax
import jax.numpy as jnp

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.initializers.context import InitContext
from benchharness.initializers.kernels import redraw_kernels
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.roles import TensorRole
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
