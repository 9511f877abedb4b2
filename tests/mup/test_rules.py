"""The updates under muP against the published table, worked out by hand for 4 times the width."""

import jax
import numpy as np
import optax
import pytest

import benchharness as bh
from benchharness.params.paths import by_path, map_with_path
from tests.mup.support import NET, setup_of

RATE = 0.1
FANS = {
    "/first/kernel": (1, 4),
    "/first/bias": (1, 4),
    "/Dense_0/kernel": (4, 4),
    "/Dense_0/bias": (1, 4),
    "/last/kernel": (4, 1),
    "/last/bias": (1, 1),
}


@bh.registry.optimizers.register("mup_declared", family="adam")
def declared(learning_rate, tiny: float = 1e-8, weight_decay: float = 0.0):
    return optax.adamw(learning_rate, eps=tiny, weight_decay=weight_decay)


@bh.registry.optimizers.register("mup_undeclared")
def undeclared(learning_rate):
    return optax.adam(learning_rate)


def first_update(optimizer, own, **overrides):
    """Random parameters, a random gradient, and the update, by path."""
    setup = setup_of(**NET | {"width": 64, "optimizer": optimizer, "opt_hparams": own} | overrides)
    random, shapes = np.random.default_rng(0), setup.workload.abstract_model.params
    params, grads = (jax.tree.map(lambda w: random.normal(size=w.shape), shapes) for _ in range(2))

    def update(floats, rate):
        built = setup.step_spec.build_optimizer(floats, rate)
        return built.update(grads, built.init(params), params)[0]

    return map(by_path, (params, grads, jax.jit(update)(setup.floats, RATE)))


@pytest.mark.parametrize(
    ("optimizer", "key"), [("adam", "epsilon"), ("optax.adamw", "eps"), ("mup_declared", "tiny")]
)
def test_adam_has_the_rate_and_epsilon_of_the_table(optimizer, key):
    params, grads, updates = first_update(optimizer, {key: 2.0, "weight_decay": 0.3})
    for path, (i, o) in FANS.items():
        step = grads[path] / (np.abs(grads[path]) + 2.0 / o) / i + 0.3 * params[path]
        np.testing.assert_allclose(updates[path], -RATE * step, atol=1e-5, err_msg=path)


def test_sgd_with_a_multiplier_and_a_decay_that_falls_with_the_width():
    params, grads, updates = first_update(
        "sgd",
        {"weight_decay": 0.3},
        mup_weight_decay="inverse_width",
        lr_multipliers=[["role:head", 3]],
        weight_decay_exclude=["/first/bias"],
    )
    for path, (i, o) in FANS.items():
        decay = 0 if path == "/first/bias" else 0.3 / max(i, o)
        step = (3 if path == "/last/kernel" else 1) * (grads[path] * o / i + decay * params[path])
        np.testing.assert_allclose(updates[path], -RATE * step, atol=1e-5, err_msg=path)


def test_depth_scales_the_tensors_inside_branches():
    deep = {"style": "module", "depth": 3, "base_hparams": {"width": 16, "depth": 1}}
    _, grads, updates = first_update("sgd", {}, parameterization="completep", **deep)
    for path, factor in {"/Branch_2/Dense_0/bias": 12, "/Branch_0/Dense_0/kernel": 3}.items():
        np.testing.assert_allclose(updates[path], -RATE * factor * grads[path], rtol=1e-5)
    np.testing.assert_allclose(updates["/first/bias"], -RATE * 4 * grads["/first/bias"], rtol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "own"), [("muon", {}), ("muon", {"scaling": "rms"}), ("normuon", {})]
)
@pytest.mark.sampled("muon-own1")
def test_muons_step_keeps_its_size_as_an_operator_between_rms_norms(optimizer, own):
    def sizes(width):
        *_, updates = first_update(optimizer, own, width=width)
        kernels = (updates[path] for path in ("/first/kernel", "/Dense_0/kernel"))
        return [np.linalg.norm(u, 2) * (u.shape[0] / u.shape[1]) ** 0.5 for u in kernels]

    np.testing.assert_allclose(sizes(256), sizes(16), rtol=0.2)


UNMERGED = {"variant": "blocked", "best_effort_shape_interpretation": False}


@pytest.mark.parametrize(
    ("own", "rate", "epsilon"),
    [
        ({}, 1 / 2, 1),
        (UNMERGED | {"block_size": 32}, 2**0.5 / 4, 1 / 2),
        (UNMERGED | {"block_size": 16}, 1 / 4, 1 / 4),
    ],
)
@pytest.mark.filterwarnings("ignore:soap rotates")
def test_soaps_rate_goes_as_the_fourth_root_of_a_blocks_size(own, rate, epsilon):
    factors = setup_of(**NET, width=64, optimizer="soap", opt_hparams=own).step_spec.factors
    assert factors["/Dense_0/kernel"][:2] == pytest.approx((rate, epsilon))


def test_the_first_step_of_blocked_soap_has_adams_rate_and_growing_blocks_warn():
    with pytest.warns(UserWarning, match="soap rotates .* in blocks of another size"):
        _, grads, updates = first_update("soap", UNMERGED)
    for path, (i, _) in FANS.items():
        np.testing.assert_allclose(updates[path], -RATE / i * np.sign(grads[path]), rtol=1e-3)


def test_the_preconditioner_is_that_of_the_step():
    setup = setup_of(**NET, width=64, optimizer="adam", opt_hparams={"epsilon": 2.0})
    params = map_with_path(lambda _, w: np.ones(w.shape), setup.workload.abstract_model.params)

    @jax.jit
    def both(ones):
        built = setup.step_spec.build_optimizer(setup.floats, 1.0)
        updates, state = built.update(ones, built.init(ones), ones)
        return updates, built.precondition(state, ones, built.precondition(state, ones, ones))

    jax.tree.map(lambda u, p: np.testing.assert_allclose(-u, p, rtol=1e-4), *both(params))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer": "mup_undeclared"}, "Register it with its family"),
        ({"optimizer": "optax.lamb"}, "Register it with its family"),
        ({"optimizer": "prodigy"}, "no rule for the optimizer prodigy"),
        ({"optimizer": "distributed_shampoo"}, "graft_type SGD"),
        ({"hyperball": True}, "hyperball"),
        ({"base_hparams": {}}, "needs base_hparams"),
        ({"base_hparams": {"widht": 8}}, "base_hparams.widht .* Did you mean width"),
        ({"base_hparams": {"width": "wide"}}, "base_hparams.width must be"),
        ({"parameterization": "completep"}, "found none in the model"),
        ({"parameterization": "completep", "style": "bare"}, "Make the branch a module"),
        (
            {"model": "fully_connected", "base_hparams": {"hid_sizes": [8, 8, 8]}},
            "hid_sizes changes both",
        ),
    ],
)
def test_what_has_no_rule_is_refused_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(bh.InputError, match=message):
        next(bh.train(bh.build_hparams(hparam_overrides=NET | overrides), tmp_path / "1"))
    assert not list(tmp_path.iterdir())


def test_an_unknown_family_is_refused():
    with pytest.raises(bh.InputError, match="must be one of sgd, adam, muon, soap"):
        bh.registry.optimizers.register("mup_mistaken", family="adamw")
