"""The optimizers of optax, by name."""

import re

import jax
import numpy as np
import optax
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.hyperparameters.config import read_config
from benchharness.optimizers.core.assembly import assemble
from benchharness.params.roles import Roles, TensorRole
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.trial.checks import check_trial
from tests.optimizers import support
from tests.optimizers.support import assembled, assert_close, random_gradients, random_tree
from tests.support import ROOT, assert_same_trial, count_compilations, hparams, run

NAMES = bh.registry.optimizers.library_names("optax")
PARAMS, GRADIENTS = random_tree(0), random_gradients(6)
COSINE = {"schedule": "cosine", "base_lr": 0.01}
WARM_UP = {"schedule": "cosine_warmup", "base_lr": 1.0, "warmup_steps": 2}

RATES = {
    **dict.fromkeys(["adadelta", "cocob", "dadapt_adamw", "dog", "lars"], 1.0),
    "dowg": 0.5,
    **dict.fromkeys(["lbfgs", "momo", "polyak_sgd", "prodigy", "mechanize"], 1.0),
    **dict.fromkeys(["adagrad", "lookahead", "noisy_sgd", "sam", "sgd", "sm3"], 0.2),
    **dict.fromkeys(["optimistic_gradient_descent", "schedule_free", "schedule_free_sgd"], 0.2),
    **dict.fromkeys(["lion", "sign_sgd", "signum", "sophia", "simplified_ademamix"], 0.001),
}
FAULTS_IN_OPTAX = {
    "optax.sm3": ["takes scalars"],
    "optax.contrib.dadapt_adamw": ["survives zero gradients", "survives a rate of 0"],
    "optax.contrib.prodigy": ["survives zero gradients", "survives a rate of 0"],
}
FULL_BATCH = {"batch_size": 1024}
SETTINGS = {"lbfgs": FULL_BATCH, "rprop": FULL_BATCH}


def final(optimizer, params=PARAMS, gradients=GRADIENTS):
    return support.run(optimizer, params, gradients)[0]


def check(**overrides):
    config = read_config(hparams(**{"hid_sizes": [], "rng_seed": 0} | overrides))
    check_trial(TrialSetup.for_training(config, RunOptions(num_train_steps=10)))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_traces_with_its_floats_as_arguments(name):
    check(optimizer=name, frozen_params=["*/bias"], **{"lr_hparams.base_lr": 0.01})


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_each_trains_digits_and_resumes_bit_for_bit(name, tmp_path):
    short = name.rpartition(".")[2]
    rate = {"lr_hparams.base_lr": RATES.get(short, 0.01)}
    hps = hparams(optimizer=name, rng_seed=0, **rate, **SETTINGS.get(short, {}))
    options = {"num_train_steps": 400, "eval_frequency": 205}
    assert run(hps, tmp_path / "unbroken", **options)[-1]["valid/error_rate"] < 0.15
    first_half = bh.train(hps, tmp_path / "resumed", **options)
    next(first_half)
    first_half.close()
    run(hps, tmp_path / "resumed", **options)
    assert_same_trial(tmp_path / "unbroken", tmp_path / "resumed")


def test_the_manual_accounts_for_every_factory_in_contrib():
    page = (ROOT / "docs/how-to/own-optimizer.md").read_text()
    parts = ("scale_by_", "normalize", "hutchinson_", "differentially_", "schedule_free_eval")
    for name, member in vars(optax.contrib).items():
        is_factory = callable(member) and name[0].islower() and not name.startswith(parts)
        if is_factory and f"optax.contrib.{name}" not in NAMES:
            assert f"`contrib.{name}`" in page
            with pytest.raises(bh.InputError, match="cannot be used: it"):
                hparams(optimizer=f"optax.contrib.{name}")


