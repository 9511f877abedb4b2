"""A study's result depends neither on its workers nor on the order in which its trials end."""

import contextlib
import random

import pytest

from benchharness.plan.manifest import read_manifest
from benchharness.studies.executors.host import Host
from benchharness.studies.sweep import StudyMonitor, SweepOptions, sweep
from tests.studies.support import formula_study

TOO_LOW = {"min": 1e-6, "max": 1e-5, "scaling": "log", "widen": True}
SCALED = {"budgets": [16], "baseline_budgets": [32], "scales": {"s": {}, "l": {}}, "tune_at": "s"}
STUDY = formula_study(SCALED, num_trials=6, max_trials=12, num_studies=2, num_seeds=1, prune=True)
STUDY["algorithms"]["slow"] = {"search_space": {"lr": TOO_LOW}}


class Shuffled:
    """Has room for `workers` batches, and ends them in a random order."""

    def __init__(self, workers, seed):
        self._host = Host(StudyMonitor(), False, contextlib.ExitStack())
        self._workers, self._rng, self.running, self.overlaps = workers, random.Random(seed), [], 0

    def has_room(self):
        return len(self.running) < self._workers

    def submit(self, batch):
        self.overlaps += any(other.point.round < batch[0].point.round for [other] in self.running)
        self.running.append(batch)

    def completed(self):
        batch = self.running.pop(self._rng.randrange(len(self.running)))
        self._host.run(batch)
        return batch

    def call(self, method, *arguments):
        return method(self._host, *arguments)


def outcome(directory, executor, study=STUDY):
    for phase in ("tune", "retest"):
        sweep(study, directory, SweepOptions(phase=phase, shard="0/1"), StudyMonitor(), executor)
    trials = sorted(path.relative_to(directory) for path in directory.glob("trials/*/*/*"))
    return read_manifest(directory), trials


@pytest.fixture(scope="module")
def in_turn(tmp_path_factory):
    return outcome(tmp_path_factory.mktemp("in_turn"), None)


@pytest.mark.parametrize(("workers", "seed"), [(3, 0), (8, 1), (100, 2)])
@pytest.mark.sampled("8-1")
def test_any_workers_in_any_order_run_the_same_trials(in_turn, tmp_path, workers, seed):
    assert in_turn[0].workloads[0].num_trials > 6  # The searches went on.
    assert outcome(tmp_path, executor := Shuffled(workers, seed)) == in_turn
    assert executor.overlaps  # Some round began while another search's earlier one still ran.


@pytest.mark.usefixtures("blank_plots")
def test_a_crash_keeps_no_rival_from_its_retest_and_changes_nothing_once_retried(tmp_path):
    study = formula_study(num_trials=4, max_trials=8, num_studies=1, num_seeds=1)
    study["algorithms"]["fast"]["hparam_overrides"]["crashes_if"] = str(tmp_path / "order")
    unbroken = outcome(tmp_path / "unbroken", None, study)
    (tmp_path / "order").touch()
    result = sweep(study, tmp_path / "out", SweepOptions(), StudyMonitor())
    assert len(result.crashed) == 4 and list(result.report.tables["summary"].num_runs) == [1, 0]
    (tmp_path / "order").unlink()
    assert outcome(tmp_path / "out", None, study)[0] == unbroken[0]
