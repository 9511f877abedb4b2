"""The shapes of datasets that follow from their hparams, for use without their files."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.splits import Batch, Split
from benchharness.datasets.synthetic import fake

KNOWN_SPECS: dict[str, Callable[..., DataSpec | Dataset | None]] = {}
"""Maps a dataset's name to a function of its hparams. Each dataset's module adds its own.

The function returns None if these hparams leave a shape to the data. If the spec does not tell
what a batch looks like, it returns a `constant_dataset`.
"""


def stand_in(name: str, hparams: Mapping[str, Any]) -> Dataset | None:
    """Constant data in the shapes of the dataset `name`, or None if only its files can tell."""
    spec = KNOWN_SPECS[name](**hparams) if name in KNOWN_SPECS else None
    if not isinstance(spec, DataSpec):
        return spec
    if spec.input_kind != "tokens":
        constant = fake(Location(), input_shape=spec.input_shape)
        return Dataset(spec, constant.splits, constant.prepare)
    # Broadcast, since a length that is far too large is refused only later.
    tokens = np.broadcast_to(np.int32(0), (1, *spec.input_shape))
    weights = np.broadcast_to(np.float32(1), tokens.shape)
    return constant_dataset(spec, {"inputs": tokens, "targets": tokens, "weights": weights})


def constant_dataset(spec: DataSpec, example: Batch, **fields: Any) -> Dataset:
    """Repeats `example`, a stored batch of one. `fields` are those of `Dataset`."""
    sizes = {name: len(split) for name, split in fake(Location()).splits.items()}
    return Dataset(spec, {name: _Repeated(n, example) for name, n in sizes.items()}, **fields)


class _Repeated(Split):
    """Streamed, as the real data is, so that the step compiles to the same program."""

    def __init__(self, size: int, example: Batch) -> None:
        self._size, self._example = size, example

    def __len__(self) -> int:
        return self._size

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        return jax.tree.map(lambda array: array.repeat(len(indices), 0), self._example)