@pytest.mark.parametrize(
    ("name", "own", "expected"),
    [
        ("optax.adopt", {"b1": 0.5}, optax.contrib.adopt(0.1, b1=0.5)),
        (
            "optax.adafactor",
            {"clipping_threshold": None},
            optax.adafactor(0.1, clipping_threshold=None),
        ),
        (
            "optax.contrib.mechanize",
            {"base_optimizer": "momentum", "base_optimizer_hparams": {"momentum": 0.5}},
            optax.contrib.mechanize(optax.sgd(0.1, 0.5)),
        ),
    ],
    ids=["adopt", "adafactor", "mechanize"],
)
@pytest.mark.sampled("adopt", "mechanize")
def test_it_takes_the_steps_of_plain_optax(name, own, expected):
    assert_close(final(assembled(PARAMS, optimizer=name, opt_hparams=own)), final(expected), 1e-7)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("optax.adamw", {"weight_decay": 0.5}),
        ("optax.adafactor", {"weight_decay_rate": 0.5}),
        ("optax.novograd", {"weight_decay": 0.5}),
        (
            "optax.lookahead",
            {"fast_optimizer": "optax.adamw", "fast_optimizer_hparams": {"weight_decay": 0.5}},
        ),
    ],
)
def test_weight_decay_spares_the_excluded_tensors(name, own):
    optimizer = assembled(PARAMS, optimizer=name, opt_hparams=own, weight_decay_exclude=["*/bias"])
    moved = final(optimizer, gradients=[optax.tree.zeros_like(PARAMS)])["Dense_0"]
    np.testing.assert_array_equal(moved["bias"], PARAMS["Dense_0"]["bias"])
    assert np.linalg.norm(moved["kernel"]) < 0.96 * np.linalg.norm(PARAMS["Dense_0"]["kernel"])


def test_schedule_free_and_lookahead_are_evaluated_at_their_averages():
    for name in ("optax.contrib.schedule_free", "optax.contrib.schedule_free_sgd"):
        optimizer = assembled(PARAMS, optimizer=name)
        params, state = support.run(optimizer, PARAMS, GRADIENTS)
        iterates = support.flat(PARAMS) - 0.1 * np.cumsum([*map(support.flat, GRADIENTS)], axis=0)
        assert_close(optimizer.eval_params(state, params), iterates.mean(axis=0))
    optimizer = assembled(PARAMS, optimizer="optax.lookahead")
    params, state = support.run(optimizer, PARAMS, GRADIENTS)
    assert_close(optimizer.eval_params(state, params), (support.flat(PARAMS) + iterates[4]) / 2)


@pytest.mark.parametrize(
    ("name", "own", "hidden", "rest"),
    [
        ("optax.contrib.muon", {}, optax.contrib.muon(0.1), optax.nadam(0.1)),
        ("optax.contrib.galore", {"rank": 2}, optax.contrib.galore(0.1, 2), optax.adam(0.1)),
        ("optax.lamb", {}, optax.lamb(0.1), optax.lamb(0.1)),
    ],
)
def test_each_layer_of_a_stack_and_the_head_get_their_own_rule(name, own, hidden, rest):
    shapes = {"stack": (2, 5, 2, 3), "head": (6, 4)}
    roles = Roles()
    roles["/stack"] = TensorRole.with_parts(
        "hidden", shapes["stack"], ["stack", "in", "out", "out"]
    )
    roles["/head"] = TensorRole.with_parts("head", shapes["head"], ["in", "out"])
    config = read_config(hparams(optimizer=name, opt_hparams=own))
    params, gradients = random_tree(0, shapes), random_gradients(3, shapes)
    moved = final(assemble(config.optimizer, 0.1, config.training, roles), params, gradients)

    def alone(optimizer, part):
        return final(optimizer, part(params), [*map(part, gradients)])

    assert_close(moved["head"], alone(rest, lambda tree: tree["head"]))
    assert_close(
        moved["stack"][1], alone(hidden, lambda tree: tree["stack"][1].reshape(5, 6)), 1e-4
    )


