"""What an algorithm inherits from its workload, in new studies and in those of format 1."""

import json
import warnings

import pytest

import benchharness as bh
from benchharness.analysis.results.manifest import read_manifest
from tests.studies.support import planned, run_phases, study_file

DECAY = "opt_hparams.weight_decay"
NAMED = {"optimizer": "momentum", DECAY: 0.1, "opt_hparams.momentum": 0.5}
ADAM = {"hparam_overrides": {"optimizer": "adam"}}


def study(folder, overrides, algorithm=ADAM, **workload):
    workload["hparam_overrides"] = overrides
    return study_file(folder, w=workload, algorithms={"x": algorithm}, num_seeds=1)


def first_hparams(path):
    return next(planned(path).jobs("tune")).hparams


@pytest.mark.parametrize("named", [{}, {"optimizer": "momentum"}, {"optimizer": "nesterov"}])
@pytest.mark.parametrize("algorithm", [ADAM, {"search_space": [{"optimizer": "adam"}]}])
def test_an_algorithm_inherits_the_hparams_that_it_has(tmp_path, named, algorithm):
    overrides = named | {DECAY: 0.1, "opt_hparams.momentum": 0.5}
    expected = bh.registry.optimizers.hparams("adam") | {"weight_decay": 0.1}
    assert first_hparams(study(tmp_path, overrides, algorithm))["opt_hparams"] == expected


@pytest.mark.parametrize("named", [{}, {"lr_hparams.schedule": "constant_warmup"}])
def test_a_schedule_inherits_in_the_same_way(tmp_path, named):
    algorithm = {"hparam_overrides": {"lr_hparams.schedule": "cosine_warmup"}}
    path = study(tmp_path, named | {"lr_hparams.warmup_steps": 7}, algorithm)
    assert first_hparams(path)["lr_hparams"]["warmup_steps"] == 7


def test_a_misspelt_key_is_refused_and_not_left_out(tmp_path):
    with pytest.raises(bh.InputError, match="weight_decoy is not an hparam"):
        planned(study(tmp_path, NAMED | {"opt_hparams.weight_decoy": 1}))


def test_a_recipe_merges_as_in_train_and_a_lost_decay_is_pointed_out(tmp_path):
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(NAMED))
    with pytest.warns(UserWarning, match=f"algorithms.x runs without the {DECAY} of workloads.w"):
        found = first_hparams(study(tmp_path, {}, hparam_file="recipe.json"))
    expected = bh.build_hparams(hparam_file=recipe, **ADAM).to_dict()
    assert found["opt_hparams"] == expected["opt_hparams"]


def trial_facts(out):
    return {
        (
            json.loads(file.read_text())["format_version"],
            json.loads(file.with_name("hparams.json").read_text())["opt_hparams"]["weight_decay"],
        )
        for file in out.rglob("meta_data.json")
    }


def test_a_study_stays_in_the_format_and_under_the_rule_that_it_began_with(tmp_path):
    path, new, old = study(tmp_path, NAMED), tmp_path / "new", tmp_path / "old"
    assert run_phases(path, new) == 2
    assert (read_manifest(new).format_version, trial_facts(new)) == (2, {(2, 0.1)})

    old.mkdir()
    plan = json.loads((new / "study.json").read_text()) | {"format_version": 1}
    (old / "study.json").write_text(json.dumps(plan))
    for expected in (2, 0):
        with pytest.warns(UserWarning, match=f"does not inherit {DECAY}. This run was begun"):
            assert run_phases(path, old) == expected
        assert (read_manifest(old).format_version, trial_facts(old)) == (1, {(1, 0.0)})
        (old / "study.json").unlink()  # Then its trials tell the format.
    with warnings.catch_warnings(action="error", category=UserWarning):
        planned(study(tmp_path, {DECAY: 0.1}), old)
