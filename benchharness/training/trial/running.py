"""A trial in progress: the actions from which the trainer's loop is made."""

import dataclasses
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from benchharness.errors import TrainingDivergedError
from benchharness.runtime import processes
from benchharness.runtime.compiler import Program
from benchharness.runtime.monitor import Monitor, Preempted
from benchharness.storage.array_folders import prepare_saving
from benchharness.training.evaluation.evaluator import Launched
from benchharness.training.evaluation.readings import Readings, no_costs, read_state
from benchharness.training.initial_state import state_template
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import Progress, TrainState, to_arrays, to_device_arrays
from benchharness.training.steppers.protocol import Stepper
from benchharness.training.trial.recorder import Recorder
from benchharness.training.trial.reporter import Reporter
from benchharness.training.trial.stopping import Stopping
from benchharness.training.trial.timetable import Timetable

ReportRow = dict[str, Any]
"""A row of `measurements.csv`."""

_CHUNK_SECS = 0.25
"""Long enough to hide the wait for the device, short enough to answer a signal at once."""
_SHARE_FOR_SAVING = 0.05


class Measurement(NamedTuple):
    """All that a report takes from the device, and how long that took."""

    readings: Readings
    batches: Launched
    seconds: float


def next_chunk_steps(before: int, taken: int, seconds: float, time_left: float = math.inf) -> int:
    return max(min(int(min(_CHUNK_SECS, time_left) * taken / seconds), 8 * before), 1)


