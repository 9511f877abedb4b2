"""A trial in progress: the actions from which the trainer's loop is made."""

import dataclasses
import math
import time
from typing import Any

import jax
import numpy as np

from benchharness.errors import TrainingDivergedError
from benchharness.params.paths import by_path
from benchharness.runtime import processes
from benchharness.runtime.compiler import Program
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import Progress, TrainState, to_arrays
from benchharness.training.steppers.protocol import Stepper
from benchharness.training.trial.monitor import Monitor, Preempted
from benchharness.training.trial.recorder import Recorder
from benchharness.training.trial.reporter import Reporter
from benchharness.training.trial.stopping import Stopping
from benchharness.training.trial.timetable import Timetable

ReportRow = dict[str, Any]
"""A row of `measurements.csv`."""

_CHUNK_SECS = 0.25
"""Long enough to hide the wait for the device, short enough to answer a signal at once."""


@dataclasses.dataclass
class Trial:
    setup: TrialSetup
    timetable: Timetable
    stepper: Stepper
    reporter: Reporter
    recorder: Recorder
    monitor: Monitor
    state: TrainState
    progress: Progress

    def __post_init__(self) -> None:
        self.step = self._first_step = int(self.state.step)
        self._options, self.stopping = self.setup.options, Stopping(self.setup.options)
        self._began = self._saved_at = time.perf_counter()
        self._saved: tuple[int, int] | None = None
        self._save_is_due = False
        self._chunk_steps = 1

    def advance(self) -> None:
        """Trains for one chunk, which never passes the next event."""
        self.check_for_signal()
        if profiled := self._options.profile_steps:
            self.recorder.profile(profiled[0] <= self.step < profiled[1])
        count = min(self._chunk_steps, self.timetable.next_event(self.step) - self.step)
        self.stepper.train_time, began = self.progress.train_time, time.perf_counter()
        self.state = self.stepper.advance(self.state, self.step, count)
        step, diverged = jax.device_get((self.state.step, self.state.diverged))
        now, began = time.perf_counter(), began + self.stepper.compile_seconds()
        # The first process's clock decides for all.
        seconds, unsaved = processes.gather(now - began, now - self._saved_at)[0].tolist()
        taken, self.step = int(step) - self.step, int(step)
        self.progress.train_time += seconds
        if diverged:
            raise self._diverged("the objective or its gradient is", self.step + 1)
        self._save_is_due = unsaved >= (self._options.checkpoint_frequency_secs or math.inf)
        time_left = (self._options.max_train_secs or math.inf) - self.progress.train_time
        wanted = min(_CHUNK_SECS, time_left) * taken / seconds
        self._chunk_steps = max(min(int(wanted), 8 * self._chunk_steps), 1)
        self.monitor.advanced(self.step)

    def report_is_due(self) -> bool:
        is_event = self.timetable.reports_at(self.step) or self.stopping.out_of_time(self.progress)
        return is_event and self.progress.reported_step < self.step

    def evaluate(self) -> ReportRow:
        began = time.perf_counter()
        if prepared := self.stepper.before_evaluation(self.state):
            self.state = jax.block_until_ready(prepared)
            self.progress.train_time += time.perf_counter() - began - self.stepper.compile_seconds()
            began = time.perf_counter()
        if not all(
            np.isfinite(w).all() for w in jax.device_get(jax.tree.leaves(self.state.params))
        ):
            raise self._diverged("the parameters are", self.step)
        measured = self.reporter(self.step, self.state, self.stepper, self.check_for_signal)
        now = time.perf_counter()
        tally, progress = jax.device_get(self.state.tally), self.progress
        examples = self.step * self.setup.config.training.examples_per_step
        steps = self.step - max(progress.reported_step, 0)
        seconds = progress.train_time - progress.reported_train_time
        return {
            "global_step": self.step,
            "epoch": examples // max(self.setup.dataset.spec.train_size, 1),
            "learning_rate": _shortest(tally.learning_rate),
            "train_cost": _shortest(tally.mean_cost) if tally.num_costs else math.nan,
            "grad_norm": _shortest(tally.grad_norm),
            "preemption_count": self.recorder.metadata["preemption_count"],
            "train_time": progress.train_time,
            "eval_time": now - began,
            "train_steps_per_sec": steps / seconds if seconds else math.nan,
            "overall_steps_per_sec": (self.step - self._first_step) / (now - self._began),
            **measured,
            **{path[1:]: _shortest(norm) for path, norm in by_path(tally.layer_norms).items()},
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
        zeros = Program(_no_costs)()
        tally = dataclasses.replace(self.state.tally, **zeros)
        self.state = dataclasses.replace(self.state, tally=tally)
        self._save_is_due |= self._options.checkpoint_frequency_secs == 0

    def stop_reason(self) -> str | None:
        early = self.stopping.reason(self.progress)
        return early or ("num_train_steps" if self.step >= self.timetable.end else None)

    def save_if_due(self, ending: bool) -> None:
        keep, latest = self.step in self._options.checkpoint_steps, self._save_is_due or ending
        if keep or latest:
            self.save(keep=keep, latest=latest)

    def save(self, *, keep: bool = False, latest: bool = True) -> None:
        position = self.step, self.progress.reported_step
        latest &= position != self._saved
        if keep or latest:
            arrays = to_arrays(self.state) | self.stepper.own_arrays()
            self.recorder.save(arrays, self.progress, keep=keep, latest=latest)
        if latest:
            self._saved, self._saved_at, self._save_is_due = position, time.perf_counter(), False

    def finish(self, reason: str) -> None:
        costs: dict[str, Any] = {"passes_per_step": self.stepper.passes_per_step()}
        if arrays := self.stepper.own_arrays():
            costs["optimizer_state_bytes"] = sum(array.nbytes for array in arrays.values())
        self.recorder.update_metadata(
            status="done", stop_reason=reason, global_step=self.step, **costs
        )
        processes.gather(0)  # No process returns before the first has written everything.

    def check_for_signal(self) -> None:
        if number := int(processes.gather(self.monitor.signal_number).max()):
            raise Preempted(number)

    def _diverged(self, subject: str, step: int) -> TrainingDivergedError:
        self.recorder.update_metadata(status="diverged", stop_reason="diverged", global_step=step)
        processes.gather(0)
        return TrainingDivergedError(
            f"training diverged at step {step}: {subject} not finite. Earlier rows are kept in "
            f"{self.recorder.directory.path}. A lower learning rate or grad_clip may help."
        )


def _no_costs() -> dict[str, Any]:
    """Compiled, since that puts them on the devices ten times as fast as a copy."""
    return {"mean_cost": np.float32(0), "num_costs": np.int32(0)}


def _shortest(value: np.ndarray) -> float:
    """The shortest decimal that reads back as this float32: 0.1, not 0.10000000149."""
    return float(str(value))
