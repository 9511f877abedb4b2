"""The fixed training batches on which curvature is measured."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np

from benchharness.datasets.core import batch_order
from benchharness.datasets.core.splits import Arrays
from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.runtime.prefetch import prefetched
from benchharness.training.options import RunOptions
from benchharness.training.workload.description import Workload

_MAX_KEPT_BYTES = 16_000_000
"""Up to this total, batches stay on the device: reading them costs more than a product."""


@dataclasses.dataclass(frozen=True)
class FixedBatches:
    """The first batches of one shuffle. No example counts twice: later rows weigh nothing.

    Those rows stay in the batch, so that BatchNorm sees a full one, as it does in training.
    """

    workload: Workload
    options: RunOptions
    num_batches: int
    seed: int

    def __len__(self) -> int:
        size = self.workload.training.batch_size
        return min(self.num_batches, -(-len(self.workload.train_split) // size))

    def __iter__(self) -> Iterator[Tree]:
        return self._read_anew() if self._kept is None else iter(self._kept)

    @functools.cached_property
    def _kept(self) -> list[Tree] | None:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self[0]))
        return list(self._read_anew()) if size * len(self) <= _MAX_KEPT_BYTES else None

    def _read_anew(self) -> Iterator[Tree]:
        if isinstance(self.workload.train_split, Arrays):
            yield from map(self.__getitem__, range(len(self)))
            return
        stream = prefetched(
            self._read, self._to_device, range(len(self)), *self.options.prefetching
        )
        with contextlib.closing(stream):
            yield from stream

    def __getitem__(self, number: int) -> Tree:
        """The stored batch, which of its rows count, the seed and `number`."""
        return self._to_device(self._read(number))

    def whole(self, number: int) -> Tree:
        """Batch `number` with every row counted, as a training step would see it."""
        (stored, counts), keys = self._read(number)
        return self._to_device(((stored, np.ones_like(counts)), keys))

    def _read(self, number: int) -> Tree:
        split, size = self.workload.train_split, self.workload.training.batch_size
        start, rows = number * size, devices.own_rows(size)
        indices = batch_order.training_indices(self.seed, start, size, len(split))[rows]
        stored = split.read(indices, batch_order.example_seeds(self.seed, start, size)[rows])
        counts = np.arange(start, start + size)[rows] < len(split)
        return (stored, counts), (np.uint32(self.seed), np.int32(number))

    def _to_device(self, read: Tree) -> Tree:
        rows, keys = read
        return *jax.block_until_ready(devices.from_own_rows(rows)), *keys
