"""`search_space: auto`, its extensions, and keys that point into lists."""

import pytest

import benchharness as bh
from benchharness.engines.auto.draft import SCHEDULE
from benchharness.hyperparameters.merging import flatten
from tests.studies.support import RATE, planned, run_phases, study_file, text_workloads

DECAY, WARM_UP = "opt_hparams.weight_decay", "lr_hparams.warmup_steps"
HEAD = "head_lr_ratio"
BUILT_IN = [
    name
    for name in bh.registry.optimizers.names()
    if "." not in name and bh.registry.optimizers.component(name).is_built_in
]


def file_for(folder, space, optimizer="adam", overrides=None, **changes):
    hparams = {"optimizer": optimizer} | (overrides or {})
    algorithms = {"a": {"hparam_overrides": hparams, "search_space": space}}
    return study_file(folder, algorithms=algorithms, search="adaptive", **changes)


def first_job(*arguments, **changes):
    return next(planned(file_for(*arguments, **changes)).jobs("tune"))


@pytest.mark.sampled("adam")
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_first_round_of_auto_learns_digits(tmp_path, name):
    workload = {
        "num_train_steps": 100,
        "eval_frequency": 100,
        "hparam_overrides": {"hid_sizes": [32]},
    }
    path = file_for(tmp_path, "auto", name, w=workload, num_trials=4, num_seeds=1)
    run_phases(path, tmp_path / "out")
    assert bh.load_measurements(tmp_path / "out")["valid/error_rate"].min() < 0.12


def test_auto_searches_both_momenta_and_spares_biases_from_decay(tmp_path):
    job = first_job(tmp_path, "auto", "muon")
    own = {f"opt_hparams.{key}" for key in ("momentum", "beta2", "adam_lr_ratio")}
    assert set(job.point.hparams) == {RATE, DECAY, WARM_UP, HEAD, "opt_hparams.beta1", *own}
    assert list(job.hparams["weight_decay_exclude"]) == ["role:bias", "role:scale"]
    assert job.hparams["grad_clip"] is None and job.hparams["l2_decay_factor"] is None


@pytest.mark.parametrize(
    ("space", "overrides", "schedule", "cooldown"),
    [
        ("auto", {}, "warmup_stable_decay_warmup", 0.6),
        ("auto", {"lr_hparams.cooldown_fraction": 0.3}, "warmup_stable_decay_warmup", 0.3),
        ("auto", {SCHEDULE: "cosine"}, "cosine", None),
        ({"extends": "auto", SCHEDULE: None}, {}, "constant", None),
        (
            {"extends": "auto", SCHEDULE: {"feasible_points": ["cosine_warmup"]}},
            {},
            "cosine_warmup",
            None,
        ),
    ],
)
def test_auto_holds_the_rate_and_then_decays_it_unless_the_user_says_otherwise(
    tmp_path, space, overrides, schedule, cooldown
):
    rates = first_job(tmp_path, space, overrides=overrides, num_trials=1).hparams["lr_hparams"]
    assert (rates["schedule"], rates.get("cooldown_fraction")) == (schedule, cooldown)


def test_auto_clips_on_text_unless_the_user_says_otherwise(tmp_path):
    options = {"workloads": text_workloads(tmp_path), "num_trials": 1}
    assert first_job(tmp_path, "auto", **options).hparams["grad_clip"] == 1
    job = first_job(tmp_path, "auto", overrides={"grad_clip": 3}, **options)
    assert job.hparams["grad_clip"] == 3


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("optax.adamw", ["b1", "b2", "weight_decay"]),
        ("optax.adam", ["b1", "b2"]),
        ("optax.sgd", ["momentum"]),
        ("torch.optim.AdamW", ["betas.0", "betas.1", "weight_decay"]),
    ],
)
def test_another_optimizer_is_searched_by_its_hparams_names(tmp_path, name, own):
    if name.startswith("torch"):
        pytest.importorskip("torch")
    plan = planned(file_for(tmp_path, "auto", name, num_trials=1))
    space = plan.manifest.workloads[0].searches[0].space
    assert set(space) == {RATE, WARM_UP, HEAD, *(f"opt_hparams.{key}" for key in own)}
    if "adamw" in name.lower():  # The same optimizer must not get another search by its origin.
        built_in = planned(file_for(tmp_path, "auto", num_trials=1)).manifest.workloads[0]
        assert list(space.values()) == list(built_in.searches[0].space.values())


