"""The share of the time for which 8 workers are busy, in an adaptive study of unequal trials.

    python benchmarks/busy_workers.py

The trials are a formula that sleeps for 0.5 to 8 s, evenly on a log scale, in threads. A loop that
waits for every search before it plans again is run beside the study's own.
"""

import contextlib
import json
import tempfile
from concurrent import futures
from pathlib import Path

from benchharness.studies.executors.host import Host
from benchharness.studies.sweep import StudyMonitor, SweepOptions, sweep

WORKERS = 8
RATES = {"search_space": {"lr": {"min": 1e-3, "max": 3, "scaling": "log"}}}
STUDY = {
    "plugins": [str(Path(__file__).parents[1] / "tests/plugins/formula.py")],
    "num_trials": 25,
    "num_studies": 3,
    "workloads": {
        "w": {"engine": "formula", "seconds": [0.5, 8], "target": {"metric": "valid/loss"}}
    },
    "algorithms": {"a": RATES, "b": RATES},
}


class Threads:
    def __init__(self, waits_for_all: bool) -> None:
        self._host = Host(StudyMonitor(), False, contextlib.ExitStack())
        self._pool, self._running = futures.ThreadPoolExecutor(WORKERS), {}
        self._waits_for_all = waits_for_all

    def has_room(self) -> bool:
        return self._waits_for_all or len(self._running) < WORKERS

    def submit(self, batch: list) -> None:
        self._running[self._pool.submit(self._host.run, batch)] = batch

    def completed(self) -> list:
        until = futures.ALL_COMPLETED if self._waits_for_all else futures.FIRST_COMPLETED
        ended = futures.wait(self._running, return_when=until).done
        return [job for future in ended for job in self._running.pop(future)]

    def call(self, method, *arguments):
        return method(self._host, *arguments)


def busy_share(waits_for_all: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options, executor = SweepOptions(phase="tune"), Threads(waits_for_all)
        sweep(STUDY, Path(folder), options, StudyMonitor(), executor)
        spans = [json.loads(file.read_text()) for file in Path(folder).rglob("placement.json")]
    whole = max(span["ended"] for span in spans) - min(span["began"] for span in spans)
    return sum(span["ended"] - span["began"] for span in spans) / (WORKERS * whole)


if __name__ == "__main__":
    print(f"Planning after each round of all searches: {busy_share(True):.0%}")
    print(f"Planning after each result: {busy_share(False):.0%}")
