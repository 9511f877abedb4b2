"""How the command line watches a trial and asks it to stop."""


class Preempted(BaseException):
    """A signal stopped the trial. Its state is saved, and the same command resumes it."""

    advice = "run the same command to resume"

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class SpeedWarning(UserWarning):
    """About how fast trials run, and not about their results, so no report repeats it."""


class Monitor:
    """The default watches nothing. Set `signal_number` to make the trial save and stop."""

    signal_number = 0

    def defer_signals(self) -> None:
        """From now on a signal only sets `signal_number`, even between trials."""

    def found_devices(self) -> None:
        """The processes have joined, so JAX may be asked for its devices."""

    def loaded(self, origin: str) -> None:
        """Which files went into which split, or "". It comes just before `started`."""

    def notice(self, line: str) -> None:
        """News of a cluster, which is no warning about the results."""

    def started(self, step: int, end: int) -> None:
        """Input is checked and the step is compiled. Nothing has been written yet."""

    def advanced(self, step: int) -> None:
        """A chunk of steps has finished."""
