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

from benchharness.params.paths import Tree
from benchharness.runtime.layout import Layout

T = TypeVar("T")

_MAX_ENTRIES = 128
_cache: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


class Program:
    """`function(*static, *arguments)`, compiled once for each shape of the array arguments.

    It runs on the layout of its arguments and `out_shardings`. Without those, results are
    replicated, or with `like_params` sharded as parameters are.
    """

    def __init__(
        self, function: Callable[..., Any], *static: Any, like_params: bool = False, **options: Any
    ) -> None:
        self._function = functools.partial(function, *static)
        self._options, self._like_params = options, like_params
        leaves, structure = jax.tree.flatten(options)
        self._key = function, key_of(static), like_params, structure, *leaves

    def __call__(self, *arguments: Tree) -> Any:
        return self.compile(*arguments)(*arguments)

    def check(self, *arguments: Tree) -> Tree:
        """Only traces, and returns the results' shapes. A later `compile` reuses the trace."""
        return self._entry(arguments).stage.out_info

    def compile(self, *arguments: Tree) -> Any:
        """The executable, for arrays or for their `ShapeDtypeStruct`s."""
        entry = self._entry(arguments)
        if isinstance(entry.stage, jax.stages.Traced):
            with entry.layout.in_use():
                entry.stage = _compiled(entry.stage.lower())
        return entry.stage

    def _entry(self, arguments: Tree) -> "_Entry":
        layout = Layout.holding((arguments, self._options))
        key: Hashable = self._key, shapes(arguments), layout
        if layout.shards > 1:
            arguments = jax.tree.map(functools.partial(_abstract_on, layout), arguments)
            key = (
                key,
                *(leaf.sharding.shard_shape(leaf.shape) for leaf in jax.tree.leaves(arguments)),
            )
        return _look_up(key, lambda: _Entry(layout, self._trace(layout, arguments)))

    def _trace(self, layout: Layout, arguments: Tree) -> jax.stages.Traced:
        function: Callable[..., Any] = self._function
        options = {"out_shardings": layout.replicated, **self._options}
        options["out_shardings"] = jax.tree.map(layout.adopted, options["out_shardings"])
        if self._like_params and layout.shards > 1:
            options["out_shardings"] = None
            function = lambda *values: layout.constrain(self._function(*values))  # noqa: E731
        with layout.in_use():
            return jax.jit(function, **options).trace(*arguments)


def _compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        # For a GPU, XLA fuses a transpose into a product even where it then cannot tile it, as in
        # Flax's attention at a length of 196. Without Triton, cuBLAS takes the products.
        if "Couldn't find output tile sizes" not in str(error):
            raise
        return lowered.compile({"xla_gpu_enable_triton_gemm": False})


@dataclasses.dataclass
class _Entry:
    layout: Layout
    stage: Any
    """The trace, until the executable replaces it."""


def _abstract_on(layout: Layout, leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = getattr(leaf, "sharding", None)
    on_mesh = isinstance(sharding, jax.sharding.NamedSharding)
    return abstract(leaf, layout.adopted(sharding) if on_mesh else layout.replicated)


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
        lambda x: jax.ShapeDtypeStruct(x.shape, _canonical_dtype(x.dtype), sharding=sharding), tree
    )


def _canonical_dtype(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def _look_up(key: Hashable, build: Callable[[], T]) -> T:
    value = _cache.pop(key) if key in _cache else build()
    _cache[key] = value
    if len(_cache) > _MAX_ENTRIES:
        _cache.popitem(last=False)  # The least recently used.
    return value
