"""What an initializer receives besides the parameters, and how it redraws kernels."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError
from benchharness.params.names import roles_for
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.params.roles import Roles, TensorRole
from benchharness.runtime.cpu.lapack import use_one_lapack_thread
from benchharness.runtime.layout import Layout

Draw = Callable[[TensorRole, jax.Array, jax.Array], jax.Array]
"""`(role, matrix, key) -> matrix` for one layer, as fan-in by fan-out."""


@dataclasses.dataclass(frozen=True)
class InitContext:
    """The model and its data, as an initializer may use them.

    Attributes:
        key: A random key that nothing else uses.
        model: The Flax module.
        data: The dataset's shapes.
        apply: `(params, inputs) -> outputs` of the model in training mode.
        objective: `(params, batch) -> scalar`, the loss that training minimizes.
        batch: `(step) -> batch`, the first training batch of that step.
        roles: The role, fans and stack of each tensor, by path.
        record: `(**values)` adds a row to `init_measurements.csv`.
    """

    key: jax.Array
    model: nn.Module
    data: DataSpec
    apply: Callable[[Tree, Tree], jax.Array]
    objective: Callable[[Tree, Batch], jax.Array]
    batch: Callable[[int], Batch]
    record: Callable[..., Any]
    roles: Roles = dataclasses.field(default_factory=Roles)

    def for_tree(self, params: Tree) -> "InitContext":
        """Internal: restricts `roles` to `params`, since a plugin may pass a subtree."""
        roles = roles_for(params, self.roles)
        return dataclasses.replace(self, roles=Roles((p, roles[p]) for p in by_path(params)))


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
