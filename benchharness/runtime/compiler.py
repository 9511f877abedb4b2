"""Compile once: trials of one process share executables unless their static hparams differ."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.hyperparameters.config import Choice, Config
from benchharness.params.paths import Tree

T = TypeVar("T")

Floats = dict[str, dict[str, Any]]
"""The hparams that enter compiled functions as arguments."""

_MAX_ENTRIES = 96
_entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


def shared(key: Hashable, build: Callable[[], T]) -> T:
    """The result of `build`, kept for the most recently used keys."""
    if key not in _entries:
        _entries[key] = build()
        if len(_entries) > _MAX_ENTRIES:
            _entries.popitem(last=False)
    _entries.move_to_end(key)
    return _entries[key]


def floats_of(config: Config) -> Floats:
    """The non-zero floats of the trainer, and of the optimizer if it can take tracers."""
    optimizer = config.optimizer.hparams if config.optimizer.component.traceable else {}
    return {"training": _floats(vars(config.training)), "optimizer": _floats(optimizer)}


def with_floats(config: Config, floats: Floats) -> Config:
    """`config` with other values, usually tracers, for `floats_of(config)`."""
    optimizer = Choice(
        config.optimizer.component, {**config.optimizer.hparams, **floats["optimizer"]}
    )
    training = dataclasses.replace(config.training, **floats["training"])
    return dataclasses.replace(config, optimizer=optimizer, training=training)


def static_part(config: Config) -> Config:
    """`config` without what enters as arguments: the seed and the floats."""
    return with_floats(config.with_seed(0), jax.tree.map(lambda _: "traced", floats_of(config)))


def identity(choice: Choice) -> Hashable:
    return choice.component, repr(choice.hparams)


def shapes(tree: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def abstract(tree: Tree, sharding: jax.sharding.Sharding | None = None) -> Tree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype), sharding=sharding), tree
    )


def _floats(hparams: Mapping[str, Any]) -> dict[str, Any]:
    # One that float32 would round to 0 or 1 stays static, where Python computes with it exactly.
    return {
        key: np.float32(value)
        for key, value in hparams.items()
        if isinstance(value, float)
        and 1e-37 < abs(value) < 1e38
        and (value == 1 or np.float32(value) != 1)
    }
