"""`explain` against closed forms, stored checkpoints and the stored rows."""

import json
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli.app import run
from benchharness.explanation.noise_scale import gradient_noise_scale
from benchharness.explanation.replay import replay
from benchharness.hyperparameters.config import read_config
from benchharness.results.records import read_record
from benchharness.training import initial_state
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from tests.datasets.text.test_tokenizer import TEXT, saved, trained
from tests.datasets.written_data import write
from tests.studies.support import run_phases
from tests.support import ROOT, files_under, hparams
from tests.training.trial.test_kept_files import train

pytestmark = pytest.mark.slow

TARGET = {"metric": "valid/ce_loss", "mode": "below"}
MEASURING, NOISE = "benchharness.explanation.measuring", "benchharness.explanation.noise_scale"
CURVATURES = 1 / np.arange(1, 101)


@pytest.mark.parametrize(("batch_size", "weight"), [(16, 1.0), (16, 0.2), (256, 0.2)])
@pytest.mark.sampled("16-1.0", "16-0.2")
def test_the_noise_scale_is_that_of_the_noisy_quadratic(batch_size, weight):
    """The gradient is H w, and the covariance of one example's gradient is H."""
    hps = hparams(model="nqm", dataset="nqm_noise", batch_size=batch_size)
    setup = TrialSetup.for_training(read_config(hps), RunOptions())
    state = initial_state.state_at_step_0(setup, {"weights": np.full(100, weight, "f4")}, {})
    expected = CURVATURES.sum() / np.sum((CURVATURES * weight) ** 2)
    assert gradient_noise_scale(setup, state) == pytest.approx(expected, rel=0.25)


def test_a_noise_scale_that_cannot_be_measured_is_left_empty(monkeypatch):
    monkeypatch.setattr(f"{NOISE}._MAX_BATCHES", 64)
    hps = hparams(model="nqm", dataset="nqm_noise", batch_size=16)
    setup = TrialSetup.for_training(read_config(hps), RunOptions())
    state = initial_state.state_at_step_0(setup, {"weights": np.zeros(100, "f4")}, {})
    assert np.isnan(gradient_noise_scale(setup, state))


@pytest.fixture
def only_updates(monkeypatch, blank_plots):
    """Replays then measure neither the sharpness nor the noise scale, which take most time."""
    monkeypatch.setattr(f"{MEASURING}.CurvatureEvaluator", lambda setup, config: None)
    monkeypatch.setattr(f"{MEASURING}.gradient_noise_scale", lambda setup, state: 1.0)


@pytest.fixture(scope="module")
def explained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explained") / "study"
    workload = {"num_train_steps": 11, "eval_frequency": 4, "checkpoint_steps": [5, 6]}
    workload |= {"hparam_overrides": {"hid_sizes": [8, 8]}, "target": TARGET}
    algorithms = {
        name: {
            "hparam_overrides": {"optimizer": name, "lr_hparams.base_lr": 0.01},
            "search_space": "none",
        }
        for name in ("adam", "muon")
    }
    study = {
        "num_studies": 1,
        "num_seeds": 1,
        "workloads": {"w": workload},
        "algorithms": algorithms,
    }
    (file := directory.with_name("study.json")).write_text(json.dumps(study))
    run_phases(file, directory)
    before = files_under(directory / "trials")
    with mock.patch.multiple(NOISE, _MIN_BATCHES=4, _MAX_BATCHES=4):
        assert run(["explain", str(directory)]) == 0
    assert files_under(directory / "trials") == before
    return directory


def retest_of(study, algorithm):
    trials = bh.load_measurements(study).query("phase == 'retest' and algorithm == @algorithm")
    return trials.trial_dir.iloc[0]


def test_the_replay_is_exact_and_muon_only_lacks_the_preconditioned_sharpness(explained):
    table = pd.read_csv(explained / "explanation.csv").set_index("algorithm")
    assert (table.replay_mismatch == 0).all()
    assert list(table.global_step["muon"]) == list(range(1, 11))
    assert (table.sharpness > 0).all()
    assert (table.preconditioned_sharpness["adam"] > 0).all()
    assert table.preconditioned_sharpness["muon"].isna().all()
    page = (explained / "report.html").read_text()
    assert "No preconditioner is offered by muon." in page


