"""Paths such as `/Dense_1/kernel`, by which users name the tensors of a parameter tree."""

from collections.abc import Callable
from typing import Any

import jax

Tree = Any
"""Arrays nested in dicts, tuples and dataclasses."""


def _path_name(path: jax.tree_util.KeyPath) -> str:
    return "/" + jax.tree_util.keystr(path, simple=True, separator="/")


def by_path(tree: Tree) -> dict[str, Any]:
    """The leaves of `tree`, by path."""
    return {_path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_with_path(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Like `jax.tree.map`, with each leaf's path as the first argument."""
    return jax.tree.map_with_path(
        lambda path, *leaves: function(_path_name(path), *leaves), tree, *others
    )