def test_trials_share_a_compiled_step_and_draw_noise_from_their_seeds(tmp_path):
    def key_after(seed, eta):
        hps = hparams(
            hid_sizes=[], optimizer="optax.noisy_sgd", opt_hparams={"eta": eta}, rng_seed=seed
        )
        run(hps, tmp_path / str(seed), num_train_steps=2)
        state = bh.load_checkpoint(tmp_path / str(seed))["optimizer_state"]
        return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(state)]

    first = key_after(0, 0.01)
    with count_compilations() as compiled:
        assert key_after(1, 0.02) != first
    assert not compiled


def test_only_one_of_l2_and_a_default_weight_decay_applies():
    assert hparams().l2_decay_factor
    default = hparams(optimizer="optax.adamw")
    assert (default.l2_decay_factor, default.opt_hparams.weight_decay) == (None, 1e-4)
    with pytest.raises(bh.InputError, match="twice"):
        hparams(optimizer="optax.adamw", l2_decay_factor=0.1)


SAM = {"optimizer": "optax.contrib.sam"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer": "optax.adamww"}, r"Did you mean optax.adamw\?"),
        ({"optimizer": "optx.adamw"}, r"Did you mean optax.adamw\?"),
        ({"optimizer": "sophia"}, r"Did you mean optax.contrib.sophia\?"),
        ({"optimizer": "optax.scale_by_learning_rate"}, "not an optimizer of optax"),
        ({"optimizer": "optax.tree.norm"}, "not an optimizer of optax"),
        ({"optimizer": "optax.adam", "opt_hparams.beta1": 0.5}, "not an hparam of optax.adam"),
        ({"optimizer": "optax.rprop", "lr_hparams": COSINE}, "would have no effect"),
        ({"optimizer": "optax.lbfgs", "lr_hparams": COSINE}, "would have no effect"),
        ({"optimizer": "optax.polyak_sgd", "lr_multipliers": [["*/bias", 2]]}, "one step size"),
        ({"optimizer": "optax.prodigy", "lr_hparams": WARM_UP}, "first learning rate is 0"),
        (SAM | {"opt_hparams.optimizer": "optax.chain"}, "not an optimizer of optax"),
        (SAM | {"opt_hparams.optimizer": "schedule_free_sgd"}, "evaluated at an average"),
        (SAM | {"opt_hparams.optimizer_hparams.b1": 0.5}, "optimizer_hparams.b1 is not an hparam"),
        (SAM | {"weight_decay_exclude": ["*/bias"]}, "optax.sgd takes no mask"),
    ],
)
def test_what_would_not_work_is_refused(overrides, message):
    with pytest.raises(bh.InputError, match=message):
        check(**overrides)


@pytest.mark.parametrize("name", ["optax.contrib.dog", "prodigy"])
def test_one_that_sets_its_own_step_size_has_a_rate_of_1_unless_another_is_given(name):
    def rates(**own):
        return bh.build_hparams(hparam_overrides={"optimizer": name, "lr_hparams": own}).lr_hparams

    assert rates().base_lr == rates(schedule="cosine").base_lr == 1
    assert rates(base_lr=0.1).base_lr == 0.1


def test_list_shows_the_library_and_the_hparams(capsys):
    assert app.run(["list", "optimizers"]) == 0
    assert "list optimizers optax" in capsys.readouterr().err
    assert app.run(["list", "optimizers", "optax"]) == 0
    assert capsys.readouterr().out.split() == NAMES
    assert app.run(["list", "optimizers", "optax.nadamw"]) == 0
    shown = capsys.readouterr().out
    assert "  weight_decay = 0.0001\n" in shown
    assert not re.search("^  (mask|learning_rate) =", shown, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [n if n.endswith(".sam") else pytest.param(n, marks=pytest.mark.exhaustive) for n in NAMES],
)
def test_check_runs_on_each(name, capsys):
    app.run(["check", f"--optimizer={name}"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 9
    failed = [line[6:].partition(":")[0] for line in lines if not line.startswith("ok")]
    assert failed == FAULTS_IN_OPTAX.get(name, [])
