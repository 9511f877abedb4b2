import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.optimizers.shampoo import GraftingType
from tests.optimizers.support import (
    assert_close,
    dense_preconditioner,
    flat,
    plain,
    random_gradients,
    random_tree,
    run,
)

# What google-research/precondition at 239a8cd gives for ten settings.
GOOGLES = json.loads((Path(__file__).parent / "reference_steps.json").read_text())
MATRIX = {"w": (5, 3)}


def arrays(tensors):
    return {name: np.asarray(values, np.float32) for name, values in tensors.items()}


def shampoo(rate=0.1, **hparams):
    return plain("distributed_shampoo", rate, **hparams)


@pytest.mark.slow
@pytest.mark.parametrize("root_method", ["eigh", "newton"])
@pytest.mark.parametrize("case", GOOGLES["cases"])
@pytest.mark.sampled("rmsprop_clipped-eigh")
def test_matches_googles_implementation(case, root_method):
    start, setting = arrays(GOOGLES["initial_params"]), GOOGLES["cases"][case]
    optimizer = shampoo(GOOGLES["learning_rate"], root_method=root_method, **setting["opt_hparams"])
    final, state = run(optimizer, start, map(arrays, GOOGLES["gradients"]))
    for name, expected in arrays(setting["final_params"]).items():
        movement = np.linalg.norm(expected - start[name])
        assert np.linalg.norm(final[name] - expected) < 1e-3 * movement, name
    assert optax.tree.get(state, "failed_roots") == 0


def test_init2winits_options_come_back_from_json():
    options = {
        "block_size": 128,
        "beta1": 0.9,
        "beta2": 0.999,
        "diagonal_epsilon": 1e-10,
        "matrix_epsilon": 1e-6,
        "weight_decay": 0.0,
        "start_preconditioning_step": 5,
        "preconditioning_compute_steps": 1,
        "statistics_compute_steps": 1,
        "best_effort_shape_interpretation": True,
        "graft_type": GraftingType.RMSPROP,
        "nesterov": True,
        "exponent_override": 0,
        "batch_axis_name": "batch",
        "num_devices_for_pjit": None,
        "shard_optimizer_states": False,
        "best_effort_memory_usage_reduction": False,
        "inverse_failure_threshold": 0.1,
        "moving_average_for_momentum": False,
        "skip_preconditioning_dim_size_gt": 4096,
        "clip_by_scaled_gradient_norm": None,
        "precision": jax.lax.Precision.HIGH,
    }
    overrides = {"optimizer": "distributed_shampoo", "opt_hparams": options}
    stored = json.dumps(bh.build_hparams(hparam_overrides=overrides).to_dict())
    restored = read_config(json.loads(stored)).optimizer.hparams
    assert {key: restored[key] for key in options} == options


def test_graft_type_may_be_a_name_or_a_number():
    params, gradients = random_tree(0, MATRIX), random_gradients(1, MATRIX)
    for graft_type in ("sqrt_n", 5):
        final, _ = run(shampoo(graft_type=graft_type, beta1=0.0), params, gradients)
        assert_close(final, params["w"] - 0.1 * np.sign(gradients[0]["w"]))
    with pytest.raises(bh.InputError, match="Did you mean RMSPROP"):
        shampoo(graft_type="rms_prop")


@pytest.mark.parametrize("root_method", ["eigh", "newton"])
@pytest.mark.sampled("newton")
def test_zero_and_rank_one_gradients_give_finite_updates(root_method):
    params = random_tree(0, MATRIX)
    zero, rank_one = np.zeros((5, 3), "f"), np.outer(np.arange(5), np.arange(3)).astype("f")
    # With this beta2 the statistics underflow to 0 before the first real gradient.
    optimizer = shampoo(
        beta2=0.01,
        root_method=root_method,
        preconditioning_compute_steps=4,
        best_effort_shape_interpretation=False,
    )
    final, _ = run(optimizer, params, [{"w": zero}] * 30 + [{"w": rank_one}] * 10)
    assert np.isfinite(final["w"]).all()
    assert np.vdot(final["w"] - params["w"], rank_one) < 0


@pytest.mark.parametrize("root_method", ["eigh", "newton"])
@pytest.mark.sampled("eigh")
def test_a_failed_root_is_counted_and_the_old_one_stays(root_method):
    optimizer = shampoo(matrix_epsilon=0.0, root_method=root_method, start_preconditioning_step=0)
    params = {"w": np.ones(3, "f")}
    singular = {"w": np.array([1, 0, 0], "f")}
    final, state = run(optimizer, params, [singular] * 2)
    assert optax.tree.get(state, "failed_roots") == 2
    assert_close(final, run(plain("nesterov"), params, [singular] * 2)[0])


def test_memory_reduction_halves_the_momenta_and_changes_little():
    params, gradients = random_tree(0, MATRIX), random_gradients(4, MATRIX)
    final, state = run(shampoo(best_effort_memory_usage_reduction=True), params, gradients)
    assert state.tensors["5x3"].momentum.dtype == jnp.bfloat16
    assert_close(final, run(plain("nesterov"), params, gradients)[0], 1e-2)


def test_preconditioner_is_the_kronecker_product_of_roots_times_the_graft():
    params, gradients = random_tree(0, MATRIX), random_gradients(7, MATRIX)
    optimizer = shampoo(beta2=1.0, best_effort_shape_interpretation=False)
    _, state = run(optimizer, params, gradients)

    def root(statistic):
        ridge = 1e-6 * (1 + np.linalg.eigvalsh(statistic)[-1]) * np.eye(len(statistic))
        return scipy.linalg.fractional_matrix_power(statistic + ridge, -1 / 4)

    g = [np.float64(grads["w"]) for grads in gradients]
    inverse = np.kron(root(sum(x @ x.T for x in g)), root(sum(x.T @ x for x in g)))
    inverse *= np.linalg.norm(g[-1]) / np.linalg.norm(inverse @ g[-1].ravel())
    expected = scipy.linalg.sqrtm(inverse)
    np.testing.assert_allclose(dense_preconditioner(optimizer, state, params), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("graft_type", "start"), [("ADAGRAD_NORMALIZED", 0), ("ADAGRAD_NORMALIZED", 9), ("NONE", 0)]
)
@pytest.mark.sampled("ADAGRAD_NORMALIZED-9")
def test_preconditioner_twice_gives_the_last_step(graft_type, start):
    shapes = {"w": (5, 3), "scalar": (), "skipped": (7,)}
    params, gradients = random_tree(0, shapes), random_gradients(5, shapes)
    optimizer = shampoo(
        beta1=0.0,
        block_size=3,
        matrix_epsilon=1e-3,
        graft_type=graft_type,
        start_preconditioning_step=start,
        best_effort_shape_interpretation=False,
        skip_preconditioning_dim_size_gt=6,
    )
    _, state = run(optimizer, params, gradients[:-1])
    updates, state = jax.jit(optimizer.update)(gradients[-1], state, params)
    half = dense_preconditioner(optimizer, state, params)
    assert_close(-0.1 * half @ half @ flat(gradients[-1]), updates)
