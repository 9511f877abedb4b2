"""A real study in rounds gives the same trials however it is run, and however it is stopped."""

import random
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.plan.manifest import read_manifest
from benchharness.runtime.monitor import Preempted
from benchharness.studies.sweep import StudyMonitor, SweepOptions, sweep
from tests.studies.support import ON_RAY, RATE, assert_same_study, run_phases, with_mishaps
from tests.support import python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_plots")]

TOO_LOW = {RATE: {"min": 1e-5, "max": 1e-3, "scaling": "log", "widen": True}}
SETTINGS = {
    "search": "adaptive",
    "prune": True,
    "num_trials": 10,
    "algorithms": {"a": {"search_space": TOO_LOW}},
}


def arguments(folder, *orders, **changes):
    path = with_mishaps(folder, *orders, **SETTINGS | changes)
    return ["sweep", str(path), f"--experiment_dir={folder / 'out'}"]


def assert_same_trials(reference, folder):
    assert_same_study(reference, folder / "out")
    assert len(list(folder.glob("out/trials/*/*/*"))) == len(list(reference.glob("trials/*/*/*")))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    assert app.run(arguments(folder)) == 0
    return folder / "out"


def test_it_leaves_a_range_that_is_too_low_and_prunes_within_its_steps(reference):
    tuning = pd.read_csv(reference / "trials.csv").query("phase == 'tune'")
    assert tuning[RATE][tuning["valid/ce_loss"].idxmin()] > 0.05
    assert 9 * 15 < tuning.global_step.sum() <= 10 * 15
    pruned = tuning[tuning.status == "pruned"]
    assert len(pruned) and (pruned.global_step < 15).all()
    assert read_manifest(reference).workloads[0].searches[0].space[RATE].max == tuning[RATE].max()


def test_job_arrays_run_it_round_by_round(reference, tmp_path, capsys):
    def array(phase):
        flags = ([f"--phase={phase}", f"--shard={index}/2"] for index in range(2))
        return [app.run([*arguments(tmp_path), *own]) for own in flags]

    assert array("tune") == [0, 0]
    assert "rounds may be left" in capsys.readouterr().err
    assert app.run(["report", str(tmp_path / "out")]) == 0
    for _ in range(6):
        if (codes := array("retest")) == [0, 0]:
            break
        assert codes == [2, 2] and array("tune") == [0, 0]
    assert app.run(["report", str(tmp_path / "out")]) == 0
    assert_same_trials(reference, tmp_path)
    assert not read_manifest(tmp_path / "out").exploratory


def test_signals_at_random_moments_change_nothing(reference, tmp_path):
    class Interrupter(StudyMonitor):
        def advanced(self, step):
            self.signal_number = signal.SIGTERM if rng.random() < 0.2 else 0

    rng, path, stops = random.Random(0), arguments(tmp_path)[1], 0
    while True:
        try:
            sweep(path, tmp_path / "out", SweepOptions(), Interrupter())
            break
        except Preempted:
            stops += 1
    assert stops >= 3
    assert_same_trials(reference, tmp_path)


@pytest.mark.exhaustive
def test_kills_at_random_moments_change_nothing(reference, tmp_path):
    rng, log = random.Random(0), tmp_path / "log"
    log.touch()
    for _ in range(4):
        lines = len(log.read_text().splitlines()) + rng.randint(4, 7)
        child = subprocess.Popen([sys.executable, "-m", "benchharness", *arguments(tmp_path)])
        while len(log.read_text().splitlines()) < lines and child.poll() is None:
            time.sleep(0.005)
        time.sleep(0.05 * rng.random())
        child.kill()
        assert child.wait() == -signal.SIGKILL
    assert app.run(arguments(tmp_path)) == 0
    assert_same_trials(reference, tmp_path)


@pytest.mark.exhaustive
def test_ray_gives_the_same_trials_though_a_worker_dies(reference, tmp_path):
    pytest.importorskip("ray")
    flags = *arguments(tmp_path, "SIGKILL-17"), "--executor=ray"
    result = python("-c", ON_RAY, *flags, env={"HOME": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "SIGKILL-17").exists()
    assert_same_trials(reference, tmp_path)


@pytest.mark.exhaustive
def test_a_crash_holds_the_search_until_it_is_retried(reference, tmp_path):
    with pytest.warns(UserWarning, match="4 of the trials crashed"):
        bh.run_study(arguments(tmp_path, "crash-momentum")[1], tmp_path / "out")
    (tmp_path / "crash-momentum").unlink()
    assert app.run(arguments(tmp_path)) == 0
    assert_same_trials(reference, tmp_path)


def test_more_trials_add_to_the_earlier_ones_and_progress_shows_the_best(
    reference, tmp_path, capsys
):
    shutil.copytree(reference, tmp_path / "out")
    # The callback's folder is an option of the trials, so it must stay the same.
    path = with_mishaps(reference.parent, **SETTINGS)
    assert run_phases(path, tmp_path / "out") == 0
    path = with_mishaps(reference.parent, **SETTINGS | {"num_trials": 12})
    assert app.run(["sweep", str(path), f"--experiment_dir={tmp_path / 'out'}"]) == 0
    old, new = (
        pd.read_csv(folder / "trials.csv").query("phase == 'tune'")
        for folder in (reference, tmp_path / "out")
    )
    assert list(new[RATE][: len(old)]) == list(old[RATE]) and len(new) > len(old)
    last = [line for line in capsys.readouterr().err.splitlines() if line.startswith("tune ")][-1]
    shown = float(last.split("best valid/ce_loss ")[1].rstrip(")").split(",")[0])
    assert shown == pytest.approx(new["valid/ce_loss"].min(), rel=1e-2)
    assert not read_manifest(tmp_path / "out").exploratory
