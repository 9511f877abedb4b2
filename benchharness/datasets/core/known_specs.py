"""The shapes of datasets that follow from their hparams, for use without their files."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.splits import Batch, Split
from benchharness.datasets.synthetic import fake

KNOWN_SPECS: dict[str, Callable[..., DataSpec | None]] = {}
"""Maps a dataset's name to a function of its hparams. Each dataset's module adds its own.

The function returns None if these hparams leave a shape to the data.
"""


def stand_in(name: str, hparams: Mapping[str, Any]) -> Dataset | None:
    """Constant data in the shapes of the dataset `name`, or None if only its files can tell."""
    spec = KNOWN_SPECS[name](**hparams) if name in KNOWN_SPECS else None
    if spec is None:
        return None
    constant = fake(Location(), input_shape=spec.input_shape)
    if spec.input_kind != "tokens":
        return Dataset(spec, constant.splits, constant.prepare)
    sizes = {name: len(split) for name, split in constant.splits.items()}
    return Dataset(spec, {name: _Zeros(size, spec.input_shape) for name, size in sizes.items()})


class _Zeros(Split):
    """Streamed, as real tokens are, so that the step compiles to the same program."""

    def __init__(self, size: int, shape: tuple[int, ...]) -> None:
        self._size, self._shape = size, shape

    def __len__(self) -> int:
        return self._size

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        tokens = np.zeros((len(indices), *self._shape), np.int32)
        return {"inputs": tokens, "targets": tokens, "weights": np.ones(tokens.shape, np.float32)}
