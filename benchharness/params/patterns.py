"""Selects tensors by shell-style patterns over their paths, such as `*/bias`."""

import fnmatch
from collections.abc import Callable, Collection, Iterable

import jax
import optax

from benchharness.errors import InputError, suggestion
from benchharness.params.paths import Tree, by_path, map_with_path

Mask = Callable[[Tree], Tree] | None
"""As in optax: gives True for each tensor that is selected. None selects them all."""


def is_hidden(node: Tree) -> bool:
    """Whether `node` stands in for a tensor that another transformation updates."""
    return isinstance(node, optax.MaskedNode)


def all_paths(params: Tree) -> list[str]:
    """The model's paths, also when `params` is only one group's view of it."""
    return list(by_path(jax.tree.map(lambda _: 0, params, is_leaf=is_hidden)))


def matching(patterns: Iterable[str], params: Tree, key: str) -> set[str]:
    """The paths that match any of `patterns`, which are the value of the hparam `key`."""
    paths = all_paths(params)
    found: set[str] = set()
    for pattern in patterns:
        matches = [path for path in paths if fnmatch.fnmatchcase(path, pattern)]
        if not matches:
            raise InputError(
                f"the pattern {pattern!r} in {key} matches no parameter."
                f"{suggestion(pattern, paths)} A pattern covers a whole path, such as "
                f"{paths[-1]}, and * stands for any text."
            )
        found.update(matches)
    return found


def all_but(excluded: Collection[str]) -> Mask:
    """The mask that leaves out these paths."""
    if not excluded:
        return None
    return lambda tree: map_with_path(lambda path, _: path not in excluded, tree)
