import jax
import numpy as np
import optax
import pytest

import benchharness as bh
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.core.assembly import assemble
from benchharness.params.names import roles_from_names
from benchharness.params.roles import Roles, TensorRole
from benchharness.registry.table import Component
from tests.optimizers.support import assembled, assert_close, random_gradients, random_tree, run
from tests.support import built_in_names

PARAMS, GRADIENTS = random_tree(0), random_gradients(4)
ALL = {"cautious": True, "cautious_weight_decay": True, "hyperball": True}


def final(params=PARAMS, gradients=GRADIENTS, **hparams):
    return run(assembled(params, **hparams), params, gradients)[0]


@pytest.mark.parametrize("name", ["momentum", "lamb"])
@pytest.mark.sampled("momentum")
def test_where_every_sign_agrees_caution_changes_nothing_whatever_the_form_of_decay(name):
    params, gradients = jax.tree.map(lambda x: abs(x) + 3, (PARAMS, GRADIENTS))
    base = {"optimizer": name, "opt_hparams.weight_decay": 0.1}
    careful = final(params, gradients, cautious=True, cautious_weight_decay=True, **base)
    assert_close(careful, final(params, gradients, **base))


def test_a_users_optimizer_gets_all_three_with_its_multipliers_and_exclusions():
    def mine(learning_rate, *, weight_decay=0.0):
        steps = [optax.trace(0.9), optax.scale(-learning_rate)]
        if weight_decay:
            steps.insert(1, optax.add_decayed_weights(weight_decay))
        return optax.chain(*steps)

    training = TrainingHparams(
        lr_multipliers=(("role:hidden", 2.0),), weight_decay_exclude=("/Dense_1/bias",), **ALL
    )
    choice = Choice(Component("mine", mine, {}, False), {"weight_decay": 0.5})
    found, _ = run(assemble(choice, 0.1, training, roles_from_names(PARAMS)), PARAMS, GRADIENTS)
    for layer, name, decay in [
        ("Dense_0", "kernel", None),
        ("Dense_0", "bias", 0.5),
        ("Dense_1", "kernel", 0.5),
        ("Dense_1", "bias", 0),
    ]:
        w, b, norm = np.float64(PARAMS[layer][name]), 0, np.linalg.norm
        for g in (grads[layer][name] for grads in GRADIENTS):
            b = 0.9 * b + g
            u = b * (b * g > 0) / max(np.mean(b * g > 0), 1e-9)
            if decay is None:
                moved = w - 0.2 * norm(w) * u / norm(u)
                w = moved * norm(w) / norm(moved)
            else:
                w = w - 0.1 * (u + decay * w * (b * w >= 0))
        assert_close(found[layer][name], w)


def test_each_layer_of_a_stack_has_its_own_sphere_and_share():
    params, gradients = random_tree(0, {"w": (2, 5, 4)}), random_gradients(4, {"w": (2, 5, 4)})
    roles = Roles({"/w": TensorRole.with_parts("hidden", (2, 5, 4), ["stack", "in", "out"])})
    choice = Choice(bh.registry.optimizers.component("momentum"), {})
    for key in ("cautious", "hyperball"):
        optimizer = assemble(choice, 0.1, TrainingHparams(**{key: True}), roles)
        own = jax.tree.map(lambda stack: stack[1], (params, gradients))
        alone = final(*own, optimizer="momentum", **{key: True})
        assert_close(run(optimizer, params, gradients)[0]["w"][1], alone)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "muon" else pytest.mark.exhaustive)
        for name in built_in_names(bh.registry.optimizers)
        if not name.startswith("schedule_free")
    ],
)
def test_all_three_keep_the_norm_through_zero_gradients_and_a_rate_of_0(name):
    base = {"optimizer": name, "opt_hparams.weight_decay": 0.1, **ALL}
    gradients = [jax.tree.map(np.zeros_like, PARAMS), *GRADIENTS]
    step = jax.jit(lambda rate, *args: assembled(PARAMS, rate, **base).update(*args))
    params, state = PARAMS, assembled(PARAMS, **base).init(PARAMS)
    for rate, grads in zip([0.1, 0.0, 0.1, 0.1, 0.1], gradients, strict=True):
        updates, state = step(rate, grads, state, params)
        params = optax.apply_updates(params, updates)
    before, after = PARAMS["Dense_0"]["kernel"], params["Dense_0"]["kernel"]
    assert np.linalg.norm(after) == pytest.approx(np.linalg.norm(before), rel=1e-5)
    assert 0.05 < np.linalg.norm(after - before) / np.linalg.norm(before) < 0.41
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize(
    ("hparams", "message"),
    [
        ({"optimizer": "schedule_free_adamw", "cautious": True}, "cautious cannot be used with"),
        ({"hyperball": True, "frozen_params": ["role:hidden"]}, "this model trains none"),
        (
            {"hyperball": True, "layer_rescale_factors": {"/Dense_1/kernel": 0}},
            "/Dense_1/kernel, which starts at zero",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(hparams, message, tmp_path):
    with pytest.raises(bh.InputError, match=message):
        list(bh.train(bh.build_hparams(hparam_overrides=hparams), tmp_path, num_train_steps=1))
    assert not list(tmp_path.iterdir())


def test_cautious_weight_decay_needs_an_optimizer_with_decay():
    choice = Choice(Component("mine", lambda rate: optax.sgd(rate), {}, False), {})
    training = TrainingHparams(cautious_weight_decay=True)
    with pytest.raises(bh.InputError, match=r"cautious_weight_decay is set, but .* mine has no"):
        assemble(choice, 0.1, training, roles_from_names(PARAMS))
