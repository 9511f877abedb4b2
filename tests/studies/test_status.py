"""`status`, and the page of a running study."""

import json
import re

import pandas as pd
import pytest

from benchharness.analysis.report.plots import charts
from benchharness.cli import app
from benchharness.plan.manifest import read_manifest
from benchharness.storage.lock import writer_lock
from benchharness.studies.cost.left import trials_left
from benchharness.studies.status.glance import glance_at
from benchharness.studies.status.standing import status_of
from benchharness.studies.status.time_left import time_left
from tests.studies.planning.test_bracketing import run
from tests.studies.planning.test_follow_ups import ABLATIONS, study
from tests.studies.support import Counter


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr(charts, "render", lambda draw: {"pdf": b"", "svg": b""})


class Stopper(Counter):
    def __init__(self, after):
        self.after = after

    def trial_ended(self, label, status):
        super().trial_ended(label, status)
        if self.count == self.after:
            raise KeyboardInterrupt


def stopped(document, directory, after):
    with pytest.raises(KeyboardInterrupt):
        run(document, directory, Stopper(after))


def test_done_and_left_always_add_up_to_what_the_study_runs(tmp_path):
    class Watcher(Counter):
        seen = ()

        def trial_ended(self, label, status):
            super().trial_ended(label, status)
            if self.count % 17 == 0:
                self.seen += ((self.count, status_of(glance_at(tmp_path)).summary),)

    run(study(ABLATIONS, sensitivity=True, selection="best"), tmp_path, watcher := Watcher())
    assert len(watcher.seen) == 8
    for count, summary in watcher.seen:
        assert f"Trials: {count} done, 0 running, {watcher.count - count} left. About" in summary


@pytest.mark.parametrize("changes", [{}, {"prune": True}])
def test_it_shows_each_searchs_best_while_a_writer_holds_the_lock(tmp_path, capsys, changes):
    trials = run(study(**changes), tmp_path).tables["trials"]
    with writer_lock(tmp_path):
        assert app.run(["status", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    count = trials.trial_dir.nunique()
    assert lines[-1] == f"Trials: {count} done, 0 running, 0 left. All have finished."
    for line, name in zip(lines[1:], ("slow", "fast"), strict=False):
        best = trials.query("algorithm == @name and phase == 'tune'")["valid/loss"].min()
        assert name in line and line.endswith(f"valid/loss {best:.3g}")


@pytest.mark.parametrize("workers", [1, 4])
def test_the_time_left_allows_for_larger_scales_longer_budgets_and_workers(tmp_path, workers):
    scales = {"small": {"size": 10}, "large": {"size": 1000}}
    document = study(w={"scales": scales, "budgets": [100, 400]}, baseline="slow")
    stopped(document, tmp_path, after=24)
    trials = sorted(tmp_path.glob("trials/*/*/*"))
    assert len({trial.parents[1] for trial in trials}) == 1
    for index, trial in enumerate(trials):  # A step takes 0.1 s, and a trial 2 s besides.
        began = 12 * (index // workers)
        place = json.loads((trial / "placement.json").read_text())
        (trial / "placement.json").write_text(
            json.dumps(place | {"began": began, "ended": began + 12})
        )
        rows = pd.read_csv(trial / "measurements.csv")
        rows.assign(train_time=0.1 * rows.global_step).to_csv(
            trial / "measurements.csv", index=False
        )
    results = glance_at(tmp_path)
    left = time_left(results, list(trials_left(results, False)))
    each = (2 + steps * 0.01 * size for steps in (100, 400) for size in (10, 1000))
    assert left.seconds == pytest.approx((56 * sum(each) - 24 * 12) / workers)
    assert left.untimed == ["w (large)"]


def test_the_page_refreshes_itself_until_the_study_ends_and_shows_no_result_before(tmp_path):
    refresh, page = '<meta http-equiv="refresh"', tmp_path / "report.html"
    stopped(study(), tmp_path, after=5)
    assert refresh in page.read_text() and re.search(r"\d+ done, 0 running", page.read_text())
    stopped(study(seed=1), tmp_path, after=5)
    assert not read_manifest(tmp_path).exploratory
    assert app.run(["report", str(tmp_path)]) == 0
    assert refresh in page.read_text() and "No verdict" in page.read_text()
    run(study(seed=1), tmp_path)
    assert refresh not in page.read_text()


def test_a_folder_that_is_no_study_is_named(tmp_path, capsys):
    assert app.run(["status", str(tmp_path)]) == 2
    assert "is no study's directory" in capsys.readouterr().err


def test_the_repeats_that_precision_adds_are_announced_and_undo_no_follow_up(tmp_path):
    class Watcher(Counter):
        seen = ()

        def trial_ended(self, label, status):
            super().trial_ended(label, status)
            if self.count % 12 == 0:
                self.seen += (status_of(glance_at(tmp_path)).summary,)
                assert f"Trials: {self.count} done" in self.seen[-1]

    w = {"budgets": [200], "baseline_budgets": [800]}
    document = study(w=w, space=[{"lr": 0.03}], num_studies=3, precision=0.01, sensitivity=True)
    run(document, tmp_path, watcher := Watcher())
    assert "More repeats may follow" in watcher.seen[0] and "More" not in watcher.seen[-1]


def test_crashed_trials_have_a_column_and_a_damaged_file_is_named(tmp_path, capsys):
    (tmp_path / "order").touch()
    document = study(w={"hparam_overrides": {"crashes_if": str(tmp_path / "order")}}, num_studies=1)
    run(document, out := tmp_path / "out", phase="tune")
    assert [row["Crashed"] for row in status_of(glance_at(out)).rows] == ["4", "4"]
    (tmp_path / "order").unlink()
    stopped(document, out, after=8)
    next(out.glob("trials/*/*/*/placement.json")).write_text('{"began": null}')
    assert app.run(["status", str(out)]) == 2
    assert "placement.json is damaged" in capsys.readouterr().err
