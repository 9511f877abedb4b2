"""Optimizers that evaluate the objective themselves, against plain optax loops."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import benchharness as bh
from benchharness.optimizers.core.extra_args import call_with_accepted, extra_args
from benchharness.training.step.keys import Purpose, key_for
from tests.optimizers.support import assert_close, flat
from tests.support import hparams, run

pytestmark = pytest.mark.slow

SIZE, STEPS = 64, 4
_rng = np.random.default_rng(0)
INPUTS, LABELS = _rng.normal(size=(SIZE, 5)).astype(np.float32), _rng.integers(3, size=SIZE)


@bh.registry.datasets.register("one_batch")
def one_batch(location):
    return bh.Dataset.from_arrays(*[(INPUTS, LABELS)] * 3)


def register_sgd(name, direction):
    def optimizer(rate):
        def update(grads, state, params, **extra):
            return optax.tree.scale(-rate, direction(grads, params, **extra)), state

        return optax.GradientTransformationExtraArgs(lambda params: (), update)

    bh.registry.optimizers.register(name)(optimizer)


register_sgd("takes_only_value", lambda grads, params, *, value: grads)
register_sgd("recomputes", lambda grads, params, value_fn, **_: jax.grad(value_fn)(params))
register_sgd(
    "sometimes_recomputes",
    lambda g, params, value, grad_fn, **_: jax.lax.cond(value > 1, grad_fn, lambda _: g, params),
)


def train(folder, steps=STEPS, **overrides):
    base = {"dataset": "one_batch", "batch_size": SIZE, "rng_seed": 0}
    base |= {} if "model" in overrides else {"hid_sizes": []}
    hps = hparams(**base | {"l2_decay_factor": None, "lr_hparams.base_lr": 0.5} | overrides)
    run(hps, folder, num_train_steps=steps, checkpoint_steps=[0])
    start = bh.load_checkpoint(folder / "checkpoints" / "ckpt_0")["params"]
    passes = json.loads((folder / "meta_data.json").read_text())["passes_per_step"]
    return start, bh.load_checkpoint(folder)["params"], (passes["forward"], passes["backward"])


def loss(layer):
    logits = INPUTS @ layer["kernel"] + layer.get("bias", 0)
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def by_hand(optimizer, params, names):
    """The last parameters, and every state."""

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss)(params)
        offered = {"value": value, "grad": grad, "value_fn": loss, "obj_fn": loss}
        offered["grad_fn"] = lambda at, _: jax.grad(loss)(at)
        updates, state = optimizer.update(grad, state, params, **{n: offered[n] for n in names})
        return optax.apply_updates(params, updates), state

    states = [optimizer.init(params)]
    for _ in range(STEPS):
        params, state = step(params, states[-1])
        states.append(state)
    return params, states[1:]


SEARCH = ("value", "grad", "value_fn")
ACCUMULATED = {"batch_size": SIZE // 2, "total_accumulated_batch_size": SIZE}
UPHILL = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))


@pytest.mark.parametrize(
    ("linesearch", "overrides"),
    [
        ("zoom", ACCUMULATED | {"frozen_params": ["*/bias"], "grad_clip": 0.1}),
        pytest.param("zoom", {}, marks=pytest.mark.exhaustive),
        pytest.param("backtracking", {}, marks=pytest.mark.exhaustive),
    ],
)
def test_lbfgs_searches_as_in_plain_optax_and_counts_its_passes(tmp_path, linesearch, overrides):
    own = {"linesearch": linesearch}
    start, end, passes = train(tmp_path, optimizer="optax.lbfgs", opt_hparams=own, **overrides)
    start, end, expected = start["Dense_0"], end["Dense_0"], optax.lbfgs(0.5)
    if linesearch == "backtracking":
        expected = optax.lbfgs(0.5, linesearch=optax.scale_by_backtracking_linesearch(20))
    if overrides:
        assert not start.pop("bias").any() and not end.pop("bias").any()
        expected = optax.chain(optax.clip_by_global_norm(0.1), expected)
    params, states = by_hand(expected, start, SEARCH)
    assert_close(end, params, 1e-3)
    tries = np.mean([optax.tree.get(state, "num_linesearch_steps") for state in states])
    assert passes == (1 + tries, 1 + tries if linesearch == "zoom" else 1)


@pytest.mark.parametrize(
    ("overrides", "expected", "names", "passes"),
    [
        (
            {"optimizer": "optax.contrib.sam", "grad_clip": 0.1, **ACCUMULATED},
            optax.contrib.sam(
                optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5)),
                UPHILL,
                opaque_mode=True,
            ),
            ["grad_fn"],
            (2, 2),
        ),
        (
            {"optimizer": "optax.contrib.sophia", "opt_hparams.gamma": 1e4, **ACCUMULATED},
            optax.contrib.sophia(
                0.5,
                gamma=1e4,
                hessian_diagonal_fn=optax.contrib.hutchinson_estimator_diag_hessian(
                    key_for(Purpose.OPTIMIZER, 0)
                ),
            ),
            ["obj_fn"],
            (1.5, 1.5),
        ),
        ({"optimizer": "optax.polyak_sgd"}, optax.polyak_sgd(0.5), ["value"], (1, 1)),
        ({"optimizer": "takes_only_value"}, optax.sgd(0.5), [], (1, 1)),
        ({"optimizer": "sometimes_recomputes"}, optax.sgd(0.5), [], (None, None)),
        (
            {"optimizer": "sgd", "sam_rho": 0.05},
            optax.contrib.sam(optax.sgd(0.5), UPHILL, opaque_mode=True),
            ["grad_fn"],
            (2, 2),
        ),
    ],
    ids=["sam", "sophia", "polyak", "only value", "sometimes", "sam_rho"],
)
@pytest.mark.sampled("sam", "sophia", "sometimes")
def test_it_steps_as_in_plain_optax_and_counts_its_passes(
    tmp_path, overrides, expected, names, passes
):
    start, end, counted = train(tmp_path, **overrides)
    assert_close(end, by_hand(expected, start["Dense_0"], names)[0], 1e-4)
    assert counted == passes


@pytest.mark.exhaustive
def test_curvature_measures_the_update_that_the_search_finds(tmp_path):
    start, end, _ = train(tmp_path, steps=1, optimizer="optax.lbfgs")
    config = {"compute_stats": True, "num_eval_draws": 1, "num_lanczos_steps": 3, "num_eigens": 1}
    measured = bh.eval_checkpoints(tmp_path, config)["update0_norm_squared"].iat[0]
    assert measured == pytest.approx(np.sum((flat(end) - flat(start)) ** 2), rel=1e-3)


@pytest.mark.exhaustive
def test_the_objective_has_the_steps_own_batch_and_dropout(tmp_path):
    noisy = {"model": "noisy_net", "dataset": "noisy_arrays", "convolve": True, "batch_size": 8}
    noisy |= {"total_accumulated_batch_size": 16, "l2_decay_factor": 0.1}
    _, recomputed, passes = train(tmp_path / "a", optimizer="recomputes", **noisy)
    assert_close(recomputed, train(tmp_path / "b", optimizer="sgd", **noisy)[1], 1e-4)
    assert passes == (2, 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lr_multipliers": [["*/bias", 2]]}, "several parameter groups"),
        ({"sam_rho": 0.1}, "sam_rho"),
        ({"model_dtype": "float16"}, "float16"),
    ],
)
def test_a_search_that_would_be_wrong_is_refused(tmp_path, overrides, message):
    with pytest.raises(bh.InputError, match=f"calls value_fn, which does not work with {message}"):
        train(tmp_path, optimizer="optax.lbfgs", **overrides)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "update",
    [
        lambda x, *, value: x * value,
        jax.jit(lambda x, **extra: x * extra["value"]),
        lambda x, **extra: jax.lax.cond(True, lambda e: x * e["value"], lambda e: x, extra),
    ],
)
def test_an_update_that_can_take_no_function_still_gets_the_value(update):
    extra = extra_args(jnp.float32(3), jnp.ones(2), jnp.sum)
    assert call_with_accepted(update, jnp.float32(2), **extra) == 6
