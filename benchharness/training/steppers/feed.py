"""Gives a stepper the data and the learning rates of its steps."""

import functools
import time
import warnings
from collections.abc import Callable, Generator

import jax
import numpy as np

from benchharness.datasets.core.splits import Batch
from benchharness.runtime import compiler, devices
from benchharness.runtime.prefetch import prefetched
from benchharness.training.setup import TrialSetup
from benchharness.training.step import batches
from benchharness.training.step.rates import BLOCK
from benchharness.training.workload.dataset_loading import reused
from benchharness.training.workload.description import Workload

_SECONDS_TO_JUDGE = 10
_MAX_SHARE_OF_WAITING = 0.3


class Feed:
    """`data` is the whole training split if that fits on the device, and else a step's batches."""

    def __init__(self, setup: TrialSetup, endless: bool = False) -> None:
        self._end = 2**31 if endless else setup.num_steps
        self._setup, arrays = setup, setup.workload.train_split.training_arrays
        self._arrays: Batch | None = None
        if arrays:
            self._arrays = reused("train", setup.workload.contents, lambda: devices.place(arrays))
        self._stream: Generator[Batch] | None = None
        self._waits = Waits()
        self._rates = functools.lru_cache(1)(setup.rates.block)
        self._rates(0)  # Now, since it compiles.

    def data(self, step: int, is_idle: Callable[[], bool] = lambda: True) -> Batch:
        """Call it once for each step, in order. `stored_batches` takes the result.

        Args:
            step: The step that the data is for.
            is_idle: Whether the device has finished all earlier steps.
        """
        if self._arrays is not None:
            return self._arrays
        if self._stream is None:
            setup = self._setup
            read = functools.partial(batches.read_step, setup.workload, setup.seed)
            to_device = functools.partial(devices.from_own_rows, axis=1)
            steps = range(step, self._end)
            self._stream = prefetched(read, to_device, steps, *setup.options.prefetching)
            return next(self._stream)
        began = time.perf_counter()
        data = next(self._stream)
        self._waits.add(began, time.perf_counter(), is_idle())
        return data

    def rates(self, step: int) -> np.ndarray:
        """The block of rates that has that of `step`, at `step % BLOCK`."""
        return self._rates(step // BLOCK)

    def close(self) -> None:
        if self._stream:
            self._stream.close()


class Waits:
    """Warns, once, if the device spends much of its time waiting for input."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._idle_seconds, self._has_warned = 0.0, False

    def add(self, began: float, ended: float, was_idle: bool) -> None:
        """A wait costs nothing if the device was still busy when it ended."""
        self._first = began if self._first is None else self._first
        self._idle_seconds += ended - began if was_idle else 0
        if (seconds := ended - self._first) < _SECONDS_TO_JUDGE:
            return
        share, self._first, self._idle_seconds = self._idle_seconds / seconds, None, 0.0
        if share > _MAX_SHARE_OF_WAITING and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"input is the bottleneck: {share:.0%} of the last {seconds:.0f} s went to waiting "
                "for data, which counts as train_time. Put the data on a faster disk, or give the "
                "trial more cores and --num_tf_data_map_parallel_calls."
            )


def data_shapes(workload: Workload) -> Batch:
    return compiler.cached(_data_shapes, workload)


def stored_batches(workload: Workload, data: Batch, seed: jax.Array, step: jax.Array) -> Batch:
    """Inside a program: the batches of `step`, from what `Feed.data` gave."""
    is_whole_split = workload.train_split.training_arrays
    return batches.gather_step(workload, data, seed, step) if is_whole_split else data


def _data_shapes(workload: Workload) -> Batch:
    if arrays := workload.train_split.training_arrays:
        return compiler.abstract(arrays, devices.replicated())
    leading = workload.training.batches_per_step, workload.training.batch_size
    return jax.tree.map(
        lambda rows: jax.ShapeDtypeStruct(
            (*leading, *rows.shape[2:]), rows.dtype, sharding=devices.sharded(axis=1)
        ),
        compiler.abstract(batches.read_step(workload, 0, 0)),
    )
