"""Runs a tracker's client in a thread, so that neither its failure nor its delay stops training."""

import importlib
import queue
import threading
import warnings
from collections.abc import Iterable

from benchharness.storage.trackers.protocol import Report, TrackedTrial, TrackerName

_PATIENCE_SECS = 60


class InBackground:
    """Gives the client every row of the trial, from the first. It leaves out those that it has.

    So a run is completed after a kill, after a failure, and if the tracker is asked for late.
    """

    def __init__(self, name: TrackerName, trial: TrackedTrial, earlier: Iterable[Report]) -> None:
        self._name, self._trial = name, trial
        self._reports: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        self._failure: str | None = None
        self._has_warned, self._num_sent = False, 0
        for report in earlier:
            self._reports.put(report)
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._thread.start()

    def append(self, report: Report) -> None:
        if self._failure is None:
            self._reports.put(dict(report))
        self._warn_of_failure()

    def close(self) -> None:
        """Waits for as long as the client makes progress."""
        self._reports.put(None)
        sent = -1
        while self._thread.is_alive() and sent < self._num_sent:
            sent = self._num_sent
            self._thread.join(_PATIENCE_SECS)
        if self._thread.is_alive():
            self._failure = f"it did not answer for {_PATIENCE_SECS} s"
        self._warn_of_failure()

    def _send(self) -> None:
        try:
            client = importlib.import_module(f"{__package__}.{self._name}_run").Run(self._trial)
            for report in iter(self._reports.get, None):
                client.append(report)
                self._num_sent += 1
            client.close()
        except Exception as error:
            self._failure = f"{type(error).__name__}: {error}".splitlines()[0][:300].rstrip(".")

    def _warn_of_failure(self) -> None:
        if self._failure and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the tracker {self._name} gets no more reports of {self._trial.directory} "
                f"({self._failure}). They are all in measurements.csv."
            )
