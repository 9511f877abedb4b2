"""Parameters as PyTorch lays them out: out x in, OIHW, and a tensor for each layer of a stack."""

import jax
import jax.numpy as jnp

from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.params.roles import Roles, TensorRole

Tensors = dict[str, list[jax.Array]]
"""The layers of each parameter, by its path."""


def to_torch_layout(roles: Roles, flatten_kernels: bool, tree: Tree) -> Tensors:
    def layers(role: TensorRole, tensor: jax.Array) -> jax.Array:
        if role.is_kernel:
            kernels = role.to_matrices(tensor).reshape(role.stack, *role.window, -1, role.fan_out)
            kernels = jnp.moveaxis(kernels, (-1, -2), (1, 2))
            return kernels.reshape(role.stack, role.fan_out, -1) if flatten_kernels else kernels
        if _is_table(role):
            return role.to_matrices(tensor)
        # Attention's biases have two axes in Flax, and would pass for matrices.
        is_vector = role.role in ("bias", "scale") and role.layer_shape
        return (
            role.to_layers(tensor).reshape(role.stack, -1) if is_vector else role.to_layers(tensor)
        )

    return {path: list(layers(roles[path], w)) for path, w in by_path(tree).items()}


def from_torch_layout(roles: Roles, like: Tree, tensors: Tensors) -> Tree:
    """The inverse of `to_torch_layout`. Parameters that `tensors` lacks are those of `like`."""

    def restore(path: str, old: jax.Array) -> jax.Array:
        if path not in tensors:
            return old
        role, layers = roles[path], jnp.stack(tensors[path])
        if role.is_kernel:
            kernels = layers.reshape(role.stack, role.fan_out, -1, *role.window)
            return role.from_matrices(jnp.moveaxis(kernels, (1, 2), (-1, -2)))
        return role.from_matrices(layers) if _is_table(role) else role.from_layers(layers)

    return map_with_path(restore, like)


def torch_names(path: str, role: TensorRole) -> list[str]:
    """As in `named_parameters`: `/Dense_0/kernel` is `Dense_0.weight`, and layers are numbered."""
    *modules, name = path.removesuffix("/value").strip("/").split("/")
    name = "weight" if name in ("kernel", "embedding", "scale") else name
    if role.stack == 1:
        return [".".join([*modules, name])]
    return [".".join([*modules[:1], str(i), *modules[1:], name]) for i in range(role.stack)]


def _is_table(role: TensorRole) -> bool:
    return role.role == "embedding" and len(role.layer_shape) > 1
