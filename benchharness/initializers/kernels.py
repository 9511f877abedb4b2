"""Redraws a model's kernels, each with a separate random key."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchharness.errors import InputError
from benchharness.initializers.context import InitContext
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.roles import TensorRole
from benchharness.runtime.cpu.lapack import use_one_lapack_thread
from benchharness.runtime.layout import Layout

Draw = Callable[[TensorRole, jax.Array, jax.Array], jax.Array]
"""`(role, matrix, key) -> matrix` for one layer, as fan-in by fan-out."""


def redraw_kernels(params: Tree, context: InitContext, draw: Draw) -> Tree:
    """Redraws each layer of each kernel. Keeps biases, gains and embeddings."""
    context = context.for_tree(params)
    paths = [path for path, role in context.roles.items() if role.is_kernel]
    if not paths:
        raise InputError("this initializer changes kernels, but the model has none. Use noop.")
    # QR's rounding depends on the thread count, which an earlier trial may have set to 1.
    use_one_lapack_thread()
    keys = dict(zip(paths, jax.random.split(context.key, len(paths)), strict=True))

    def redraw(path: str, tensor: jax.Array) -> jax.Array:
        if path not in keys:
            return tensor
        role = context.roles[path]
        layer_keys = jax.random.split(keys[path], role.stack) if role.stack > 1 else [keys[path]]
        layers = zip(jnp.unstack(role.to_matrices(tensor)), layer_keys, strict=True)
        drawn = jnp.stack([draw(role, matrix, key) for matrix, key in layers])
        drawn = role.from_matrices(drawn).astype(tensor.dtype)
        # Shard it at once, so that only one kernel at a time is unsharded.
        layout = Layout.holding(tensor)
        return layout.place(drawn) if layout.shards > 1 else drawn

    return map_with_path(redraw, params)
