"""Trials that take their steps and are evaluated together, each in a lane of one program.

Each lane is an ordinary trial in the trainer's loop, and their caller gives them one turn each in
rotation. The first to ask for steps or for an evaluation has it done for all.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.training.evaluation.evaluator import Evaluator, models_of
from benchharness.training.evaluation.readings import Readings
from benchharness.training.packs.programs import Programs, state_of_lane
from benchharness.training.setup import TrialSetup
from benchharness.training.step.rates import BLOCK
from benchharness.training.step.state import TrainState
from benchharness.training.steppers.compiled import StepArguments
from benchharness.training.steppers.feed import Feed
from benchharness.training.trial.monitor import Preempted
from benchharness.training.trial.running import Measurement, Trial, next_chunk_steps


class Pack:
    """`setup` is that of any of its trials. Up to `width` may join, before any takes a step."""

    def __init__(self, setup: TrialSetup, width: int) -> None:
        self.width = width
        self.lanes: list[Lane] = []
        self.states: Any = None
        self.has_failed = False
        """Whether work for all lanes was cut short, after which `states` cannot be used."""
        self._programs, self._evaluator = Programs(setup, width), Evaluator.of(setup)
        self._data = Feed(setup).data(0)
        self._arguments: Tree = None
        self._blocks: list[int] = []
        self._chunk_steps = 1

    def trial(self, *parts: Any) -> "Lane":
        """Takes the arguments of `Trial`."""
        self.lanes.append(Lane(self, len(self.lanes), *parts))
        return self.lanes[-1]

    @contextlib.contextmanager
    def for_all_lanes(self) -> Iterator[None]:
        """Goes around `put`, `advance` and `measure`, whose failure is not one lane's alone."""
        if self.has_failed:
            raise RuntimeError("the pack failed in another lane's turn.")
        try:
            yield
        except BaseException as error:
            self.has_failed = not isinstance(error, Preempted)
            raise

    def put(self, index: int, state: TrainState) -> None:
        if self.states is None:  # The lanes that stay empty need a state too.
            self.states = self._programs.spread(state)
        else:
            self.states = self._programs.put(self.states, state, np.int32(index))

    def advance(self) -> None:
        """Trains every open lane for one chunk, which never passes that lane's next event."""
        lanes = [lane for lane in self.lanes if lane.is_open]
        stops, were_reported = np.zeros(self.width, np.int32), np.zeros(self.width, bool)
        for lane in lanes:
            ends = lane.timetable.next_event(lane.step), (lane.step // BLOCK + 1) * BLOCK
            stops[lane.index] = min(lane.step + self._chunk_steps, *ends)
            were_reported[lane.index], lane.was_reported = lane.was_reported, False
        arguments, began = self._current_arguments(), time.perf_counter()
        self.states = self._programs.steps(self.states, self._data, arguments, stops, were_reported)
        steps, diverged = (np.asarray(a).tolist() for a in (self.states.step, self.states.diverged))
        seconds = time.perf_counter() - began
        taken = [steps[lane.index] - lane.step for lane in lanes]
        self._chunk_steps = next_chunk_steps(self._chunk_steps, max(taken), seconds)
        for lane, own in zip(lanes, taken, strict=True):
            lane.has_diverged, lane.measurement = diverged[lane.index], None
            lane.took(steps[lane.index], seconds * own / max(sum(taken), 1), len(lanes))

    def measure(self, between_batches: Callable[[], None]) -> None:
        """Gives its `measurement` to every lane whose report is due."""
        lanes = [lane for lane in self.lanes if lane.is_open and lane.report_is_due()]
        is_due, states, began = np.zeros(self.width, bool), self.states, time.perf_counter()
        is_due[[lane.index for lane in lanes]] = True

        def measure(split: str, model: Tree, batch: Tree) -> Tree:
            return self._programs.measure[split](*model, states.step, is_due, *batch)

        launched = self._evaluator.launch(models_of(states), measure, between_batches)
        readings, fetched = jax.device_get((self._programs.readings(states), launched))
        seconds = (time.perf_counter() - began) / len(lanes)
        for lane in lanes:
            own = [[_of_lane(batch, lane.index) for batch in batches] for batches in fetched]
            lane.measurement = Measurement(Readings.of(readings[lane.index]), own, seconds)

    def _current_arguments(self) -> StepArguments:
        if (blocks := [lane.step // BLOCK for lane in self.lanes]) != self._blocks:
            own = [
                StepArguments(lane.setup.seed, lane.setup.floats, lane.setup.rates.block(block))
                for lane, block in zip(self.lanes, blocks, strict=True)
            ]
            own += own[:1] * (self.width - len(own))
            self._arguments = devices.place(jax.tree.map(lambda *lanes: np.stack(lanes), *own))
            self._blocks = blocks
        return self._arguments


def _of_lane(batch: Tree, index: int) -> Tree:
    sums, rows = batch
    return sums[index], rows and jax.tree.map(lambda all_lanes: all_lanes[index], rows)


class Lane(Trial):
    """A trial whose state is part of its pack's. Its times are its share of the pack's."""

    def __init__(self, pack: Pack, index: int, *parts: Any) -> None:
        self._pack, self.index = pack, index
        self.is_open, self.was_reported = True, False
        self.has_diverged: bool | None = None
        """None until the pack has taken a chunk that this lane has yet to notice."""
        self.measurement: Measurement | None = None
        super().__init__(*parts)

    @property
    def state(self) -> TrainState:
        return state_of_lane(self._pack.states, self.index, self.was_reported)

    @state.setter
    def state(self, state: TrainState) -> None:
        with self._pack.for_all_lanes():
            self._pack.put(self.index, state)

    def advance(self) -> None:
        if self.has_diverged is None:
            self.check_for_signal()
            with self._pack.for_all_lanes():
                self._pack.advance()
        diverged, self.has_diverged = self.has_diverged, None
        self.after_chunk(bool(diverged))

    def save(self, *, keep: bool = False, latest: bool = True) -> None:
        if not self._pack.has_failed:
            super().save(keep=keep, latest=latest)

    def finish(self, reason: str) -> None:
        if not self.setup.config.optimizer.component.is_built_in:
            self.stepper.start(self.state, {})  # Its state may have counted extra passes.
        super().finish(reason)

    def close(self) -> None:
        self.is_open = False
        if not any(lane.is_open for lane in self._pack.lanes):
            self._pack.states = None  # Now, and not when the garbage collector finds the cycle.

    def _measure(self) -> Measurement:
        if self.stepper.has_eval_params:
            return super()._measure()
        if self.measurement is None:
            with self._pack.for_all_lanes():
                self._pack.measure(self.check_for_signal)
        assert self.measurement
        return self.measurement

    def _clear_costs(self) -> None:
        self.was_reported = True
