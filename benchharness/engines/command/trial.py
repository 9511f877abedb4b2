"""Runs one trial of a command, writes its directory, and judges whether it ran as planned."""

import math
import shutil
import time
from collections.abc import Callable, Mapping
from typing import Any

from benchharness.engines.command.keys import Options
from benchharness.engines.command.metrics import STEP, Reader, Row, Table
from benchharness.engines.command.process import OUTPUT_FOLDER, Line, Message, Process, about_exit
from benchharness.engines.protocol import Trial
from benchharness.engines.recording import WorkloadError, begin_trial
from benchharness.errors import InputError, suggestion
from benchharness.plan.entries import Workload
from benchharness.plan.identity import TrialSpec
from benchharness.runtime.monitor import Monitor
from benchharness.storage.lock import writer_lock
from benchharness.storage.measurements import MeasurementFile
from benchharness.storage.trial import TrialDirectory

RESUMED = "If it resumed from its own last checkpoint, pass {trial_dir} as its output folder."
_LATEST_REPORT = 0.98
"""Of a budget: the last value must be from no earlier than this, or the step before the last."""
_SECS_TO_OVERRUN = 3.0
"""A script that takes too many steps gets this long to show how many."""


def never_stepped(was_built: bool) -> str:
    if was_built:
        return f"the command built an optimizer, but never stepped it. {RESUMED}"
    return (
        "the command never built an optimizer of torch.optim, so there was none to replace. If it "
        "has another kind, use benchharness.script.optimizer(model). PYTHONPATH must reach it."
    )


