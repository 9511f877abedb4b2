import jax
import numpy as np
import optax
import pytest

import benchharness as bh
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.core.assembly import assemble
from benchharness.params.names import roles_from_names
from benchharness.params.paths import map_with_path
from benchharness.registry.table import Component
from tests.optimizers.support import (
    assembled,
    assert_close,
    dense_preconditioner,
    flat,
    plain,
    random_gradients,
    random_tree,
    run,
)
from tests.support import built_in_names

PARAMS, GRADIENTS = random_tree(0), random_gradients(3)


def final(optimizer):
    return run(optimizer, PARAMS, GRADIENTS)[0]


def mixed(biases, kernels):
    return map_with_path(lambda path, b, k: b if "bias" in path else k, biases, kernels)


def users(function, hparams, **training):
    choice = Choice(Component("mine", function, {}, False), hparams)
    return assemble(choice, 0.1, TrainingHparams(**training), roles_from_names(PARAMS))


def test_without_wrappers_the_state_is_the_optimizers_own():
    states = assembled(PARAMS, optimizer="adam").init(PARAMS), optax.adamw(0.1).init(PARAMS)
    assert jax.tree.structure(states[0]) == jax.tree.structure(states[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", built_in_names(bh.registry.optimizers))
def test_decay_spares_the_excluded_tensors_and_scales_with_the_rate(name):
    params = {"w": PARAMS["Dense_0"]["kernel"], "bias": PARAMS["Dense_0"]["bias"]}
    grads = {"w": GRADIENTS[0]["Dense_0"]["kernel"], "bias": GRADIENTS[0]["Dense_0"]["bias"]}

    @jax.jit
    def first_update(rate, weight_decay):
        component = bh.registry.optimizers.component(name)
        length = {"num_steps": 10} if name == "ademamix" else {}
        choice = Choice(component, {"weight_decay": weight_decay, **length})
        training = TrainingHparams(weight_decay_exclude=("/bias",))
        optimizer = assemble(choice, rate, training, roles_from_names(params))
        state = optimizer.init(params)
        if name in ("kl_shampoo", "soap"):  # Their first step only starts the statistics.
            _, state = optimizer.update(grads, state, params)
        return optimizer.update(grads, state, params)[0]

    decayed, undecayed = first_update(0.1, 0.5), first_update(0.1, 0.0)
    np.testing.assert_array_equal(decayed["bias"], undecayed["bias"])
    assert np.vdot(decayed["w"] - undecayed["w"], params["w"]) < 0
    assert_close(first_update(0.0, 0.5), 0 * flat(params), 1e-6)


def test_a_users_optimizer_gets_the_decay_mask_without_knowing_of_it():
    def mine(learning_rate, *, weight_decay=0.0):
        return optax.lamb(learning_rate, weight_decay=weight_decay)

    optimizer = users(mine, {"weight_decay": 0.5}, weight_decay_exclude=("*/bias",))
    assert_close(final(optimizer), mixed(final(mine(0.1)), final(mine(0.1, weight_decay=0.5))))


def test_a_decay_mask_needs_an_optimizer_with_decay():
    with pytest.raises(bh.InputError, match="mine has no hparam named weight_decay"):
        users(optax.sgd, {}, weight_decay_exclude=("*/bias",))


def test_the_loss_reaches_an_optimizer_through_every_wrapper():
    optimizer = users(
        lambda rate: optax.chain(optax.polyak_sgd(), optax.scale(rate)),
        {},
        frozen_params=("*/bias",),
        grad_clip=1e9,
        adaptive_grad_clip=1e9,
    )
    updates, _ = jax.jit(optimizer.update)(GRADIENTS[0], optimizer.init(PARAMS), PARAMS, value=2.0)
    grads = flat(mixed(optax.tree.zeros_like(PARAMS), GRADIENTS[0]))
    assert_close(updates, -0.1 * 2.0 * grads / (grads @ grads))


def test_frozen_tensors_stay_have_no_state_and_do_not_count_in_the_norm():
    optimizer = assembled(
        PARAMS,
        optimizer="momentum",
        opt_hparams={"weight_decay": 0.1},
        frozen_params=["/Dense_0/*"],
        grad_clip=1.0,
    )
    moved, state = run(optimizer, PARAMS, GRADIENTS)
    alone = optax.chain(optax.clip_by_global_norm(1.0), plain("momentum", weight_decay=0.1))
    expected, _ = run(alone, PARAMS["Dense_1"], [grads["Dense_1"] for grads in GRADIENTS])
    np.testing.assert_array_equal(flat(moved["Dense_0"]), flat(PARAMS["Dense_0"]))
    assert_close(moved["Dense_1"], expected)
    assert flat(state).size == flat(expected).size


def test_muons_head_stays_the_last_layer_when_that_is_frozen():
    frozen = final(assembled(PARAMS, optimizer="muon", frozen_params=["/Dense_1/*"]))
    assert_close(frozen["Dense_0"], final(plain("muon"))["Dense_0"])


def test_the_first_matching_multiplier_changes_the_rate_and_the_average_follows():
    name = "schedule_free_adamw"
    multipliers = [["*/bias", 3], ["*", 0.5]]
    optimizer = assembled(PARAMS, optimizer=name, lr_multipliers=multipliers, grad_clip=1e9)

    def evaluated(optimizer):
        params, state = run(optimizer, PARAMS, GRADIENTS)
        return optimizer.eval_params(state, params)

    expected = mixed(evaluated(plain(name, 0.3)), evaluated(plain(name, 0.05)))
    assert_close(evaluated(optimizer), expected)


def test_the_preconditioner_includes_multipliers_and_freezing():
    optimizer = assembled(
        PARAMS,
        optimizer="adam",
        opt_hparams={"beta1": 0},
        lr_multipliers=[["*/bias", 4]],
        frozen_params=["/Dense_0/kernel"],
        grad_clip=1e9,
    )
    updates, state = jax.jit(optimizer.update)(GRADIENTS[0], optimizer.init(PARAMS), PARAMS)
    half = dense_preconditioner(optimizer, state, PARAMS)
    assert_close(-0.1 * half @ half @ flat(GRADIENTS[0]), updates)


@pytest.mark.parametrize("head", ["head", "Dense_0"])
def test_adaptive_clipping_limits_each_unit_but_not_the_classifier(head):
    shapes = {"conv": {"kernel": (2, 2, 3, 4), "bias": (4,)}, head: {"kernel": (4, 3)}, "free": ()}
    params, grads = random_tree(0, shapes), random_tree(1, shapes)
    params["conv"]["bias"] *= 0
    grads["conv"]["kernel"][..., 0] *= 1e-4
    optimizer = assembled(
        params, 1.0, optimizer="sgd", adaptive_grad_clip=0.01, adaptive_grad_clip_exclude=["/free"]
    )
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)

    def units(tree):
        return np.linalg.norm(tree["conv"]["kernel"].reshape(-1, 4), axis=0)

    grads["conv"]["kernel"] *= np.minimum(1, 0.01 * units(params) / units(grads))
    grads["conv"]["bias"] *= 0.01 * 1e-3 / np.linalg.norm(grads["conv"]["bias"])
    np.testing.assert_allclose(flat(updates), -flat(grads), rtol=1e-5)


@pytest.mark.parametrize(
    "key", ["weight_decay_exclude", "frozen_params", "adaptive_grad_clip_exclude", "lr_multipliers"]
)
def test_a_pattern_that_matches_nothing_is_an_error(key):
    pattern = "Dense_1/kernel"
    with pytest.raises(bh.InputError, match=f"{key} matches no .* mean /Dense_1/kernel"):
        assembled(PARAMS, **{key: [[pattern, 2] if key == "lr_multipliers" else pattern]})


def test_freezing_everything_is_an_error():
    with pytest.raises(bh.InputError, match="nothing to train"):
        assembled(PARAMS, frozen_params=["*"])