def test_extends_adds_replaces_and_drops_keys(tmp_path):
    space = {
        "extends": "auto",
        "label_smoothing": {"min": 0.1, "max": 0.2},
        RATE: {"feasible_points": [0.004]},
        "opt_hparams": {"beta2": None},
        WARM_UP: None,
        "weight_decay_exclude": None,
    }
    job = first_job(tmp_path, space)
    assert set(job.point.hparams) == {RATE, DECAY, HEAD, "opt_hparams.beta1", "label_smoothing"}
    assert job.hparams["opt_hparams"]["beta2"] == 0.999 and not job.hparams["weight_decay_exclude"]
    rates = job.hparams["lr_hparams"]
    assert (rates["base_lr"], rates["warmup_steps"]) == (0.004, "10%")


@pytest.mark.parametrize("key", ["lr_multipliers.1", "lr_multipliers.1.1", "lr_multipliers[1][1]"])
def test_a_key_may_point_into_a_list(tmp_path, key):
    rules = {"lr_multipliers": [["role:bias", 2], ["role:head", 1]]}
    space = {key: {"feasible_points": [0.25]}, "hid_sizes.0": {"min": 9, "max": 11}}
    hparams = first_job(tmp_path, space, overrides=rules, num_trials=1).hparams
    assert hparams["lr_multipliers"] == (("role:bias", 2), ("role:head", 0.25))
    assert hparams["hid_sizes"] in [(9,), (10,), (11,)]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"extends": "atuo"}, "extends must be one of auto, default.*Did you mean auto"),
        ({"extends": "auto", "opt_hparams.beta_2": None}, "drops opt_hparams.beta_2.*beta2"),
        ({RATE: None}, "must have min and max.*Only a space with `extends`"),
        ({"extend": "auto"}, "write `extends: auto`"),
        ({"extends": "auto", RATE: 0.1}, "A fixed value goes under hparam_overrides"),
        ({"hid_sizes.1": {"min": 2, "max": 4}}, r"hid_sizes.1, but \(8,\) has no entry 1"),
        ({WARM_UP: {"min": "2%", "max": 40}}, "both min and max in percent"),
        ({RATE: {"feasible_points": [1], "widen": True}}, "widen needs a range"),
        ({RATE: {"min": 1, "max": 2, "widen": "yes please"}}, "widen must be true or false"),
    ],
)
def test_a_mistake_in_a_space_is_named(tmp_path, space, message):
    with pytest.raises(bh.InputError, match=message):
        first_job(tmp_path, space)


def test_a_mapping_under_vary_holds_only_its_own_keys(tmp_path):
    vary = {"vary": {"lr_hparams": [{"warmup_steps": 3}]}}
    job = first_job(tmp_path, "auto", w=vary, num_trials=1)
    assert (RATE in job.point.hparams, job.hparams["lr_hparams"]["warmup_steps"]) == (True, 3)


def test_a_search_may_not_overwrite_an_entry_of_a_varied_list(tmp_path):
    with pytest.raises(bh.InputError, match=r"searches hid_sizes\.0, whose list is under vary"):
        first_job(
            tmp_path, {"hid_sizes.0": {"min": 3, "max": 5}}, w={"vary": {"hid_sizes": [[16]]}}
        )


@pytest.mark.exhaustive
def test_a_whole_list_in_extends_replaces_the_search_of_its_entries(tmp_path):
    pytest.importorskip("torch")
    space = {"extends": "auto", "opt_hparams.betas": {"feasible_points": [[0.1, 0.2]]}}
    job = first_job(tmp_path, space, "torch.optim.AdamW", num_trials=1)
    assert list(job.hparams["opt_hparams"]["betas"]) == [0.1, 0.2]


@pytest.mark.exhaustive
def test_an_integer_on_a_log_scale_widens_no_further_than_1(tmp_path):
    space = {WARM_UP: {"min": 1, "max": 12, "scaling": "log", "widen": True}}
    slow = {SCHEDULE: "cosine_warmup", RATE: 0.001}
    workload = {"num_train_steps": 30}
    path = file_for(tmp_path, space, overrides=slow, w=workload, num_trials=16, num_seeds=1)
    run_phases(path, tmp_path / "out")
    assert min(job.point.hparams[WARM_UP] for job in planned(path).jobs("tune")) == 1


def test_auto_leaves_alone_what_the_study_sets(tmp_path):
    given = {SCHEDULE: "constant", "l2_decay_factor": 1e-4, "opt_hparams.beta1": 0.5, HEAD: 2}
    job = first_job(tmp_path, "auto", overrides=given, num_trials=1)
    assert set(job.point.hparams) == {RATE, "opt_hparams.beta2"}
    assert given.items() <= flatten(job.hparams).items()


@pytest.mark.exhaustive
def test_a_list_that_the_algorithm_sets_holds_its_entries(tmp_path):
    pytest.importorskip("torch")
    job = first_job(tmp_path, "auto", "torch.optim.AdamW", {"opt_hparams.betas": [0.5, 0.6]})
    assert set(job.point.hparams) == {RATE, WARM_UP, DECAY, HEAD}
