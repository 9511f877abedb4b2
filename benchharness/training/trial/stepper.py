"""Compiles the step, feeds it, and runs it for a chunk of steps."""

import functools
from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core import batch_order
from benchharness.datasets.core.splits import Arrays, Batch
from benchharness.errors import InputError
from benchharness.runtime import compiler, devices
from benchharness.runtime.prefetch import load_grain, prefetched
from benchharness.training.options import RunOptions
from benchharness.training.step.rates import BLOCK, Rates
from benchharness.training.step.state import TrainState, shardings_of, with_shardings
from benchharness.training.step.update import train_step
from benchharness.training.workload.description import Workload


class _Arguments(NamedTuple):
    seed: jax.Array
    floats: compiler.Floats
    rates: jax.Array


class Stepper:
    """A trial keeps one of three loop forms, so its result never depends on where chunks end.

    Data on the device is looped over in compiled code, or from Python where that is faster.
    Streamed data is always looped over from Python.
    """

    def __init__(
        self, workload: Workload, options: RunOptions, rates: Rates, state: TrainState, end: int
    ) -> None:
        self._workload, self._options, self._rates, self._end = workload, options, rates, end
        self._stream: Generator[Batch] | None = None
        self._block = 0
        self._arguments = devices.place(
            _Arguments(workload.seed, workload.floats, rates.block(0))  # type: ignore[arg-type]
        )
        split = workload.train_split
        self._arrays = devices.place(split.arrays) if isinstance(split, Arrays) else None
        if self._arrays is None:
            load_grain()  # Or it would count in the `train_time` of a process's first trial.
        self._loops_on_device = self._arrays is not None and not workload.loops_are_slow
        key = "step", workload.optimizer_key, options.training_metrics_config
        self._executable = workload.shared(key, lambda: self._compile(state))

    def advance(self, state: TrainState, step: int, count: int) -> TrainState:
        """Takes from 1 to `count` steps from `step`, and returns without waiting for the device."""
        if step // BLOCK != self._block:
            self._block = step // BLOCK
            rates = devices.place(self._rates.block(self._block))
            self._arguments = self._arguments._replace(rates=rates)
        stop = min(step + count, (self._block + 1) * BLOCK)
        if self._loops_on_device:
            return self._executable(state, self._arrays, self._arguments, np.int32(stop))
        if self._arrays is None and self._stream is None:
            to_device = functools.partial(devices.from_own_rows, axis=1)
            self._stream = prefetched(self._read, to_device, range(step, self._end), self._options)
        for _ in range(step, stop):
            data = next(self._stream) if self._stream else self._arrays
            state = self._executable(state, data, self._arguments)
        return state

    def close(self) -> None:
        if self._stream:
            self._stream.close()

    def _read(self, step: int) -> Batch:
        training = self._workload.config.training
        parts, rows = training.batches_per_step, devices.own_rows(training.batch_size)
        batches = [self._workload.read_training_batch(step * parts + i, rows) for i in range(parts)]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *batches)

    def _compile(self, state: TrainState) -> Any:
        data = self._arrays
        if data is None:
            data = devices.from_own_rows(self._read(0), axis=1)
        template = with_shardings(state)
        arguments = [template, data, self._arguments]
        function = self._step
        if self._loops_on_device:
            function, arguments = self._steps, [*arguments, np.int32(0)]  # type: ignore[assignment]
        try:
            return self._workload.compile(
                function, *arguments, donate_argnums=0, out_shardings=shardings_of(template)
            )
        except jax.errors.ConcretizationTypeError as error:
            raise InputError(
                "a component uses a traced value, such as the learning rate, as a Python number: "
                + " ".join(str(error).splitlines()[:3])
            ) from error

    def _steps(
        self, state: TrainState, arrays: Batch, arguments: _Arguments, stop: jax.Array
    ) -> TrainState:
        return jax.lax.while_loop(
            lambda state: (state.step < stop) & ~state.diverged,
            lambda state: self._step(state, arrays, arguments),
            state,
        )

    def _step(self, state: TrainState, data: Batch, arguments: _Arguments) -> TrainState:
        stored = data if self._arrays is None else self._gather(data, arguments.seed, state.step)
        rate = arguments.rates[state.step % BLOCK]
        metrics = self._options.training_metrics_config
        return train_step(
            self._workload, metrics, state, stored, rate, arguments.seed, arguments.floats
        )

    def _gather(self, arrays: Batch, seed: jax.Array, step: jax.Array) -> Batch:
        training = self._workload.config.training
        indices = batch_order.traced_training_indices(
            seed, step, training.examples_per_step, len(self._workload.train_split)
        ).reshape(training.batches_per_step, training.batch_size)
        stored = jax.tree.map(lambda array: jnp.take(array, indices, 0, mode="clip"), arrays)
        return jax.lax.with_sharding_constraint(stored, devices.divided(axis=1))
