"""Takes stacked tensors apart into their layers, for methods that treat each tensor as a unit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchharness.params.paths import Tree, map_with_path
from benchharness.params.roles import Roles, TensorRole


class Layers(NamedTuple):
    """Stands in a tree where a stacked tensor was."""

    layers: tuple[jax.Array, ...]


def is_layers(node: Tree) -> bool:
    return isinstance(node, Layers)


def unstacked(tree: Tree, roles: Roles) -> Tree:
    def split(role: TensorRole, tensor: jax.Array) -> Tree:
        is_stacked = role.layer_shape != role.shape
        return Layers(jnp.unstack(role.to_layers(tensor))) if is_stacked else tensor

    return roles.map(split, tree)


def restacked(tree: Tree, roles: Roles) -> Tree:
    """The inverse of `unstacked`."""

    def join(path: str, node: Tree) -> jax.Array:
        return roles[path].from_layers(jnp.stack(node.layers)) if is_layers(node) else node

    return map_with_path(join, tree, is_leaf=is_layers)
