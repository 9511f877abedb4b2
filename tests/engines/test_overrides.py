"""What an algorithm inherits from its workload."""

import json

import pytest

import benchharness as bh
from tests.studies.support import UNTUNED, planned, study_file

DECAY = "opt_hparams.weight_decay"
NAMED = {"optimizer": "momentum", DECAY: 0.1, "opt_hparams.momentum": 0.5}
ADAM = {"hparam_overrides": {"optimizer": "adam"}} | UNTUNED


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
    algorithm = {"hparam_overrides": {"lr_hparams.schedule": "cosine_warmup"}} | UNTUNED
    path = study(tmp_path, named | {"lr_hparams.warmup_steps": 7}, algorithm)
    assert first_hparams(path)["lr_hparams"]["warmup_steps"] == 7


def test_a_misspelt_key_is_refused_and_not_left_out(tmp_path):
    with pytest.raises(bh.InputError, match="weight_decoy is not an hparam"):
        planned(study(tmp_path, NAMED | {"opt_hparams.weight_decoy": 1}))


def test_a_recipe_merges_as_in_train_and_a_lost_decay_is_pointed_out(tmp_path):
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(NAMED))
    with pytest.warns(UserWarning, match=f"algorithms.x runs without the {DECAY} of workloads.w"):
        found = first_hparams(study(tmp_path, {}, hparam_file="recipe.json"))
    expected = bh.build_hparams(
        hparam_file=recipe, hparam_overrides={"optimizer": "adam"}
    ).to_dict()
    assert found["opt_hparams"] == expected["opt_hparams"]
