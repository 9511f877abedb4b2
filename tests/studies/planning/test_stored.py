"""What is stored decides: a study goes on as planned, whatever the defaults have become."""

import json
import shutil

import pytest
import yaml

from benchharness.engines.auto import draft, ranges
from benchharness.errors import InputError
from benchharness.hyperparameters.merging import merge
from benchharness.plan.manifest import read_manifest, write_manifest
from benchharness.studies.sweep import SweepOptions, check_study
from tests.studies.support import RATE, STUDY, planned, run_phases, study_file
from tests.support import ROOT

pytestmark = pytest.mark.slow

SETTINGS = {"search": "adaptive", "num_trials": 5, "num_studies": 1, "num_seeds": 1, "seed": 3}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    run_phases(study_file(folder, algorithms=["sgd"], **SETTINGS), folder / "out")
    return folder / "out"


def shortest(folder, algorithms=("sgd",), **keys):
    study = {"workloads": STUDY["workloads"], "algorithms": algorithms} | keys
    (path := folder / "file.json").write_text(json.dumps(study))
    return path


def other_defaults(monkeypatch):
    monkeypatch.setattr(draft, "_DECAYING", "cosine_warmup")
    monkeypatch.setattr(ranges, "_REACH", 5)


def test_the_plan_holds_every_setting_and_the_fixed_hparams(stored):
    content = json.loads((stored / "study.json").read_text())
    assert SETTINGS.items() <= content["settings"].items()
    fixed = content["workloads"][0]["searches"][0]["fixed"]
    assert (fixed["lr_hparams.cooldown_fraction"], fixed["batch_size"]) == (0.6, 128)


def test_keys_left_out_and_new_defaults_change_nothing(stored, tmp_path, monkeypatch):
    shutil.copytree(stored, out := tmp_path / "out")
    other_defaults(monkeypatch)
    assert run_phases(shortest(tmp_path), out) == 0
    assert (out / "study.json").read_text() == (stored / "study.json").read_text()
    assert run_phases(shortest(tmp_path, num_trials=6), out) in (1, 2)
    assert read_manifest(out).workloads[0].searches[0].fixed["lr_hparams.cooldown_fraction"] == 0.6


def test_a_new_rival_takes_all_to_the_present_defaults(stored, tmp_path, monkeypatch):
    other_defaults(monkeypatch)
    [workload] = planned(shortest(tmp_path, ["sgd", "momentum"]), stored).manifest.workloads
    assert {search.fixed["lr_hparams.schedule"] for search in workload.searches} == {
        "cosine_warmup"
    }


def test_a_space_left_out_stays_and_null_gives_a_key_its_default(tmp_path):
    own = {"sgd": {"search_space": [{RATE: 0.5}]}}
    run_phases(shortest(tmp_path, own, num_studies=1, num_seeds=1), out := tmp_path / "out")
    assert run_phases(shortest(tmp_path), out) == 0
    assert run_phases(shortest(tmp_path, num_seeds=None), out) == 2


def test_rounds_chosen_on_deleted_results_are_chosen_again(stored, tmp_path):
    shutil.copytree(stored, out := tmp_path / "out")
    content = json.loads((out / "study.json").read_text())
    points = content["workloads"][0]["searches"][0]["repeats"][0]
    points[4]["hparams"][RATE] = 0.123
    (out / "study.json").write_text(json.dumps(content))
    assert list(planned(shortest(tmp_path), out).jobs("tune"))[4].point.hparams[RATE] == 0.123
    shutil.rmtree(out / "trials")
    run_phases(shortest(tmp_path), out)
    assert read_manifest(out) == read_manifest(stored)


def test_an_edited_optimizer_whose_trials_were_deleted_gets_its_space_anew(tmp_path):
    source = "import optax, benchharness as bh\n@bh.registry.optimizers.register('grown')\n"
    source += "def grown(learning_rate{}): return optax.sgd(learning_rate)\n"
    (tmp_path / "grown.py").write_text(source.format(""))
    path = shortest(tmp_path, ["grown"], plugins=["grown.py"], **SETTINGS | {"num_trials": 1})
    run_phases(path, tmp_path / "out")
    (tmp_path / "grown.py").write_text(source.format(", power=0.5"))
    shutil.rmtree(tmp_path / "out" / "trials")
    assert "opt_hparams.power" in planned(path).manifest.workloads[0].searches[0].space


def old_study(folder, version, **changes):
    """A copy of what a release stored, and its file."""
    stored = ROOT / "tests" / "stored"
    study = yaml.safe_load((stored / "study_format_1.yaml").read_text())
    return merge(study, changes), shutil.copytree(
        stored / f"study_format_{version}", folder / "out"
    )


def test_trials_that_an_old_plan_has_not_begun_keep_their_folders_and_so_their_shards(tmp_path):
    study, out = old_study(tmp_path, 2)
    shutil.rmtree(out / "trials")
    first = check_study(study, out, SweepOptions())
    write_manifest(out, first.manifest)
    second = check_study(study, out, SweepOptions())
    names = [[job.path.name for job in plan.jobs("tune")] for plan in (first, second)]
    assert names == [["e311f8b49b5e-297840432", "5b7ff84ea0f9-297840433"]] * 2


def test_a_study_in_which_an_algorithm_lost_the_workloads_decay_is_refused_by_that_fault(tmp_path):
    decayed = {"hparam_overrides": {"optimizer": "momentum", "opt_hparams.weight_decay": 0.1}}
    study, out = old_study(tmp_path, 1, workloads={"w": decayed})
    with pytest.raises(
        InputError, match=r"fault .* not inherit the workload's opt_hparams\.weight"
    ):
        check_study(study, out, SweepOptions())
