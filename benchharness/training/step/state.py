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
from benchharness.runtime.devices import Sharded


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


def with_shardings(state: Tree) -> Tree:
    """The shapes of `state` on the mesh: replicated, except for `Sharded` optimizer state."""

    def describe(leaf: Any, sharding: Any = None) -> Any:
        if isinstance(leaf, Sharded):
            return Sharded(describe(leaf.value, devices.sharded()), leaf.count)
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=sharding or devices.replicated()
        )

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


def from_arrays(template: Tree, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Tree:
    """The inverse of `to_arrays`, for the part of the state at `prefix`.

    `template` gives the shapes and shardings. An `InputError` says where the arrays do not fit.
    """
    unused = {path for path in arrays if path.startswith(prefix + "/")}

    def take(path: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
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
            padded = np.zeros(leaf.value.shape, leaf.value.dtype)
            padded[: leaf.count] = take(path, (leaf.count, *padded.shape[1:]), padded.dtype)
            return Sharded(devices.place(padded, devices.sharded()), leaf.count)
        if _is_key(leaf):
            words = jax.eval_shape(jax.random.key_data, leaf)
            stored = devices.place(take(path, words.shape, words.dtype))
            return jax.random.wrap_key_data(stored, impl=_key_impl(leaf))
        return devices.place(take(path, leaf.shape, leaf.dtype))

    paths = list(by_path(jax.tree.map(lambda _: 0, template, is_leaf=_is_sharded)))
    paths = [""] if paths == ["/"] else paths  # The part is one bare array.
    leaves, structure = jax.tree.flatten(template, is_leaf=_is_sharded)
    restored = [restore(prefix + path, leaf) for path, leaf in zip(paths, leaves, strict=True)]
    if unused:
        raise InputError(f"it has an extra {min(unused)}")
    return jax.tree.unflatten(structure, restored)


def _is_sharded(node: Any) -> bool:
    return isinstance(node, Sharded)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_impl(shape: Any) -> Any:
    """`key_impl` needs a key or its tracer, and JAX 0.10.0 cannot wrap data by the key's dtype."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), shape)
    return found[0]
