"""Selects tensors by shell-style patterns over their paths (`*/bias`), or by role (`role:bias`)."""

import fnmatch
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.schema import Role
from benchharness.params.layers import is_layers
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.roles import Roles

T = TypeVar("T")

Mask = Callable[[Tree], Tree] | None
"""As in optax: gives True for each tensor that is selected. None selects them all."""

ROLE_PREFIX = "role:"


def matching(patterns: Sequence[str], roles: Roles, key: str) -> set[str]:
    """The paths that match any of `patterns`, which are the value of the hparam `key`.

    A model may lack some of the roles named, so that one list serves many models, but not all.
    """
    found = {path for pattern in patterns for path in _matches(pattern, roles, key)}
    if patterns and not found:
        raise InputError(
            f"the pattern {patterns[0]!r} in {key} matches no parameter. "
            "(benchharness params lists the roles)"
        )
    return found


def first_matches(rules: Iterable[tuple[str, T]], roles: Roles, key: str) -> dict[str, T]:
    """For each path that a rule matches, the value of the first such rule."""
    values: dict[str, T] = {}
    for pattern, value in rules:
        values = dict.fromkeys(matching([pattern], roles, key), value) | values
    return values


def mask_of(paths: Collection[str]) -> Callable[[Tree], Tree]:
    return lambda tree: map_with_path(lambda path, _: path in paths, tree, is_leaf=is_layers)


def _matches(pattern: str, roles: Roles, key: str) -> list[str]:
    if pattern.startswith(ROLE_PREFIX):
        role, known = pattern.removeprefix(ROLE_PREFIX), typing.get_args(Role)
        if role not in known:
            hint = suggestion(role, known) or f" The roles are {', '.join(known)}."
            raise InputError(f"the pattern {pattern!r} in {key} names no role.{hint}")
        return [path for path, tensor in roles.items() if tensor.role == role]
    if not (matches := [path for path in roles if fnmatch.fnmatchcase(path, pattern)]):
        raise InputError(
            f"the pattern {pattern!r} in {key} matches no parameter.{suggestion(pattern, roles)} "
            f"A pattern covers a whole path, such as {max(roles, default='/head/bias')}, and * "
            "stands for any text."
        )
    return matches