class Trial:
    def __init__(
        self,
        setup: TrialSetup,
        timetable: Timetable,
        stepper: Stepper,
        reporter: Reporter,
        recorder: Recorder,
        monitor: Monitor,
        state: TrainState,
        progress: Progress,
    ) -> None:
        self.setup, self.timetable, self.stepper = setup, timetable, stepper
        self.reporter, self.recorder, self.monitor = reporter, recorder, monitor
        self.step = self._first_step = int(state.step)
        self.state, self.progress = state, progress
        self._options, self.stopping = setup.options, Stopping(setup.options)
        self._began = self._saved_at = time.perf_counter()
        self._saved: tuple[int, int] | None = None
        self._save_is_due, self._save_secs = False, 0.0
        self._chunk_steps = 1
        self._read: Any = None
        self._no_costs: dict[str, Any] = {}

    def advance(self, at_most: int = 2**31) -> None:
        """Trains for one chunk, which never passes the next event."""
        self.check_for_signal()
        if profiled := self._options.profile_steps:
            self.recorder.profile(profiled[0] <= self.step < profiled[1])
        count = min(self._chunk_steps, self.timetable.next_event(self.step) - self.step, at_most)
        self.stepper.train_time, began = self.progress.train_time, time.perf_counter()
        self.state = self.stepper.advance(self.state, self.step, count)
        step, diverged = int(np.asarray(self.state.step)), bool(np.asarray(self.state.diverged))
        taken, seconds = step - self.step, time.perf_counter() - began
        seconds = self.took(step, seconds - self.stepper.compile_seconds())
        time_left = (self._options.max_train_secs or math.inf) - self.progress.train_time
        self._chunk_steps = next_chunk_steps(self._chunk_steps, taken, seconds, time_left)
        self.after_chunk(diverged)

    def took(self, step: int, seconds: float, num_savers: int = 1) -> float:
        """Counts a chunk that ended at `step`, and returns the first process's `seconds`.

        Args:
            num_savers: How many trials wait while each of them saves.
        """
        slow = num_savers * self._save_secs * (1 / _SHARE_FOR_SAVING - 1)
        wait = max(self._options.checkpoint_frequency_secs or math.inf, slow)
        self.recorder.finish_saving(wait=False)
        is_due = time.perf_counter() - self._saved_at >= wait and not self.recorder.is_saving
        seconds, is_due = processes.gather(seconds, is_due)[0].tolist()
        self.step, self._save_is_due = step, bool(is_due)
        self.progress.train_time += seconds
        return seconds

    def after_chunk(self, has_diverged: bool) -> None:
        if has_diverged:
            raise self._diverged("the objective or its gradient is", self.step + 1)
        self.monitor.advanced(self.step)

    def report_is_due(self) -> bool:
        is_event = self.timetable.reports_at(self.step) or self.stopping.out_of_time(self.progress)
        return is_event and self.progress.reported_step < self.step

    def evaluate(self) -> ReportRow:
        readings, batches, measuring = self._measure()
        began, reporter, progress = time.perf_counter(), self.reporter, self.progress
        if not readings.is_finite:
            raise self._diverged("the parameters are", self.step)
        measured = reporter.evaluator.combine(batches)
        if reporter.callback_prefixes:
            measured |= reporter.callbacks(self.step, self.state)
        now = time.perf_counter()
        examples = self.step * self.setup.config.training.examples_per_step
        steps = self.step - max(progress.reported_step, 0)
        seconds = progress.train_time - progress.reported_train_time
        return {
            "global_step": self.step,
            "epoch": examples // max(self.setup.dataset.spec.train_size, 1),
            "learning_rate": readings.learning_rate,
            "train_cost": readings.train_cost,
            "grad_norm": readings.grad_norm,
            "preemption_count": self.recorder.metadata["preemption_count"],
            "train_time": progress.train_time,
            "eval_time": measuring + now - began,
            "train_steps_per_sec": steps / seconds if seconds else math.nan,
            "overall_steps_per_sec": (self.step - self._first_step) / (now - self._began),
            **measured,
            **dict(zip(reporter.layer_norms, readings.layer_norms, strict=True)),
        }

    def record(self, report: ReportRow) -> None:
        """Writes the row, and only then changes the state that a checkpoint would hold."""
        self.recorder.record(report)
        self.stepper.after_report(report)
        self.stopping.check_target(report)
        self.stopping.observe(report, self.progress)
        self.progress.reported_step = self.step
        self.progress.reported_train_time = self.progress.train_time
        # The watched column may be a timing, on which the processes would disagree.
        self.progress = Progress(**processes.from_first(vars(self.progress)))
        self._clear_costs()
        self._save_is_due |= self._options.checkpoint_frequency_secs == 0

    def stop_reason(self) -> str | None:
        early = self.stopping.reason(self.progress)
        return early or ("num_train_steps" if self.step >= self.timetable.end else None)

    def save_if_due(self, ending: bool, skip_final_checkpoint: bool) -> None:
        # Once there is a checkpoint, the final one is needed: an earlier one would pass for it.
        if ending and skip_final_checkpoint and not self.recorder.directory.checkpoints():
            ending = False
        keep, latest = self.step in self._options.checkpoint_steps, self._save_is_due or ending
        if keep or latest:
            self.save(keep=keep, latest=latest, wait=ending)

    def save(self, *, keep: bool = False, latest: bool = True, wait: bool = True) -> None:
        """Without `wait`, sharded state is written while training goes on."""
        position = self.step, self.progress.reported_step
        latest &= position != self._saved
        if keep or latest:
            prepare_saving()
            began = time.perf_counter()
            if self.setup.workload.layout.shards > 1:
                sharded = to_device_arrays(self.state)
                self.recorder.start_saving(sharded, self.progress, keep=keep, latest=latest)
            else:
                arrays = to_arrays(self.state) | self.stepper.own_arrays()
                self.recorder.save(arrays, self.progress, keep=keep, latest=latest)
            self._save_secs = (time.perf_counter() - began) / (keep + latest)
        if latest:
            self._saved, self._saved_at, self._save_is_due = position, time.perf_counter(), False
        if wait:
            self.recorder.finish_saving()

    def finish(self, reason: str) -> None:
        self.recorder.finish_saving()
        costs: dict[str, Any] = {"passes_per_step": self.stepper.passes_per_step()}
        if arrays := self.stepper.own_arrays():
            costs["optimizer_state_bytes"] = sum(array.nbytes for array in arrays.values())
        self.recorder.update_metadata(
            status="done", stop_reason=reason, global_step=self.step, **costs
        )
        processes.gather(0)  # No process returns before the first has written everything.

    def close(self) -> None:
        """Its loop has ended, in whatever way."""
        self.recorder.abandon_saving()

    def check_for_signal(self) -> None:
        if number := int(processes.gather(self.monitor.signal_number).max()):
            raise Preempted(number)

    def _measure(self) -> Measurement:
        if self._read is None:
            template = _without_optimizer(state_template(self.setup))
            self._read = Program(_readings_and_zeros).compile(template)
        began = time.perf_counter()
        if prepared := self.stepper.before_evaluation(state := self.state):
            state = self.state = jax.block_until_ready(prepared)
            self.progress.train_time += time.perf_counter() - began - self.stepper.compile_seconds()
            began = time.perf_counter()
        readings, self._no_costs = self._read(_without_optimizer(state))
        launched = self.reporter.evaluator.launch_on(state, self.stepper, self.check_for_signal)
        readings, batches = jax.device_get((readings, launched))
        return Measurement(Readings.of(readings), batches, time.perf_counter() - began)

    def _clear_costs(self) -> None:
        tally = dataclasses.replace(self.state.tally, **self._no_costs)
        self.state = dataclasses.replace(self.state, tally=tally)

    def _diverged(self, subject: str, step: int) -> TrainingDivergedError:
        self.recorder.finish_saving()
        self.recorder.update_metadata(status="diverged", stop_reason="diverged", global_step=step)
        processes.gather(0)
        return TrainingDivergedError(
            f"training diverged at step {step}: {subject} not finite. Earlier rows are kept in "
            f"{self.recorder.directory.path}. A lower learning rate or grad_clip may help."
        )


def _without_optimizer(state: TrainState) -> TrainState:
    return dataclasses.replace(state, optimizer_state=None)


def _readings_and_zeros(state: TrainState) -> tuple[jax.Array, dict[str, Any]]:
    """A program puts the zeros on the devices ten times as fast as a copy."""
    return read_state(state), no_costs()
