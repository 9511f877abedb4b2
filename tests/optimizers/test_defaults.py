"""A name alone gives the algorithm of its paper. `test_authors_steps.py` has the other names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import benchharness as bh
from benchharness.params.paths import by_path
from tests.optimizers.support import (
    assert_close,
    flat,
    plain,
    random_gradients,
    random_tree,
    run,
)
from tests.support import hparams

STEPS = np.arange(4)


@pytest.mark.parametrize(
    ("name", "denominator"),
    [
        ("adagrad", lambda g: np.sqrt(np.cumsum(g**2, axis=0))),
        ("rmsprop", lambda g: np.sqrt(np.tril(0.1 * 0.9 ** (STEPS[:, None] - STEPS)) @ g**2)),
    ],
)
@pytest.mark.parametrize("size", [1, 1e-4])
def test_small_gradients_are_normalized_like_large_ones(name, denominator, size):
    gradients = [jax.tree.map(lambda g: size * g, grads) for grads in random_gradients(len(STEPS))]
    params, rows = random_tree(0), np.array([flat(grads) for grads in gradients])
    expected = flat(params) - 0.1 * (rows / denominator(rows)).sum(axis=0)
    assert_close(run(plain(name), params, gradients)[0], expected, 1e-3)


def square_sizes(optimizer, shape):
    """The sizes of the square matrices that the optimizer keeps for a hidden kernel."""
    params = {"Dense_0": {"kernel": jax.ShapeDtypeStruct(shape, jnp.float32)}, "Dense_1": {}}
    params["Dense_1"]["kernel"] = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    shapes = [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(optimizer.init, params))]
    return {s[-1] for s in shapes if len(s) > 1 and s[-1] == s[-2] > 1}


@pytest.mark.parametrize(
    ("own", "shape", "rotated"),
    [
        ({}, (2048, 5632), {2048, 5632}),
        ({}, (4096, 11008), {4096}),
        ({}, (49152, 12288), {12288}),
        ({"max_precond_dim": 3000}, (2048, 5632), {2048}),
        ({"variant": "blocked"}, (2048, 5632), {128}),
        ({"variant": "blocked"}, (64, 32), {64, 32}),
    ],
)
def test_soap_rotates_a_hidden_matrix_of_any_size(own, shape, rotated):
    assert square_sizes(plain("soap", **own), shape) == rotated


@pytest.mark.parametrize("own", [{"block_size": 64}, {"best_effort_shape_interpretation": False}])
def test_soap_refuses_blocks_that_it_would_ignore(own):
    with pytest.raises(bh.InputError, match="variant to blocked"):
        plain("soap", **own)


def test_shampoo_skips_a_wide_matrix_as_googles_does_unless_its_limit_is_raised():
    assert square_sizes(plain("distributed_shampoo"), (2048, 5632)) == set()
    raised = plain("distributed_shampoo", skip_preconditioning_dim_size_gt=2**31)
    assert square_sizes(raised, (2048, 5632)) == {128}


def test_ademamix_warms_up_over_the_whole_of_a_trial(tmp_path):
    def final(name, **own):
        hps = hparams(
            hid_sizes=[], optimizer="ademamix", opt_hparams=own, lr_hparams={"base_lr": 0.01}
        )
        list(bh.train(hps, tmp_path / name, num_train_steps=20))
        return flat(by_path(bh.load_checkpoint(tmp_path / name)["params"]))

    default = final("default")
    assert_close(default, final("given", alpha_warmup_steps=20, beta3_warmup_steps=20))
    assert abs(default - final("off", alpha_warmup_steps=0, beta3_warmup_steps=0)).max() > 1e-3
    hps = bh.build_hparams(hparam_file=tmp_path / "default" / "hparams.json")
    with pytest.warns(UserWarning, match="followed the schedule for 20 steps"):
        list(bh.train(hps, tmp_path / "default", num_train_steps=21))


def test_ademamix_outside_the_harness_asks_for_the_runs_length():
    with pytest.raises(bh.InputError, match="Pass num_steps"):
        run(plain("ademamix"), random_tree(0), random_gradients(1))
