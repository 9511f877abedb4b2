"""All that changes during training, and its conversion to and from a checkpoint's arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from benchharness.errors import InputError
from benchharness.params.paths import Tree, by_path
from benchharness.runtime import devices
from benchharness.runtime.compiler import Program
from benchharness.runtime.devices import Sharded
from benchharness.runtime.layout import Layout

Array = np.ndarray | jax.Array


@flax.struct.dataclass
class Average:
    """The exponential moving average of the model."""

    params: Tree
    model_state: Tree


@flax.struct.dataclass
class LossScale:
    scale: jax.Array
    finite_steps: jax.Array


@flax.struct.dataclass
class StepStatistics:
    """What the next report says about the steps since the last."""

    mean_cost: jax.Array
    num_costs: jax.Array
    learning_rate: jax.Array
    grad_norm: jax.Array
    layer_norms: dict[str, Tree]


@flax.struct.dataclass
class TrainState:
    """The field names are part of the checkpoint format."""

    step: jax.Array
    params: Tree
    model_state: Tree
    optimizer_state: Tree
    average: Average | None
    loss_scale: LossScale | None
    tally: StepStatistics
    diverged: jax.Array


@dataclasses.dataclass
class Progress:
    """The host's counters, saved with the state."""

    train_time: float = 0.0
    reported_step: int = -1
    reported_train_time: float = 0.0
    watched: str | None = None
    last_value: float | None = None
    best_value: float | None = None
    reports_since_best: int = 0


def with_shardings(state: Tree, layout: Layout | None = None) -> Tree:
    """The shapes of `state`, laid out by the layout's rule but for `Sharded` optimizer state."""
    layout = layout or Layout.of(1)

    def describe(leaf: Any, sharding: Any = None) -> Any:
        if isinstance(leaf, Sharded):
            return Sharded(describe(leaf.value, layout.rows()), leaf.count)
        sharding = sharding or layout.of_shape(() if _is_key(leaf) else leaf.shape)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(describe, state, is_leaf=_is_sharded)


def shardings_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def to_arrays(state: Tree) -> dict[str, np.ndarray]:
    """Host arrays by path, the same for any number of devices. Every process must call this."""

    def fetch(leaf: Any) -> np.ndarray:
        if isinstance(leaf, Sharded):
            return fetch(leaf.value)[: leaf.count]
        return devices.to_host(jax.random.key_data(leaf) if _is_key(leaf) else leaf)

    arrays = by_path(jax.tree.map(fetch, state, is_leaf=_is_sharded))
    # Orbax refuses empty arrays.
    return {path: array for path, array in arrays.items() if array.size}


def to_device_arrays(state: Tree) -> dict[str, jax.Array]:
    """Like `to_arrays`, but they stay where they are."""

    def plain(leaf: Any) -> jax.Array:
        if isinstance(leaf, Sharded):
            return Program(_resized, leaf.count, like_params=True)(leaf.value)
        return jax.random.key_data(leaf) if _is_key(leaf) else leaf

    arrays = by_path(jax.tree.map(plain, state, is_leaf=_is_sharded))
    return {path: array for path, array in arrays.items() if array.size}


def from_arrays(template: Tree, arrays: Mapping[str, Array], prefix: str = "") -> Tree:
    """The inverse of `to_arrays`, for the part of the state at `prefix`.

    `template` gives the shapes and shardings. An `InputError` says where the arrays do not fit.
    """
    unused = {path for path in arrays if path.startswith(prefix + "/")}
    layout = Layout.holding(template)

    def take(path: str, shape: tuple[int, ...], dtype: Any) -> Array:
        if 0 in shape:
            return np.zeros(shape, dtype)
        if path not in arrays:
            raise InputError(f"it has no {path}")
        if arrays[path].shape != shape:
            raise InputError(f"its {path} has the shape {arrays[path].shape}, not {shape}")
        unused.discard(path)
        return arrays[path].astype(dtype, copy=False)

    def restore(path: str, leaf: Any) -> Any:
        if isinstance(leaf, Sharded):
            height, *others = leaf.value.shape
            rows = take(path, (leaf.count, *others), leaf.value.dtype)
            pad = Program(_resized, height, out_shardings=leaf.value.sharding)
            return Sharded(pad(layout.place(rows)), leaf.count)
        if _is_key(leaf):
            words = jax.eval_shape(jax.random.key_data, leaf)
            stored = devices.place(take(path, words.shape, words.dtype), layout.replicated)
            return jax.random.wrap_key_data(stored, impl=_key_impl(leaf))
        return layout.place(take(path, leaf.shape, leaf.dtype))

    paths = list(by_path(jax.tree.map(lambda _: 0, template, is_leaf=_is_sharded)))
    paths = [""] if paths == ["/"] else paths  # The part is one bare array.
    leaves, structure = jax.tree.flatten(template, is_leaf=_is_sharded)
    restored = [restore(prefix + path, leaf) for path, leaf in zip(paths, leaves, strict=True)]
    if unused:
        raise InputError(f"it has an extra {min(unused)}")
    return jax.tree.unflatten(structure, restored)


def _resized(height: int, stack: jax.Array) -> jax.Array:
    """Without its last rows, or with rows of zeros after them."""
    return jnp.pad(stack[:height], [(0, max(height - len(stack), 0))] + [(0, 0)] * (stack.ndim - 1))


def _is_sharded(node: Any) -> bool:
    return isinstance(node, Sharded)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_impl(shape: Any) -> Any:
    """`key_impl` needs a key or its tracer, and JAX 0.10.0 cannot wrap data by the key's dtype."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), shape)
    return found[0]
