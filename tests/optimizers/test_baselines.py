"""What the fixtures of the authors' steps do not cover."""

import jax
import numpy as np
import optax
import pytest

import benchharness as bh
from benchharness.engines.trainer.presets import searched_values
from benchharness.hyperparameters.config import read_config
from benchharness.training.optimizer_check.findings import check_optimizer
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

PARAMS, GRADIENTS = random_tree(0), random_gradients(4)
MATRIX = {"w": (4, 3)}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "hparams"),
    [
        *(
            (name, {})
            for name in ("normuon", "kl_shampoo", "kron", "scion", "mars", "soap", "ademamix")
        ),
        ("soap", {"variant": "blocked"}),
        ("muon", {"coefficients": "polar_express", "bias_correction": True}),
        ("ademamix", {"alpha_warmup_steps": 20, "beta3_warmup_steps": 20, "beta1": 0.0}),
    ],
)
def test_it_passes_the_check_of_optimizers(name, hparams):
    chosen = bh.build_hparams(hparam_overrides={"optimizer": name, "opt_hparams": hparams})
    config = read_config(chosen)
    findings = list(check_optimizer(config, searched_values(config.optimizer, hparams)))
    assert [finding.passed for finding in findings] == [True] * 9, findings


def test_muons_bias_correction_matters_only_with_nesterov():
    options = {"coefficients": "polar_express", "scaling": "rms", "nesterov": False}
    ours, optaxs = (
        run(plain("muon", bias_correction=on, **options), PARAMS, GRADIENTS)[0]
        for on in (False, True)
    )
    assert_close(ours, optaxs)


def test_polar_express_refuses_more_steps_than_it_has_coefficients():
    with pytest.raises(bh.InputError, match="at most 5 steps, but newton_schulz_steps is 6"):
        plain("muon", coefficients="polar_express", newton_schulz_steps=6)


def test_exclusions_apply_when_only_the_adamw_part_decays():
    hparams = {"opt_hparams.adam_weight_decay": 0.5, "weight_decay_exclude": ["*/bias"]}
    zeros = [optax.tree.zeros_like(PARAMS)]
    found, _ = run(assembled(PARAMS, optimizer="muon", **hparams), PARAMS, zeros)
    head = PARAMS["Dense_1"] | {"kernel": PARAMS["Dense_1"]["kernel"] * (1 - 0.01 * 0.5)}
    assert_close(found, PARAMS | {"Dense_1": head})


def test_the_preconditioner_of_the_papers_soap_gives_its_step():
    params, gradients = random_tree(0, MATRIX), random_gradients(5, MATRIX)
    optimizer = plain("soap", beta1=0.0)
    before, state = run(optimizer, params, gradients[:-1])
    updates, state = jax.jit(optimizer.update)(gradients[-1], state, before)
    half = dense_preconditioner(optimizer, state, params)
    assert_close(updates, -0.1 * half @ half @ flat(gradients[-1]))


def test_kl_shampoo_keeps_a_diagonal_for_a_side_that_is_too_long():
    params, gradients = random_tree(0, MATRIX), random_gradients(6, MATRIX)
    w, m, rows, columns = np.float64(params["w"]), 0, np.full((4, 1), 0.1), np.full((1, 3), 0.1)
    for g in (grads["w"] for grads in gradients[1:]):
        m = 0.9 * m + 0.1 * g
        w = w - 0.1 * m / np.sqrt(rows * columns)
        rows, columns = (
            0.98 * rows + 0.02 * np.mean(g**2 / columns, 1, keepdims=True),
            0.98 * columns + 0.02 * np.mean(g**2 / rows, 0, keepdims=True),
        )
    assert_close(run(plain("kl_shampoo", max_precond_dim=0), params, gradients)[0], w)


def test_kron_learns_to_whiten_even_after_a_long_run_of_zero_gradients():
    rng = np.random.default_rng(0)
    left, right = (np.eye(n) + 0.3 * rng.normal(size=(n, n)) for n in (4, 3))
    gradients = np.float32(5 * left @ rng.normal(size=(3000, 4, 3)) @ right)
    gradients[:1000] = 0
    optimizer = plain("kron", 1.0, beta1=0.0, update_prob_flat_start=3000)

    def step(state, grad):
        updates, state = optimizer.update({"w": grad}, state, {"w": grad})
        return state, updates["w"].ravel()

    _, steps = jax.lax.scan(step, optimizer.init({"w": gradients[0]}), gradients)
    np.testing.assert_allclose(np.corrcoef(steps[1500:].T), np.eye(12), atol=0.15)
    np.testing.assert_allclose(np.std(steps[1500:], axis=0), 1, atol=0.15)


def test_krons_probes_depend_on_its_key():
    params, gradients = random_tree(0, MATRIX), random_gradients(3, MATRIX)
    kron = bh.registry.optimizers.get("kron")
    one, two = (run(kron(0.1, key=jax.random.key(n)), params, gradients)[0] for n in (1, 2))
    assert np.abs(flat(one) - flat(two)).max() > 1e-3
