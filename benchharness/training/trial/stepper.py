"""Feeds the compiled step, and runs it for a chunk of steps."""

import functools
from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import numpy as np

from benchharness.datasets.core.splits import Arrays, Batch
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.runtime.prefetch import prefetched
from benchharness.training.setup import TrialSetup
from benchharness.training.step import batches
from benchharness.training.step.rates import BLOCK
from benchharness.training.step.state import TrainState, shardings_of
from benchharness.training.step.update import StepSpec, train_step
from benchharness.training.trial.initial_state import state_template
from benchharness.training.workload.description import Workload
from benchharness.training.workload.traced_hparams import Floats


class _Arguments(NamedTuple):
    seed: Any
    floats: Floats
    rates: Any


class Stepper:
    """A trial keeps one of three loop forms, so its result never depends on where chunks end.

    Data on the device is looped over in compiled code, or from Python where that is faster.
    Streamed data is always looped over from Python.
    """

    def __init__(self, setup: TrialSetup) -> None:
        self._setup, self._block = setup, 0
        self._stream: Generator[Batch] | None = None
        self._arguments = devices.place(_Arguments(setup.seed, setup.floats, setup.rates.block(0)))
        split = setup.workload.train_split
        self._arrays = devices.place(split.arrays) if isinstance(split, Arrays) else None
        program, arguments = step_program(setup)
        self._executable = program.compile(*arguments)

    def advance(self, state: TrainState, step: int, count: int) -> TrainState:
        """Takes from 1 to `count` steps from `step`, and returns without waiting for the device."""
        setup = self._setup
        if step // BLOCK != self._block:
            self._block = step // BLOCK
            rates = devices.place(setup.rates.block(self._block))
            self._arguments = self._arguments._replace(rates=rates)
        stop = min(step + count, (self._block + 1) * BLOCK)
        if _loops_on_device(setup.workload):
            return self._executable(state, self._arrays, self._arguments, np.int32(stop))
        if self._arrays is None and self._stream is None:
            read = functools.partial(batches.read_step, setup.workload, setup.seed)
            to_device = functools.partial(devices.from_own_rows, axis=1)
            steps = range(step, setup.num_steps)
            self._stream = prefetched(read, to_device, steps, *setup.options.prefetching)
        for _ in range(step, stop):
            data = next(self._stream) if self._stream else self._arrays
            state = self._executable(state, data, self._arguments)
        return state

    def close(self) -> None:
        if self._stream:
            self._stream.close()


def step_program(setup: TrialSetup) -> tuple[compiler.Program, list[Tree]]:
    """The trial's loop or single step, and the shapes of its arguments."""
    workload, template = setup.workload, state_template(setup)
    others = _Arguments(setup.seed, setup.floats, np.zeros(BLOCK, np.float32))
    data = compiler.cached(_data_shapes, workload)
    arguments = [template, data, compiler.abstract(others, devices.replicated())]
    loops = _loops_on_device(workload)
    program = compiler.Program(
        _steps if loops else _step,
        setup.step_spec,
        donate_argnums=0,
        out_shardings=shardings_of(template),
        compiler_options=workload.compiler_options,
    )
    return program, [*arguments, np.int32(0)] if loops else arguments


def _loops_on_device(workload: Workload) -> bool:
    return isinstance(workload.train_split, Arrays) and not workload.loops_are_slow


def _data_shapes(workload: Workload) -> Batch:
    if isinstance(workload.train_split, Arrays):
        return compiler.abstract(workload.train_split.arrays, devices.replicated())
    first = devices.from_own_rows(batches.read_step(workload, 0, 0), axis=1)
    return compiler.abstract(first, devices.sharded(axis=1))


def _steps(
    spec: StepSpec, state: TrainState, arrays: Batch, arguments: _Arguments, stop: jax.Array
) -> TrainState:
    return jax.lax.while_loop(
        lambda state: (state.step < stop) & ~state.diverged,
        lambda state: _step(spec, state, arrays, arguments),
        state,
    )


def _step(spec: StepSpec, state: TrainState, data: Batch, arguments: _Arguments) -> TrainState:
    if isinstance(spec.workload.train_split, Arrays):
        data = batches.gather_step(spec.workload, data, arguments.seed, state.step)
    rate = arguments.rates[state.step % BLOCK]
    return train_step(spec, state, data, rate, arguments.seed, arguments.floats)
