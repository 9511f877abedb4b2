"""Paths such as `/Dense_1/kernel`, by which users name the tensors of a parameter tree."""

from collections.abc import Callable
from typing import Any

import jax
import optax

Tree = Any
"""Arrays nested in dicts, tuples and dataclasses."""


def _path_name(path: jax.tree_util.KeyPath) -> str:
    return "/" + jax.tree_util.keystr(path, simple=True, separator="/")


def by_path(tree: Tree) -> dict[str, Any]:
    """The leaves of `tree`, by path."""
    return {_path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def all_paths(params: Tree) -> list[str]:
    """The model's paths, also when optax has masked some of the tensors in `params`."""
    whole = jax.tree.map(lambda _: 0, params, is_leaf=lambda n: isinstance(n, optax.MaskedNode))
    return list(by_path(whole))


def map_with_path(
    function: Callable[..., Any], tree: Tree, *others: Tree, is_leaf: Any = None
) -> Tree:
    """Like `jax.tree.map`, with each leaf's path as the first argument."""
    return jax.tree.map_with_path(
        lambda path, *leaves: function(_path_name(path), *leaves), tree, *others, is_leaf=is_leaf
    )
