"""How the command line watches a study."""

from benchharness.training.trial.monitor import Monitor


class StudyMonitor(Monitor):
    """Trials that run in this process also report to it."""

    def phase_began(self, phase: str, finished: int, total: int) -> None:
        """`finished` of the phase's trials need not run again."""

    def trial_ended(self, label: str, status: str) -> None:
        """`status` is done, diverged or crashed."""