@pytest.mark.parametrize("algorithm", ["adam", "muon"])
def test_the_updates_are_those_between_the_stored_checkpoints(explained, algorithm):
    trial = retest_of(explained, algorithm)
    old, new = (bh.load_checkpoint(trial, step)["params"]["Dense_1"]["kernel"] for step in (5, 6))
    table = pd.read_csv(explained / "explanation.csv")
    [row] = table.query("algorithm == @algorithm and global_step == 5").to_dict("records")
    assert row["update_rms/hidden"] == pytest.approx(np.sqrt(np.mean((new - old) ** 2)), rel=1e-5)
    ratio = np.linalg.norm(new - old) / np.linalg.norm(old)
    assert row["update_ratio/hidden"] == pytest.approx(ratio, rel=1e-5)


@pytest.mark.usefixtures("only_updates")
def test_a_replay_that_differs_is_pointed_out_and_only_missing_ones_run(
    explained, tmp_path, capsys
):
    study = shutil.copytree(explained, tmp_path / "study")
    shutil.rmtree(study / "explain/w/adam")
    file = f"{retest_of(study, 'adam')}/measurements.csv"
    rows = pd.read_csv(file)
    rows.assign(train_cost=rows.train_cost * 1.25).to_csv(file, index=False)
    assert run(["explain", str(study)]) == 0
    printed = capsys.readouterr()
    assert "replay 1/1  adam on w" in printed.err
    assert "The replay of adam on w differs from the stored trial by up to 20.0%" in printed.out


@pytest.mark.usefixtures("only_updates")
def test_only_the_chosen_workloads_and_repeats_are_replayed(tmp_path, capsys):
    workload = {"num_train_steps": 2, "hparam_overrides": {}, "target": TARGET}
    workloads = dict.fromkeys(["deep", "wide [a]", "wide [b]"], workload)
    study = {"num_seeds": 1, "num_studies": 2, "workloads": workloads}
    study["algorithms"] = {"a": {"search_space": "none"}}
    bh.run_study(study, tmp_path)

    def replayed(*flags):
        assert run(["explain", str(tmp_path), *flags]) == 0
        table = pd.read_csv(tmp_path / "explanation.csv")
        return table.groupby("workload").repeat.nunique().to_dict()

    assert run(["explain", str(tmp_path), "--workload=tall"]) == 2
    assert (
        "tall matches no workload with a finished retest. Those are: deep;"
        in capsys.readouterr().err
    )
    assert replayed("--workload=wide*", "--num_repeats=1") == {"wide [a]": 1, "wide [b]": 1}
    assert replayed("--workload=wide [b]") == {"wide [a]": 1, "wide [b]": 2}


@pytest.mark.usefixtures("only_updates")
def test_a_replay_uses_the_tokenizer_that_the_trial_kept(tmp_path):
    data, file = write(tmp_path / "a.txt", TEXT.encode()), saved(trained("gpt2"), tmp_path)
    train(tmp_path / "trial", data, 1, tokenizer=file)
    file.unlink()
    table = replay(read_record(tmp_path / "trial"), tmp_path / "scratch", None, False)
    assert list(table.replay_mismatch) == [0]


@pytest.mark.filterwarnings("ignore:.*goes on with other")
@pytest.mark.usefixtures("only_updates")
def test_a_study_of_format_1_is_explained_once_it_has_a_retest(tmp_path, capsys):
    study = shutil.copytree(ROOT / "tests/stored/study_format_1", tmp_path / "study")
    assert run(["explain", str(study)]) == 2
    assert "no finished retest" in capsys.readouterr().err
    assert run(["explain", str(tmp_path)]) == 2
    bh.run_study(ROOT / "tests/stored/study_format_1.yaml", study)
    assert run(["explain", str(study)]) == 0
    # Its first rows were computed on another machine.
    assert pd.read_csv(study / "explanation.csv").replay_mismatch.max() < 1e-4
