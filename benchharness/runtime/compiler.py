"""Compiles functions for the mesh, and caches them for later trials of the same process.

A cache key is derived from the function and all that it is given, so no caller writes one. What
varies between trials, such as the seed, must be an array argument: as a static one it would still
be correct, but each trial would compile anew.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from benchharness.params.paths import Tree
from benchharness.runtime import devices

T = TypeVar("T")

_MAX_ENTRIES = 128
_entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


class Program:
    """`function(*static, *arguments)`, compiled once for each shape of the array arguments.

    Results are replicated, unless `jit_options` has `out_shardings`.
    """

    def __init__(self, function: Callable[..., Any], *static: Any, **jit_options: Any) -> None:
        self._function = functools.partial(function, *static)
        self._options = {"out_shardings": devices.replicated(), **jit_options}
        options, structure = jax.tree.flatten(self._options)
        self._key = function, key_of(static), structure, *options

    def __call__(self, *arguments: Tree) -> Any:
        return self.compile(*arguments)(*arguments)

    def check(self, *arguments: Tree) -> Tree:
        """Only traces, and returns the results' shapes. A later `compile` reuses the trace."""
        return self._entry(arguments)[0].out_info

    def compile(self, *arguments: Tree) -> Any:
        """The executable, for arrays or for their `ShapeDtypeStruct`s."""
        entry = self._entry(arguments)
        if isinstance(entry[0], jax.stages.Traced):
            with jax.set_mesh(devices.mesh()):
                entry[0] = entry[0].lower().compile()
        return entry[0]

    def _entry(self, arguments: Tree) -> list[Any]:
        """A list of one: the trace, until the executable replaces it."""

        def trace() -> list[Any]:
            with jax.set_mesh(devices.mesh()):
                return [jax.jit(self._function, **self._options).trace(*arguments)]

        return _look_up((self._key, shapes(arguments)), trace)


class Keyed:
    """A frozen dataclass that works out its `key_of` only once."""

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        return _key_of_fields(self)


def cached(function: Callable[..., T], *static: Any) -> T:
    """`function(*static)`, computed once for equal arguments."""
    return _look_up((function, key_of(static)), lambda: function(*static))


def key_of(value: Any) -> tuple[Any, ...]:
    """Equal for equal values. Unlike `==`, it tells 1 from 1.0 and True."""
    if isinstance(value, Keyed):
        return value.key
    if isinstance(value, float):
        return float, repr(value)
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, tuple | list):
        return type(value), *map(key_of, value)
    if dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        return _key_of_fields(value)
    return type(value), value


def _key_of_fields(value: Any) -> tuple[Any, ...]:
    compared = (field.name for field in dataclasses.fields(value) if field.compare)
    return type(value), *(key_of(getattr(value, name)) for name in compared)


def shapes(tree: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def abstract(tree: Tree, sharding: jax.sharding.Sharding | None = None) -> Tree:
    """The shapes and dtypes that the arrays of `tree` have on a device."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype), sharding=sharding), tree
    )


def _look_up(key: Hashable, build: Callable[[], T]) -> T:
    value = _entries.pop(key) if key in _entries else build()
    _entries[key] = value
    if len(_entries) > _MAX_ENTRIES:
        _entries.popitem(last=False)  # The least recently used.
    return value
