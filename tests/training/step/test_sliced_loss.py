"""The loss of a language model, taken over slices of the positions."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.hyperparameters.config import read_config
from benchharness.training.step.objective import Objective
from benchharness.training.workload import network
from benchharness.training.workload.description import Workload
from tests.support import hparams


@bh.registry.losses.register("centred_over_positions")
def centred_over_positions(outputs, targets):
    return (outputs - outputs.mean(1, keepdims=True))[..., 0] ** 2


def problem(folder, **overrides):
    (folder / "text.txt").write_text("to be or not to be, " * 20)
    sizes = {"width": 8, "head_dim": 4, "num_layers": 1, "mlp_dim": 8, "init_std": 0.5}
    config = read_config(hparams(model="llama", dataset="text", **sizes, **overrides))
    workload = Workload.of(config, config.dataset(Location(folder / "text.txt")))
    return Objective(workload, config.training)


@pytest.mark.parametrize(
    "overrides",
    [
        {"z_loss": 0.1, "tie_embeddings": True},
        {"label_smoothing": 0.2, "z_loss": 0.1, "logit_soft_cap": 2},
        {"loss": "centred_over_positions"},
    ],
    ids=["tied", "smoothed", "own loss"],
)
@pytest.mark.sampled("smoothed", "own loss")
def test_slices_give_the_loss_and_gradient_of_all_logits(tmp_path, monkeypatch, overrides):
    monkeypatch.setattr(network, "_LOGITS_PER_SLICE", 2000)
    objective, rng = problem(tmp_path, max_target_length=11, **overrides), np.random.default_rng(0)
    model, key = objective.workload.network, jax.random.key(0)
    inputs, targets = rng.integers(0, 256, (2, 2, 11))
    weights = np.float32(np.arange(11) < [[11], [4]])
    batch = {"inputs": inputs, "targets": targets, "weights": weights}
    params, _ = jax.jit(model.init)(key, inputs)

    def whole(params):
        logits, _ = model.apply(params, {}, inputs, 0)
        return objective.of_outputs(logits, batch), logits

    sliced = jax.jit(jax.value_and_grad(lambda p: objective(p, {}, batch, 0, key)[0]))(params)
    (cost, logits), grads = jax.jit(jax.value_and_grad(whole, has_aux=True))(params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), sliced, (cost, grads))
    if "z_loss" in overrides:
        logits, smoothing = np.float64(logits), overrides.get("label_smoothing", 0)
        wanted, log_z = (
            (1 - smoothing) * np.eye(256)[targets] + smoothing / 256,
            logsumexp(logits, 2),
        )
        losses = log_z - (wanted * logits).sum(2) + 0.1 * log_z**2
        assert sliced[0] == pytest.approx(losses[weights > 0].mean(), rel=1e-5)


def test_the_gradient_needs_less_memory_than_the_logits_would(tmp_path):
    objective = problem(tmp_path, max_target_length=256, vocab_size=2**15)
    tokens = np.zeros((8, 256), "i4")
    batch = {"inputs": tokens, "targets": tokens, "weights": np.ones(tokens.shape, "f4")}
    gradient = jax.jit(jax.grad(lambda p, batch: objective(p, {}, batch, 0, jax.random.key(0))[0]))
    compiled = gradient.lower(objective.workload.abstract_model.params, batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.6 * tokens.size * 2**15 * 4
