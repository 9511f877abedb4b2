"""What releases have offered, which every later one must keep."""

import json
import shutil

import jax
import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli.app import run
from tests.support import ROOT, files_under, repeatable, rows

STORED = ROOT / "tests" / "stored"
OFFERED = json.loads((STORED / "offered.json").read_text())


def test_the_public_names_are_those_offered():
    assert dir(bh) == OFFERED["names"]
    assert all(getattr(bh, name) for name in dir(bh))


@pytest.mark.parametrize("command", OFFERED["flags"])
def test_a_command_keeps_its_flags(command, capsys):
    assert run([command, "--help"]) == 0
    assert {f"--{flag}" for flag in OFFERED["flags"][command].split()} <= set(
        capsys.readouterr().out.split()
    )


@pytest.mark.parametrize("kind", OFFERED["components"])
def test_components_keep_their_names_and_hparams(kind):
    for name, keys in OFFERED["components"][kind].items():
        assert set(keys.split()) <= set(getattr(bh.registry, kind).hparams(name)), name


@pytest.mark.filterwarnings("ignore:.*goes on with other")
@pytest.mark.parametrize("version", [1, "1_muon", 2, "2_sharded", 3])
def test_a_stored_trial_opens_and_resumes(tmp_path, version):
    """It stopped at step 10 of 20. `finished.csv` has the rows of the unbroken run."""
    trial = shutil.copytree(STORED / f"trial_format_{version}", tmp_path / "trial")
    assert bh.load_checkpoint(trial)["global_step"] == 10
    assert bh.load_measurements(trial)["global_step"].tolist() == [5, 10]
    hps = bh.build_hparams(hparam_file=trial / "hparams.json")
    with jax.default_matmul_precision("highest"):  # A CPU made those rows.
        assert len(list(bh.train(hps, trial, num_train_steps=20, eval_frequency=5))) == 2
    shutil.copy(trial / "finished.csv", tmp_path / "measurements.csv")
    for row, expected in zip(*(repeatable(rows(t)) for t in (trial, tmp_path)), strict=True):
        numbers = [{key: float(value) for key, value in r.items()} for r in (row, expected)]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*goes on with other")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.usefixtures("blank_plots")
def test_a_stored_study_opens_reports_and_resumes(tmp_path, version):
    study = shutil.copytree(STORED / f"study_format_{version}", tmp_path / "study")
    assert bh.load_measurements(study).groupby("phase").size().to_dict() == {
        "tune": 11,
        "retest": 5,
    }
    assert run(["report", str(study)]) == 0
    before = pd.read_csv(study / "trials.csv")
    assert list(before.status) == ["done", "diverged", "incomplete", "pending"]
    finished = [files_under(trial) for trial in before.trial_dir[:2]]

    bh.run_study(STORED / "study_format_1.yaml", study)
    after = pd.read_csv(study / "trials.csv")
    assert list(after.trial_dir) == list(before.trial_dir)
    assert [files_under(trial) for trial in after.trial_dir[:2]] == finished
    assert [row["preemption_count"] for row in rows(after.trial_dir[2])] == list("0000011111")
    unbroken = [1.600301, 1.606294, 1.562998]  # As the release that wrote the study gave them.
    assert list(after["test/ce_loss"].dropna()) == pytest.approx(unbroken, rel=1e-4)
