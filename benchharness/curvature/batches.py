"""The fixed training batches on which curvature is measured."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from benchharness.datasets.core.splits import Arrays, Batch
from benchharness.runtime import devices
from benchharness.runtime.prefetch import prefetched
from benchharness.training.options import RunOptions
from benchharness.training.step.batches import read_batch
from benchharness.training.workload.description import Workload

_MAX_CACHED_BYTES = 16_000_000
"""Batches up to this total are cached on the device: reading them costs more than a product."""


class FixedBatch(NamedTuple):
    """`stored` is not augmented yet. `is_counted` is False for rows that repeat an example."""

    stored: Batch
    is_counted: Any
    seed: Any
    number: Any


@dataclasses.dataclass(frozen=True)
class FixedBatches:
    """The first batches of one shuffle. Rows past the end of the epoch get a weight of 0.

    They stay in the batch, so that BatchNorm sees a full one, as it does in training.
    """

    workload: Workload
    options: RunOptions
    num_batches: int
    seed: int

    def __len__(self) -> int:
        size = self.workload.training.batch_size
        return min(self.num_batches, -(-len(self.workload.train_split) // size))

    def __iter__(self) -> Iterator[FixedBatch]:
        return self._read_all() if self._cached is None else iter(self._cached)

    @functools.cached_property
    def _cached(self) -> list[FixedBatch] | None:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self[0]))
        return list(self._read_all()) if size * len(self) <= _MAX_CACHED_BYTES else None

    def _read_all(self) -> Iterator[FixedBatch]:
        if isinstance(self.workload.train_split, Arrays):
            yield from map(self.__getitem__, range(len(self)))
            return
        stream = prefetched(
            self._read, self._to_device, range(len(self)), *self.options.prefetching
        )
        with contextlib.closing(stream):
            yield from stream

    def __getitem__(self, number: int) -> FixedBatch:
        return self._to_device(self._read(number))

    def unmasked(self, number: int) -> FixedBatch:
        """Batch `number` with every row counted, as a training step would see it."""
        batch = self._read(number)
        return self._to_device(batch._replace(is_counted=np.ones_like(batch.is_counted)))

    def _read(self, number: int) -> FixedBatch:
        split, size = self.workload.train_split, self.workload.training.batch_size
        start, rows = number * size, devices.own_rows(size)
        stored = read_batch(self.workload, self.seed, number, rows)
        is_counted = np.arange(start, start + size)[rows] < len(split)
        return FixedBatch(stored, is_counted, np.uint32(self.seed), np.int32(number))

    def _to_device(self, batch: FixedBatch) -> FixedBatch:
        rows = devices.from_own_rows((batch.stored, batch.is_counted))
        stored, is_counted = jax.block_until_ready(rows)
        return FixedBatch(stored, is_counted, batch.seed, batch.number)