class CommandTrial:
    """`instructions` and `rates` are as for a `Process`."""

    def __init__(
        self, workload: Workload, trial: Trial, instructions: Mapping[str, Any], rates: bytes
    ) -> None:
        self._workload, self._trial = workload, trial
        self._options: Options = workload.options
        self._instructions, self._rates = instructions, rates
        self._num_steps, self._metric = trial.spec.num_steps, workload.target.metric
        self._counts_steps = instructions["mode"] != "plain"
        self._reader, self._table = Reader(self._options.read, self._metric), Table(self._metric)
        self._directory = TrialDirectory(trial.folder)
        self._file = MeasurementFile(self._directory.measurements_file)
        self._steps: dict[int, int] = {}
        """By process."""
        self._was_built = self._was_applied = False
        self._written_step, self._step_secs = -1, 0.0

    def run(self, monitor: Monitor, check: Callable[[TrialSpec], None] | None) -> None:
        """`check` comes before the trial counts as finished. Without one, it is only timed."""
        folder, spec, output = self._trial.folder, self._trial.spec, OUTPUT_FOLDER
        with writer_lock(folder):
            metadata = begin_trial(self._directory, spec, command_code=spec.fingerprint["code"])
            shutil.rmtree(folder / output, ignore_errors=True)  # It starts again.
            (folder / output).mkdir(exist_ok=True)
            monitor.started(0, self._num_steps)
            about = self._options, folder, spec.hparams, self._instructions, self._rates
            with Process(*about) as process:
                ending = self._follow(process, monitor)
            rows = self._table.rows if self._table.has_steps else []
            if ending == "num_train_steps":
                rows = self._table.finished(self._num_steps)
            if check:
                check(spec)
            else:
                seconds = self._step_secs * self._num_steps or time.monotonic() - process.began
                rows = [{STEP: self._num_steps, "train_time": seconds}]
            if rows:
                self._file.replace(rows)
            if self._trial.skip_final_checkpoint or not any((folder / output).iterdir()):
                shutil.rmtree(folder / output, ignore_errors=True)
            if ending == "pruned":
                return
            if ending == "num_train_steps" and check and (fault := self._fault(process, rows)):
                raise WorkloadError(fault)
            is_done, last = ending != "diverged", int(rows[-1][STEP]) if rows else 0
            self._directory.write_metadata(
                metadata
                | {"status": "done" if is_done else "diverged", "global_step": last}
                | {"stop_reason": ending if is_done else None}
            )

    def _follow(self, process: Process, monitor: Monitor) -> str:
        """Returns `pruned`, `diverged` or the `stop_reason`."""
        limit, timeout = self._workload.max_train_secs, self._options.timeout_secs
        process.deadline = process.began + min(limit or math.inf, timeout or math.inf)
        for event in process.events(monitor):
            own = self._on_line if isinstance(event, Line) else self._on_message
            if ending := own(event, process):  # type: ignore[arg-type]
                return ending
        if process.exit_code == 0 or self._has_overrun:
            return "num_train_steps"
        if process.exit_code is not None:
            raise InputError(about_exit(process))
        is_limit = (limit or math.inf) < (timeout or math.inf)
        if is_limit and self._table.rows and self._table.has_steps and self._has_trained:
            return "max_train_secs"
        key = f"max_train_secs ({limit:g})" if is_limit else f"timeout_secs ({timeout:g})"
        raise InputError(f"the command was still running after {key}. {process.log.end}")

    def _on_line(self, line: Line, process: Process) -> str | None:
        for values in self._reader.values(line.text):
            if self._table.is_divergence(values):
                return "diverged"
            seconds = time.monotonic() - process.began
            if self._counts_steps:
                values[STEP], seconds = min(line.steps, self._num_steps), line.seconds
            self._table.add(values, seconds)
            if self._is_pruned():
                return "pruned"
        return None

    def _is_pruned(self) -> bool:
        """Writes a new row. One that comes too soon after the last is written at the end."""
        if not (self._table.rows and self._table.has_steps):
            return False
        row, spacing = self._table.rows[-1], self._num_steps // 10_000
        if row[STEP] <= self._written_step + spacing:
            return False
        self._written_step = int(row[STEP])
        self._file.append(row)
        return self._trial.should_stop(row)

    def _on_message(self, message: Message, process: Process) -> str | None:
        if "refused" in message:
            raise WorkloadError(message["refused"])
        self._was_built |= "built" in message
        self._was_applied |= bool(message.get("applied"))
        if "steps" in message:
            self._steps[message["process"]] = message["steps"]
            self._step_secs = message["seconds"] / message["steps"]
        if self._has_overrun:
            process.deadline = min(process.deadline, time.monotonic() + _SECS_TO_OVERRUN)
        return "diverged" if "diverged" in message else None

    @property
    def _has_trained(self) -> bool:
        return self._was_applied or not self._counts_steps

    @property
    def _has_overrun(self) -> bool:
        """Many loops take one step more, and one over epochs finishes its last."""
        epoch = self._options.steps_per_epoch or 1
        most = max(self._num_steps + 1, math.ceil(self._num_steps / epoch) * epoch)
        return max(self._steps.values(), default=0) > most

    def _fault(self, process: Process, rows: list[Row]) -> str:
        wanted = f"num_train_steps is {self._num_steps:,}"
        if not self._has_trained:
            return f"{never_stepped(self._was_built)} {process.log.end}"
        if self._has_overrun:
            taken = f"{'at least ' * (process.exit_code is None)}{max(self._steps.values()):,}"
            return (
                f"the script's optimizer took {taken} steps, but {wanted}. Pass "
                "{num_train_steps} to it; or if it counts epochs, {num_epochs} and steps_per_epoch."
            )
        if (count := min(self._steps.values(), default=math.inf)) < self._num_steps:
            return (
                f"the script's optimizer took {count:,} steps, but {wanted}. Pass "
                f"{{num_train_steps}} to it, counted in the optimizer's steps. {RESUMED}"
            )
        if not rows:
            return f"{self._about_no_metric()} {process.log.end}"
        last = rows[-1][STEP]
        if last > self._num_steps + 1:
            return (
                f"the command reported step {last:,}, but {wanted}. Pass {{num_train_steps}} to it."
            )
        earliest = min(self._num_steps - 1, _LATEST_REPORT * self._num_steps)
        has_budget = self._workload.cell and self._workload.cell.budget
        if len(rows) > 1 and not has_budget:  # Then all algorithms end at the same report.
            earliest = min(earliest, self._num_steps - (last - rows[-2][STEP]))
        if last < max(earliest, self._counts_steps) and self._workload.target.objective == "final":
            return (
                f"the command's last {self._metric} is from step {last:,}, but {wanted}. Let it "
                "evaluate at its end, as with --eval_interval={num_train_steps}."
            )
        return ""

    def _about_no_metric(self) -> str:
        start, columns = f"the command printed no {self._metric}", sorted(self._table.columns)
        if self._reader.unreadable:
            return f"{start}: `read` found {self._reader.unreadable!r:.80}, which is no number."
        if self._options.read:
            return f"{start}: no line matches '{self._options.read[self._metric]}'."
        if columns:
            return f"{start}, but {', '.join(columns):.300}.{suggestion(self._metric, columns)}"
        return f"{start}, nor any metric as a line of JSON. Give `read`, or --loss, a pattern."
