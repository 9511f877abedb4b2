"""Stacks same-shaped tensors into bundles, so that their update is compiled once per shape."""

import collections

import jax
import jax.numpy as jnp

from benchharness.params.paths import Tree

Bundles = dict[str, jax.Array]


def bundle_name(tensor: jax.Array) -> str:
    return "x".join(map(str, jnp.shape(tensor))) or "scalar"


def bundled(tree: Tree) -> Bundles:
    members = collections.defaultdict(list)
    for tensor in jax.tree.leaves(tree):
        members[bundle_name(tensor)].append(tensor)
    return {name: jnp.stack(tensors) for name, tensors in members.items()}


def unbundled(bundles: Bundles, like: Tree) -> Tree:
    """The inverse of `bundled(like)`."""
    rows = {name: iter(jnp.unstack(bundle)) for name, bundle in bundles.items()}
    return jax.tree.map(lambda tensor: next(rows[bundle_name(tensor)]), like)
