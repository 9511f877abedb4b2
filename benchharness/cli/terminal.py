"""Shows a trial's progress on stderr, and passes signals on to it."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from benchharness.cli import signals
from benchharness.runtime.monitor import Monitor


def show_devices() -> None:
    from benchharness.runtime import devices

    print(f"devices: {devices.summary()}", file=sys.stderr, flush=True)
    devices.warn_of_unused_gpu()


def show_findings(findings: Iterable[Any]) -> bool:
    """Prints each as it comes, and returns whether all passed."""
    all_passed = True
    for finding in findings:
        detail = f": {finding.detail}" if finding.detail else ""
        print(f"{'ok  ' if finding.passed else 'FAIL'}  {finding.claim}{detail}", flush=True)
        all_passed &= finding.passed
    return all_passed


class TerminalMonitor(Monitor):
    """One line a report; on a terminal, also a progress bar."""

    def __init__(self) -> None:
        self.directory = Path()
        self.has_started = False
        self._has_shown_devices = False
        self._end = 0
        self._lines_shown = {""}
        self._bar: Any = None

    def __enter__(self) -> Self:
        signals.stoppable.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore_terminal()
        signals.stoppable.remove(self)

    def restore_terminal(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def found_devices(self) -> None:
        if not self._has_shown_devices:
            self._has_shown_devices = True
            show_devices()

    def loaded(self, origin: str) -> None:
        self.notice(origin)  # Only once, though a study's trials share their data.

    def notice(self, line: str) -> None:
        if line not in self._lines_shown:
            self._lines_shown.add(line)
            print(line, file=sys.stderr, flush=True)

    def started(self, step: int, end: int) -> None:
        self.has_started, self._end = True, end
        print(
            f"{self.directory}: " + (f"from step {step}" if step else "starting"), file=sys.stderr
        )
        if sys.stderr.isatty():
            self.start_bar(step, end)

    def start_bar(self, step: int, end: int, own_estimate: bool = True) -> None:
        """It ends with its own estimate of the time left, or else with the task's description."""
        from rich import console, progress

        description = progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn() if own_estimate else description,
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("", total=end, completed=step)
        self._bar.start()

    def advanced(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=step)

    def show(self, report: Mapping[str, Any]) -> None:
        columns = [c for c in report if c.startswith("valid/") and c != "valid/num_examples"]
        values = "  ".join(f"{c} {report[c]:.4g}" for c in ("train_cost", *columns))
        step = f"{report['global_step']:>{len(str(self._end))}}"
        print(f"step {step}/{self._end}  {values}", file=sys.stderr, flush=True)
