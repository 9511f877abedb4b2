"""Shows a study's progress on stderr. Importing it imports pandas, so `--help` must not."""

import sys

from benchharness.cli.terminal import TerminalMonitor
from benchharness.results.formatting import format_duration
from benchharness.runtime.monitor import Preempted
from benchharness.studies.progress import Standing, StudyMonitor


class StudyProgress(TerminalMonitor, StudyMonitor):
    """One line a trial. On a terminal, a progress bar replaces the lines of successful trials."""

    owns_process = True
    _defers_signals = False

    def defer_signals(self) -> None:
        self.has_started = self._defers_signals = True

    def started(self, step: int, end: int) -> None:
        self.has_started = True

    def advanced(self, step: int) -> None:
        pass

    def phase_began(self, phase: str, finished: int, total: int) -> None:
        self._phase, self._finished, self._end = phase, finished, total
        self.restore_terminal()
        print(f"{phase}: {total - finished} of {total} trials to run", file=sys.stderr)
        if sys.stderr.isatty() and finished < total:
            self.start_bar(finished, total, own_estimate=False)

    def stands_at(self, standing: Standing) -> None:
        self._end, parts = standing.total, []
        if standing.best:
            parts.append(f"best {standing.best}")
        if standing.seconds_left >= 1:
            parts.append(f"about {format_duration(standing.seconds_left)} left")
        self._remark = f"  ({', '.join(parts)})" if parts else ""

    def trial_ended(self, label: str, status: str) -> None:
        self.has_started = self._defers_signals  # Between trials, there is nothing to save.
        self._finished += 1
        if self._bar is not None:
            remark = f"{label}{self._remark}"
            self._bar.update(
                self._task, completed=self._finished, total=self._end, description=remark
            )
        if self._bar is None or status not in ("done", "pruned"):
            count = f"{self._finished:>{len(str(self._end))}}/{self._end}"
            line = f"{self._phase} {count}  {label}: {status}{self._remark}"
            print(line, file=sys.stderr, flush=True)
        if self.signal_number:
            raise Preempted(self.signal_number)
