"""Shows a study's progress on stderr. Importing it imports pandas, so `--help` must not."""

import sys

from benchharness.cli.terminal import TerminalMonitor
from benchharness.studies.sweep import StudyMonitor
from benchharness.training.trial.monitor import Preempted


class StudyProgress(TerminalMonitor, StudyMonitor):
    """One line a trial. On a terminal, a progress bar replaces the lines of successful trials."""

    def started(self, step: int, end: int) -> None:
        self.has_started = True

    def advanced(self, step: int) -> None:
        pass

    def phase_began(self, phase: str, finished: int, total: int) -> None:
        self._phase, self._finished, self._end = phase, finished, total
        print(f"{phase}: {total - finished} of {total} trials to run", file=sys.stderr)
        if sys.stderr.isatty() and finished < total:
            self.start_bar(finished, total)

    def trial_ended(self, label: str, status: str) -> None:
        self.has_started = False  # Until the next trial starts, a signal has nothing to save.
        self._finished += 1
        super().advanced(self._finished)
        if self._bar is None or status != "done":
            count = f"{self._finished:>{len(str(self._end))}}/{self._end}"
            print(f"{self._phase} {count}  {label}: {status}", file=sys.stderr, flush=True)
        if self._bar is not None and self._finished == self._end:
            self._bar.stop()
        if self.signal_number:
            raise Preempted(self.signal_number)
