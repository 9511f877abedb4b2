"""Gives a stepper the data and the learning rates of its steps."""

import functools
from collections.abc import Generator

import jax
import numpy as np

from benchharness.datasets.core.splits import Arrays, Batch
from benchharness.runtime import compiler, devices
from benchharness.runtime.prefetch import prefetched
from benchharness.training.setup import TrialSetup
from benchharness.training.step import batches
from benchharness.training.step.rates import BLOCK
from benchharness.training.workload.dataset_loading import reused
from benchharness.training.workload.description import Workload


class Feed:
    """`data` is the whole training split if that fits on the device, and else a step's batches."""

    def __init__(self, setup: TrialSetup, endless: bool = False) -> None:
        self._end = 2**31 if endless else setup.num_steps
        self._setup, split = setup, setup.workload.train_split
        self._arrays: Batch | None = None
        if isinstance(split, Arrays):
            self._arrays = reused(
                "train", setup.workload.contents, lambda: devices.place(split.arrays)
            )
        self._stream: Generator[Batch] | None = None
        self._rates = functools.lru_cache(1)(setup.rates.block)
        self._rates(0)  # Now, since it compiles.

    def data(self, step: int) -> Batch:
        """Call it once for each step, in order. `stored_batches` takes the result."""
        if self._arrays is not None:
            return self._arrays
        if self._stream is None:
            setup = self._setup
            read = functools.partial(batches.read_step, setup.workload, setup.seed)
            to_device = functools.partial(devices.from_own_rows, axis=1)
            steps = range(step, self._end)
            self._stream = prefetched(read, to_device, steps, *setup.options.prefetching)
        return next(self._stream)

    def rates(self, step: int) -> np.ndarray:
        """The block of rates that has that of `step`, at `step % BLOCK`."""
        return self._rates(step // BLOCK)

    def close(self) -> None:
        if self._stream:
            self._stream.close()


def data_shapes(workload: Workload) -> Batch:
    return compiler.cached(_data_shapes, workload)


def stored_batches(workload: Workload, data: Batch, seed: jax.Array, step: jax.Array) -> Batch:
    """Inside a program: the batches of `step`, from what `Feed.data` gave."""
    is_whole_split = isinstance(workload.train_split, Arrays)
    return batches.gather_step(workload, data, seed, step) if is_whole_split else data


def _data_shapes(workload: Workload) -> Batch:
    if isinstance(workload.train_split, Arrays):
        return compiler.abstract(workload.train_split.arrays, devices.replicated())
    first = devices.from_own_rows(batches.read_step(workload, 0, 0), axis=1)
    return compiler.abstract(first, devices.sharded(axis=1))
