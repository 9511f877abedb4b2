"""`auto` treats every algorithm alike, the user's own above all."""

import json
import warnings

import pytest

import benchharness as bh
from benchharness.engines.auto.draft import MASK, SCHEDULE, WARM_UP
from benchharness.hyperparameters.merging import flatten
from tests.studies.support import RATE, UNTUNED, planned, run_phases, study_file, text_workloads
from tests.support import PLUGINS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_plots")]

DECAY, EMBEDDING = "opt_hparams.weight_decay", "embedding_lr_ratio"
OWN_RATES = {"search_space": {RATE: {"min": 0.001, "max": 0.1}}}


def file_for(folder, algorithms, **changes):
    plugins = [str(PLUGINS / "own_optimizers.py")]
    if any(
        name.startswith(("torch", "own_class", "own_with", "own_by", "own_sc"))
        for name in algorithms
    ):
        pytest.importorskip("torch")
        plugins.append(str(PLUGINS / "own_classes.py"))
    settings = {"algorithms": algorithms, "plugins": plugins, "search": "adaptive", "num_trials": 1}
    return study_file(folder, **settings | changes)


def searches(*arguments, **changes):
    [workload] = planned(file_for(*arguments, **changes)).manifest.workloads
    return workload.searches


def ranges(search):
    return sorted((d.min, d.max, search.starts[key]) for key, d in search.space.items())


@pytest.mark.parametrize(
    "names",
    [
        ("adam", "own_adamw", "optax.adamw"),
        ("adam", "own_class"),
        ("lion", "own_lion"),
        ("momentum", "own_heavy_ball", "torch.optim.SGD"),
        ("lars", "optax.lars"),
        ("adabelief", "optax.adabelief"),
    ],
    ids="=".join,
)
@pytest.mark.sampled("adam=own_adamw=optax.adamw", "adam=own_class")
def test_an_algorithm_gets_the_same_space_however_it_was_written_or_named(tmp_path, names):
    built_in, *others = searches(tmp_path, names)
    for other in others:
        assert ranges(other) == ranges(built_in)
        assert other.fixed[MASK] == built_in.fixed[MASK] == ("role:bias", "role:scale")


def test_a_second_moment_under_another_name_gets_the_same_range(tmp_path):
    """Their weight decays differ, since only PyTorch's is added to the gradient."""
    ours, theirs = searches(tmp_path, ["rmsprop", "torch.optim.RMSprop"])
    assert ours.space["opt_hparams.beta2"] == theirs.space["opt_hparams.alpha"]
    assert ours.space[RATE] == theirs.space[RATE]


def test_twins_try_the_same_points(tmp_path):
    one, other = searches(tmp_path, ["adam", "own_class"], num_trials=4)
    for ours, theirs in zip(one.repeats[0], other.repeats[0], strict=True):
        assert sorted(map(str, ours.hparams.values())) == sorted(map(str, theirs.hparams.values()))


def test_every_algorithm_searches_a_rate_for_the_embedding(tmp_path):
    algorithms = {"adam": {}, "own_adamw": {}, "muon": {}, "sgd": OWN_RATES}
    workloads = text_workloads(tmp_path)
    workloads["w"]["hparam_overrides"]["lr_multipliers"] = [["role:bias", 2.0]]
    with warnings.catch_warnings(action="ignore"):
        found = searches(tmp_path, algorithms, workloads=workloads)
    assert len({search.space[EMBEDDING] for search in found}) == 1
    assert EMBEDDING not in searches(tmp_path, ["adam"])[0].space  # The digits have none.


@pytest.mark.parametrize(
    ("name", "decays"),
    [
        ("own_with_modes", True),  # They do nothing.
        ("own_evaluated_elsewhere", False),
        ("own_averaged", False),
        ("schedule_free_adamw", False),
        ("optax.lookahead", True),
    ],
)
def test_what_an_optimizer_is_decides_whether_its_rate_decays(tmp_path, name, decays):
    [search] = searches(tmp_path, [name])
    assert search.fixed[SCHEDULE] == ("warmup_stable_decay_warmup" if decays else "constant_warmup")


@pytest.mark.parametrize(("name", "rate"), [("own_scaled", 3), ("prodigy", 1)])
def test_an_optimizer_that_finds_its_step_size_starts_at_its_own_rate(tmp_path, name, rate):
    assert searches(tmp_path, [name])[0].starts[RATE] == rate


def own_keys(search):
    return {key.removeprefix("opt_hparams.") for key in search.space if key.startswith("opt_")}


def test_a_users_floats_are_searched_around_their_defaults_and_guards_are_not(tmp_path):
    [search] = searches(tmp_path, ["own_power"])
    assert own_keys(search) == {"power", "memory"}
    power, memory = search.space["opt_hparams.power"], search.space["opt_hparams.memory"]
    assert power.min < 0.5 < power.max and memory.min < 0.99 < memory.max < 1


