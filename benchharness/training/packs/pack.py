"""Trials that take their steps and are evaluated together, each in a lane of one program.

Each lane is an ordinary trial in the trainer's loop, and their caller gives them one turn each in
rotation. The first to ask for steps or for an evaluation has it done for all.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.runtime.monitor import Preempted
from benchharness.training.evaluation.evaluator import Evaluator, models_of
from benchharness.training.evaluation.readings import Readings
from benchharness.training.packs.programs import Programs, state_of_lane
from benchharness.training.setup import TrialSetup
from benchharness.training.step.rates import BLOCK
from benchharness.training.step.state import TrainState
from benchharness.training.steppers.compiled import StepArguments
from benchharness.training.steppers.feed import Feed
from benchharness.training.trial.running import Measurement, Trial, next_chunk_steps


class Pack:
    """`setup` is that of any of its trials. Up to `width` may join, before any takes a step.

    The lanes are dealt out to groups, whose programs run side by side on a CPU's cores.
    """

    def __init__(self, setup: TrialSetup, width: int) -> None:
        self.width = width
        self.lanes: list[Lane] = []
        self.has_failed = False
        """Whether work for all lanes was cut short, after which `states` cannot be used."""
        self._programs, self._evaluator = Programs(setup, width), Evaluator.of(setup)
        self.states: dict[int, TrainState] = {}
        """By group."""
        self._data = Feed(setup).data(0)
        self._arguments: dict[int, tuple[list[int], StepArguments]] = {}
        self._chunk_steps = 1
        self._threads = ThreadPoolExecutor(devices.available_cores())

    def trial(self, *parts: Any) -> "Lane":
        """Takes the arguments of `Trial`."""
        index, group = divmod(len(self.lanes), self._programs.num_groups)
        self.lanes.append(Lane(self, group, index, *parts))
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

    def put(self, group: int, index: int, state: TrainState) -> None:
        if group in self.states:
            self.states[group] = self._programs.put(self.states[group], state, np.int32(index))
        else:  # The lanes that stay empty need a state too.
            self.states[group] = self._programs.spread(state)

    def advance(self) -> None:
        """Trains every open lane for one chunk, which never passes that lane's next event."""
        lanes = [lane for lane in self.lanes if lane.is_open]
        stops, were_reported = self._table(np.int32), self._table(bool)
        for lane in lanes:
            ends = lane.timetable.next_event(lane.step), (lane.step // BLOCK + 1) * BLOCK
            stops[lane.place] = min(lane.step + self._chunk_steps, *ends)
            were_reported[lane.place], lane.was_reported = lane.was_reported, False
        arguments = {group: self._current_arguments(group) for group in self.states}
        longest = max(stops.item(lane.place) - lane.step for lane in lanes)
        num_calls = longest if devices.loops_wait_for_host() else 1
        steps, diverged, began = self._table(int), self._table(bool), time.perf_counter()

        def take_steps(group: int) -> TrainState:
            states, clears = self.states[group], were_reported[group]
            for _ in range(num_calls):
                states = self._programs.steps(
                    states, self._data, arguments[group], stops[group], clears
                )
                clears = np.zeros_like(clears)
            steps[group], diverged[group] = np.asarray(states.step), np.asarray(states.diverged)
            return states

        self.states = self.states | self._in_groups(take_steps, lanes)
        seconds = time.perf_counter() - began
        taken = [steps.item(lane.place) - lane.step for lane in lanes]
        self._chunk_steps = next_chunk_steps(self._chunk_steps, max(taken), seconds)
        for lane, own in zip(lanes, taken, strict=True):
            lane.has_diverged, lane.measurement = diverged.item(lane.place), None
            lane.took(lane.step + own, seconds * own / max(sum(taken), 1), len(lanes))

    def measure(self, between_batches: Callable[[], None]) -> None:
        """Gives its `measurement` to every lane whose report is due."""
        lanes = [lane for lane in self.lanes if lane.is_open and lane.report_is_due()]
        is_due, began = self._table(bool), time.perf_counter()
        for lane in lanes:
            is_due[lane.place] = True

        def fetch(group: int) -> Tree:
            states = self.states[group]

            def measure(split: str, model: Tree, batch: Tree) -> Tree:
                return self._programs.measure[split](*model, states.step, is_due[group], *batch)

            launched = self._evaluator.launch(models_of(states), measure, between_batches)
            return jax.device_get((self._programs.readings(states), launched))

        by_group = self._in_groups(fetch, lanes)
        seconds = (time.perf_counter() - began) / len(lanes)
        for lane in lanes:
            group, index = lane.place
            readings, fetched = by_group[group]
            own = [[_of_lane(batch, index) for batch in batches] for batches in fetched]
            lane.measurement = Measurement(Readings.of(readings[index]), own, seconds)

    def close(self) -> None:
        """Breaks the cycle with the lanes, which would hold the data until garbage is collected."""
        self._threads.shutdown(cancel_futures=True)
        self.states, self.lanes = {}, []

    def _table(self, dtype: type) -> np.ndarray:
        return np.zeros((self._programs.num_groups, self._programs.group_width), dtype)

    def _in_groups(self, work: Callable[[int], Any], lanes: "list[Lane]") -> dict[int, Any]:
        """Does the work for each group that has one of these lanes."""
        own, *others = sorted({lane.place[0] for lane in lanes})
        futures = {group: self._threads.submit(work, group) for group in others}
        return {own: work(own)} | {group: future.result() for group, future in futures.items()}

    def _current_arguments(self, group: int) -> StepArguments:
        lanes = self.lanes[group :: self._programs.num_groups]
        blocks = [lane.step // BLOCK for lane in lanes]
        if group not in self._arguments or self._arguments[group][0] != blocks:
            own = [
                StepArguments(lane.setup.seed, lane.setup.floats, lane.setup.rates.block(block))
                for lane, block in zip(lanes, blocks, strict=True)
            ]
            own += own[:1] * (self._programs.group_width - len(own))
            stacked = jax.tree.map(lambda *lanes: np.stack(lanes), *own)
            self._arguments[group] = blocks, devices.place(stacked)
        return self._arguments[group][1]


def _of_lane(batch: Tree, index: int) -> Tree:
    sums, rows = batch
    return sums[index], rows and jax.tree.map(lambda all_lanes: all_lanes[index], rows)


class Lane(Trial):
    """A trial whose state is part of its pack's. Its times are its share of the pack's."""

    def __init__(self, pack: Pack, group: int, index: int, *parts: Any) -> None:
        self._pack, self.place = pack, (group, index)
        self.is_open, self.was_reported = True, False
        self.has_diverged: bool | None = None
        """Set when the pack takes a chunk, and None again once this lane's `advance` has run."""
        self.measurement: Measurement | None = None
        super().__init__(*parts)

    @property
    def state(self) -> TrainState:
        group, index = self.place
        return state_of_lane(self._pack.states[group], index, self.was_reported)

    @state.setter
    def state(self, state: TrainState) -> None:
        with self._pack.for_all_lanes():
            self._pack.put(*self.place, state)

    def advance(self, at_most: int = 2**31) -> None:
        """The pack decides how far."""
        if self.has_diverged is None:
            self.check_for_signal()
            with self._pack.for_all_lanes():
                self._pack.advance()
        diverged, self.has_diverged = self.has_diverged, None
        self.after_chunk(bool(diverged))

    def save(self, *, keep: bool = False, latest: bool = True, wait: bool = True) -> None:
        if not self._pack.has_failed:
            super().save(keep=keep, latest=latest, wait=wait)

    def finish(self, reason: str) -> None:
        if not self.setup.config.optimizer.component.is_built_in:
            self.stepper.start(self.state, {})  # Its state may have counted extra passes.
        super().finish(reason)

    def close(self) -> None:
        self.is_open = False
        if not any(lane.is_open for lane in self._pack.lanes):
            self._pack.close()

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
