"""Whole studies: in process, in shards, on Ray, and interrupted."""

import json
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.plan.manifest import read_manifest
from benchharness.storage.lock import writer_lock
from tests.studies.support import (
    ON_RAY,
    RATE,
    STUDY,
    UNTUNED,
    assert_same_study,
    formula_study,
    planned,
    repeated_reports,
    run_phases,
    study_file,
    with_mishaps,
)
from tests.support import (
    PLUGINS,
    assert_same_trial,
    command,
    count_compilations,
    files_under,
    python,
    run,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_plots")]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    summary = bh.run_study(study_file(folder), folder / "out")
    assert list(summary.algorithm) == ["a", "b"]
    return folder / "out"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_best_point_is_retested_on_fresh_seeds_as_ordinary_trials(reference, tmp_path):
    trials = pd.read_csv(reference / "trials.csv")
    tuning, retest = trials[trials.phase == "tune"], trials[trials.phase == "retest"]
    assert list(tuning.status) == ["done", "done", "diverged", "done"]
    best = tuning.loc[tuning.groupby("algorithm")["valid/ce_loss"].idxmin(), RATE]
    assert list(retest[RATE]) == list(best.repeat(2))
    assert not set(retest.rng_seed) & set(tuning.rng_seed)
    means = retest.groupby("algorithm")["test/ce_loss"].mean()
    assert list(pd.read_csv(reference / "summary.csv")["mean"]) == pytest.approx(list(means))
    trial = Path(retest.trial_dir.iloc[0])
    hparams = bh.build_hparams(hparam_file=trial / "hparams.json")
    run(hparams, tmp_path, num_train_steps=15, eval_frequency=5)
    assert_same_trial(trial, tmp_path)


def test_a_moved_study_runs_only_what_is_new_and_compiles_nothing(reference, tmp_path, out):
    shutil.copytree(reference, out)
    before = files_under(out / "trials")
    assert run_phases(study_file(tmp_path), out) == 0
    assert not read_manifest(out).exploratory
    with count_compilations() as compiled:
        assert run_phases(study_file(tmp_path, num_seeds=3), out) == 2
        algorithms = STUDY["algorithms"] | {"c": STUDY["algorithms"]["a"]}
        assert run_phases(study_file(tmp_path, num_seeds=3, algorithms=algorithms), out) == 5
    assert not compiled
    assert read_manifest(out).exploratory
    assert before.items() <= files_under(out / "trials").items()


def test_dropping_seeds_after_a_report_makes_a_study_exploratory_too(reference, tmp_path):
    assert planned(study_file(tmp_path, num_seeds=1), reference).manifest.exploratory


def test_shards_give_the_same_study(reference, tmp_path, out, capsys):
    def shard(phase, index):
        flags = [f"--experiment_dir={out}", f"--phase={phase}", f"--shard={index}/3"]
        return app.run(["sweep", str(study_file(tmp_path)), *flags])

    assert shard("tune", 2) == 0
    assert shard("retest", 2) == 2
    assert [shard("tune", 0), shard("tune", 1), *(shard("retest", i) for i in range(3))] == [0] * 5
    assert capsys.readouterr().err.count("  w: ") == 8
    assert app.run(["report", str(out)]) == 0
    assert_same_study(reference, out)


@pytest.mark.exhaustive
def test_a_study_that_is_killed_loses_nothing_and_repeats_no_trial(reference, tmp_path, out):
    arguments = ["sweep", str(with_mishaps(tmp_path, "SIGKILL-5")), f"--experiment_dir={out}"]
    assert command(*arguments).returncode == -signal.SIGKILL
    (tmp_path / "SIGTERM-14").touch()
    assert command(*arguments).returncode == 128 + signal.SIGTERM
    assert app.run(arguments) == 0
    assert repeated_reports(tmp_path) == 1  # The one that the kill cut short.
    assert_same_study(reference, out)


def test_ray_stays_on_loopback_and_survives_a_killed_worker(reference, tmp_path, out):
    pytest.importorskip("ray")
    arguments = ["sweep", with_mishaps(tmp_path, "SIGKILL-5"), f"--experiment_dir={out}"]
    # Ray keeps a token in the home directory.
    result = python("-c", ON_RAY, *arguments, "--executor=ray", env={"HOME": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "SIGKILL-5").exists()
    assert repeated_reports(tmp_path) == 1
    assert_same_study(reference, out)


def test_a_crash_is_recorded_while_the_others_go_on_and_is_retried(tmp_path, out, capsys):
    path = with_mishaps(tmp_path, "crash-momentum")
    assert app.run(["sweep", str(path), f"--experiment_dir={out}"]) == 1
    assert "No verdict, because 2 of the trials of a crashed" in capsys.readouterr().out
    statuses = list(pd.read_csv(out / "trials.csv").status)
    assert statuses == ["crashed", "crashed", "diverged", "done", "done", "done"]
    assert "MemoryError: as ordered" in next(out.rglob("crash.txt")).read_text()
    (tmp_path / "crash-momentum").unlink()
    assert run_phases(path, out) == 4
    assert not list(out.rglob("crash.txt"))


def test_finished_trials_of_a_changed_plugin_are_not_reused_unasked(tmp_path, out):
    source = "import benchharness as bh\n@bh.registry.schedules.register('own_rate')\n"
    source += "def own_rate(n, *, base_lr: float): return lambda step: base_lr + 0 * step\n"
    (tmp_path / "own.py").write_text(source)
    algorithms = {"a": {"hparam_overrides": {"lr_hparams.schedule": "own_rate"}} | UNTUNED}
    path = study_file(tmp_path, plugins=["own.py"], algorithms=algorithms, num_seeds=1)
    assert run_phases(path, out) == 2
    (tmp_path / "own.py").write_text(source.replace("+ 0", "+ 1"))
    with pytest.raises(bh.InputError, match="the plugin own has changed"):
        run_phases(path, out)
    assert run_phases(path, out, allow_code_change=True) == 0

    [retest] = sorted(out.glob("trials/w/a/*"), key=seed_of)[1:]
    before = sorted(files_under(retest).values())
    (replay := out / "explain" / "w" / "a" / f"{retest.name}.csv").parent.mkdir(parents=True)
    replay.touch()
    (out / "report.html").touch()
    path = study_file(tmp_path, plugins=["own.py"], algorithms=algorithms, num_seeds=2)
    assert run_phases(path, out, allow_code_change=True) == 2
    tuning, *retests = (
        json.loads((trial / "meta_data.json").read_text())["plugins"]
        for trial in sorted(out.glob("trials/w/a/*"), key=seed_of)
    )
    assert tuning != retests[0] == retests[1]
    assert sorted(files_under(out / "superseded").values()) == before
    assert not replay.exists()
    assert "the code changed, and its retests ran again" in read_manifest(out).edits
    assert run_phases(path, out, allow_code_change=True) == 0


def seed_of(trial):
    return int(trial.name.split("-")[1])


@pytest.mark.parametrize("workload", ["w", "other"])
def test_another_study_does_not_replace_the_plan_of_a_directory(out, workload):
    first = formula_study(num_studies=1, num_seeds=1, num_trials=2)
    run_phases(first, out)
    before = files_under(out)
    second = first | {"workloads": {workload: first["workloads"]["w"]}}
    speed = 3.0 if workload == "w" else 2.0
    second["algorithms"] = {
        "new": first["algorithms"]["fast"] | {"hparam_overrides": {"speed": speed}}
    }
    with pytest.raises(bh.InputError, match="holds another study"):
        run_phases(second, out)
    assert files_under(out) == before


def test_a_directory_in_other_use_is_refused(tmp_path, out):
    with writer_lock(out), pytest.raises(bh.InputError, match="another run is writing"):
        bh.run_study(study_file(tmp_path), out)
    own_file = study_file(tmp_path).rename(out / "study.json")
    before = files_under(out)
    with pytest.raises(bh.InputError, match="that is no study's"):
        bh.run_study(own_file, out)
    assert files_under(out) == before


def test_a_target_that_no_callback_reports_stops_the_sweep_at_the_first_trial(tmp_path, out):
    def watching(metric):
        callback = {"callback_name": "scripted", "values": [3, 2, 1], "every": 5}
        workload = {"callback_configs": [callback], "target": {"metric": metric}}
        return study_file(tmp_path, plugins=[str(PLUGINS / "noisy.py")], w=workload)

    with pytest.raises(bh.InputError, match=r"in no report\. Did you mean scripted/value"):
        bh.run_study(watching("scripted/valeu"), out)
    assert len(list(out.rglob("meta_data.json"))) == 1
    assert app.run(["report", str(out)]) == 2
    assert run_phases(watching("scripted/value"), out) == 7