def test_declared_ranges_replace_the_guessed_ones(tmp_path):
    [search] = searches(tmp_path, ["own_declared"])
    assert own_keys(search) == {"power", "form"}
    power = search.space["opt_hparams.power"]
    assert (power.min, power.max, power.widen) == (0, 1, False)
    with pytest.raises(
        bh.InputError, match=r"pover is not one of its hparams\. Did you mean power"
    ):
        searches(tmp_path, ["own_misdeclared"])


def test_with_more_than_three_floats_it_asks_which(tmp_path):
    with pytest.raises(
        bh.InputError, match=r"has 4 hparams of its own, power, a, b and c.*search="
    ):
        searches(tmp_path, ["own_many"])
    chosen = {"search_space": {"extends": "auto", "opt_hparams.a": {"min": 1, "max": 3}}}
    assert own_keys(searches(tmp_path, {"own_many": chosen})[0]) == {"a"}
    held = {"hparam_overrides": {"opt_hparams.a": 1}}
    assert own_keys(searches(tmp_path, {"own_many": held})[0]) == {"power", "b", "c"}


@pytest.mark.parametrize("name", ["own_normalized", "own_by_name"])
def test_a_mask_that_one_algorithm_cannot_take_goes_to_none(tmp_path, name):
    (tmp_path / "recipe.json").write_text(json.dumps({MASK: ["role:bias"]}))
    found = searches(tmp_path, ["adam", name], w={"hparam_file": "recipe.json"})
    assert [(search.fixed[MASK], DECAY in search.space) for search in found] == [((), True)] * 2


def test_normalized_descent_steps_as_far_as_its_rate(tmp_path):
    space = {"extends": "auto", "head_lr_ratio": None, DECAY: {"min": 1e-9, "max": 2e-9}}
    own = {"hparam_overrides": {RATE: 0.1, SCHEDULE: "constant"}, "search_space": space}
    workload = {"training_metrics_config": {"enable_update_norms": True}}
    run_phases(file_for(tmp_path, {"own_normalized": own}, w=workload), tmp_path / "out")
    norms = bh.load_measurements(tmp_path / "out").filter(like="update_norm/")
    assert list((norms**2).sum(axis=1) ** 0.5) == pytest.approx([0.1] * len(norms), rel=1e-4)


def test_a_mask_that_would_make_two_copies_of_an_optimizer_is_refused(tmp_path):
    with pytest.raises(bh.InputError, match="own_normalized as two separate optimizers"):
        searches(tmp_path, ["own_normalized"], w={"hparam_overrides": {MASK: ["role:bias"]}})


@pytest.mark.filterwarnings("ignore:.*tunes")
def test_rivals_get_the_schedule_clipping_and_mask_unless_they_set_their_own(tmp_path):
    own = {SCHEDULE: "cosine", "grad_clip": 5.0, MASK: ("role:head",)}
    algorithms = {
        "adam": {},
        "lion": OWN_RATES,
        "nadamw": UNTUNED,
        "lamb": OWN_RATES | {"hparam_overrides": own},
    }
    auto, *rivals, last = searches(tmp_path, algorithms, workloads=text_workloads(tmp_path))
    given = {key: auto.fixed[key] for key in own}
    assert all(given.values()) and given[SCHEDULE] != "constant"
    for rival in rivals:
        assert given.items() <= rival.fixed.items() and rival.fixed[WARM_UP] == "10%"
    assert own.items() <= last.fixed.items()


def test_without_auto_nothing_is_added(tmp_path):
    plan = planned(file_for(tmp_path, {"adam": UNTUNED}))
    [job] = plan.jobs("tune")
    expected = bh.build_hparams(hparam_overrides={"optimizer": "adam", "hid_sizes": [8]}).to_dict()
    assert flatten(job.hparams) | {"rng_seed": 0} == flatten(expected)


def test_default_means_auto(tmp_path):
    one, other = searches(tmp_path, {"a": {}, "b": {"search_space": "default"}})
    assert (one.fixed, one.space, one.repeats) == (other.fixed, other.space, other.repeats)


def test_shampoo_preconditions_every_hidden_matrix(tmp_path):
    wide = {"hparam_overrides": {"hid_sizes": [2, 5000, 2]}}
    [search] = searches(tmp_path, ["shampoo"], w=wide)
    assert search.fixed["opt_hparams.skip_preconditioning_dim_size_gt"] >= 5000


def test_what_only_the_author_can_judge_is_stored_and_reported(tmp_path):
    path = file_for(tmp_path, ["adam", "optax.adam"], num_seeds=1)
    sentence = "algorithms.adam tunes its weight decay, unlike algorithms.optax.adam"
    with pytest.warns(UserWarning, match=sentence):
        bh.run_study(path, tmp_path / "out")
    for name in ("study.json", "report.html", "paper.tex"):
        assert sentence in (tmp_path / "out" / name).read_text(), name
    chosen = {"adam": {}, "optax.adam": {"hparam_overrides": {"l2_decay_factor": None}}}
    with warnings.catch_warnings(action="error"):
        searches(tmp_path, chosen, seed=1)
