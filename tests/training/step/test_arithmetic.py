"""The step against softmax regression written out in float64, and against its own equivalences."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

import benchharness as bh
from benchharness.datasets.core.batch_order import training_indices
from benchharness.datasets.core.dataset import Location
from benchharness.datasets.core.splits import Arrays
from benchharness.optimizers.core.protocol import as_optimizer
from benchharness.params.paths import by_path
from tests.support import assert_same_trial, hparams, run

DIGITS = bh.registry.datasets.get("digits")(Location()).splits


@bh.registry.datasets.register("unequal_weights")
def unequal_weights(location):
    rng = np.random.default_rng(1)
    inputs, labels = rng.normal(size=(60, 5)).astype(np.float32), rng.integers(0, 3, 60)
    split = Arrays(inputs, labels, rng.choice([0.0, 0.0, 1.0, 3.0], 60))
    return bh.Dataset(bh.DataSpec(input_shape=(5,), output_shape=(3,)), {"train": split})


@bh.registry.optimizers.register("evaluates_doubled")
def evaluates_doubled(learning_rate):
    return as_optimizer(
        optax.sgd(learning_rate), eval_params=lambda state, params: optax.tree.scale(2, params)
    )


def weights_of(params):
    layer = params["Dense_0"]
    return np.vstack([layer["kernel"], layer["bias"]]).astype(np.float64)


def cost_and_gradient(w, batch, l2=0.0, smoothing=0.0):
    x = batch["inputs"].reshape(-1, 64)
    x = np.c_[x, np.ones(len(x))]
    y = (1 - smoothing) * np.eye(10)[batch["targets"]] + smoothing / 10
    log_p, kernel = log_softmax(x @ w, axis=1), np.r_[w[:-1], np.zeros((1, 10))]
    cost = -(y * log_p).sum(1).mean() + 0.5 * l2 * (kernel**2).sum()
    return cost, x.T @ (np.exp(log_p) - y) / len(x) + l2 * kernel


@pytest.mark.parametrize("rho", [0.0, 0.3])
@pytest.mark.shipped_compiler
@pytest.mark.sampled("0.3")
def test_training_equals_a_float64_version(tmp_path, rho):
    hps = hparams(
        hid_sizes=[],
        rng_seed=3,
        l2_decay_factor=0.01,
        label_smoothing=0.1,
        grad_clip=0.5,
        ema_decay=0.4,
        ema_warmup=True,
        sam_rho=rho,
        lr_hparams={"schedule": "constant_warmup", "warmup_steps": 4, "base_lr": 0.4},
    )
    reports = run(hps, tmp_path, num_train_steps=12, eval_frequency=1, checkpoint_steps=[0])
    w = average = weights_of(bh.load_checkpoint(tmp_path, 0)["params"])
    momentum = 0
    for t, report in enumerate(reports):
        batch = DIGITS["train"].read(training_indices(3, 128 * t, 128, 1197), None)
        cost, g = cost_and_gradient(w, batch, 0.01, 0.1)
        _, g = cost_and_gradient(w + rho * g / np.linalg.norm(g), batch, 0.01, 0.1)
        rate, decay = 0.4 * min(t / 4, 1), min(0.4, (1 + t) / (10 + t))
        momentum = 0.9 * momentum + g * min(1, 0.5 / np.linalg.norm(g))
        w = w - rate * momentum
        average = decay * average + (1 - decay) * w
        expected = {
            "learning_rate": rate,
            "train_cost": cost,
            "grad_norm": np.linalg.norm(g),
            "valid/ce_loss": cost_and_gradient(w, DIGITS["valid"].arrays)[0],
            "valid/ema_ce_loss": cost_and_gradient(average, DIGITS["valid"].arrays)[0],
        }
        assert {key: report[key] for key in expected} == pytest.approx(expected, rel=2e-5)
    assert reports[0]["grad_norm"] > 0.5, "the clipping must act"
    np.testing.assert_allclose(weights_of(bh.load_checkpoint(tmp_path)["params"]), w, atol=1e-5)


def test_frozen_tensors_count_neither_in_sam_nor_in_the_gradient_norm(tmp_path):
    hps = hparams(hid_sizes=[], l2_decay_factor=0, sam_rho=0.5, frozen_params=["*/kernel"])
    (report,) = run(hps, tmp_path, num_train_steps=1, checkpoint_steps=[0])
    w = weights_of(bh.load_checkpoint(tmp_path, 0)["params"])
    batch = DIGITS["train"].read(training_indices(0, 0, 128, 1197), None)
    is_bias = np.arange(65)[:, None] == 64
    g = is_bias * cost_and_gradient(w, batch)[1]
    g = is_bias * cost_and_gradient(w + 0.5 * g / np.linalg.norm(g), batch)[1]
    assert report["grad_norm"] == pytest.approx(np.linalg.norm(g), rel=1e-5)
    after = weights_of(bh.load_checkpoint(tmp_path)["params"])
    np.testing.assert_allclose(after, w - 0.1 * g, atol=1e-7)


def test_three_batches_of_four_equal_one_of_twelve(tmp_path):
    schedule = {"schedule": "cosine_warmup", "warmup_steps": 3}
    common = {"dataset": "unequal_weights", "grad_clip": 0.7, "lr_hparams": schedule}
    large = run(hparams(batch_size=12, **common), tmp_path / "a", num_train_steps=10)
    parts = hparams(batch_size=4, total_accumulated_batch_size=12, **common)
    small = run(parts, tmp_path / "b", num_train_steps=10)
    for key in ("epoch", "train_cost", "grad_norm"):
        assert [r[key] for r in small] == pytest.approx([r[key] for r in large], rel=1e-5)
    one, other = (by_path(bh.load_checkpoint(tmp_path / name)["params"]) for name in "ab")
    for path in one:
        np.testing.assert_allclose(one[path], other[path], atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.exhaustive
def test_low_precision_trains_alike_and_keeps_everything_else_in_float32(tmp_path, dtype):
    options = {"num_train_steps": 60, "eval_frequency": 60}
    common = {"model": "noisy_net", "optimizer": "adam", "lr_hparams": {"base_lr": 0.0123}}
    (full,) = run(hparams(**common), tmp_path / "full", **options)
    (low,) = run(hparams(model_dtype=dtype, **common), tmp_path / "low", **options)
    assert low["train_cost"] != full["train_cost"]
    assert low["train_cost"] == pytest.approx(full["train_cost"], rel=0.05)
    assert low["learning_rate"] == 0.0123
    saved = bh.load_checkpoint(tmp_path / "low")
    assert {str(np.asarray(x).dtype) for x in jax.tree.leaves(saved) if np.ndim(x)} == {"float32"}


def test_float16_skips_steps_that_overflow_and_recovers(tmp_path):
    hps = hparams(
        model_dtype="float16", layer_rescale_factors={"/Dense_2/kernel": 100}, grad_clip=1
    )
    options = {"num_train_steps": 60, "eval_steps": [1], "checkpoint_steps": [0, 1]}
    skipped, last = run(hps, tmp_path, **options)
    before, after = (bh.load_checkpoint(tmp_path, step) for step in (0, 1))
    np.testing.assert_equal(after["params"], before["params"])
    assert last["valid/ce_loss"] < skipped["valid/ce_loss"] / 5


def test_float16_that_never_recovers_diverges(tmp_path):
    hps = hparams(model_dtype="float16", layer_rescale_factors={"/Dense_0/kernel": 1e9})
    with pytest.raises(bh.TrainingDivergedError):
        run(hps, tmp_path, num_train_steps=100, eval_frequency=100)


@pytest.mark.parametrize("batch_size", [7, 300, 1000, 10**12])
@pytest.mark.sampled("7", "1000000000000")
def test_each_example_counts_once_at_any_evaluation_batch_size(tmp_path, batch_size):
    (report,) = run(hparams(hid_sizes=[]), tmp_path, num_train_steps=0, eval_batch_size=batch_size)
    w, test = weights_of(bh.load_checkpoint(tmp_path)["params"]), DIGITS["test"].arrays
    wrong = (test["inputs"].reshape(-1, 64) @ w[:-1] + w[-1]).argmax(1) != test["targets"]
    assert report["test/num_examples"] == 300
    assert report["test/error_rate"] == wrong.sum() / 300
    assert report["test/ce_loss"] == pytest.approx(cost_and_gradient(w, test)[0], rel=1e-6)


def test_ranking_metrics_cover_the_whole_split_without_padding(tmp_path):
    from sklearn.metrics import roc_auc_score

    hps = hparams(hid_sizes=[], metrics="binary_classification_metrics")
    (report,) = run(hps, tmp_path, num_train_steps=0, eval_batch_size=77)
    w, test = weights_of(bh.load_checkpoint(tmp_path)["params"]), DIGITS["test"].arrays
    expected = roc_auc_score(np.eye(10)[test["targets"]], test["inputs"].reshape(-1, 64) @ w[:-1])
    assert report["test/auc_roc"] == pytest.approx(expected, abs=1e-6)


def test_an_average_is_evaluated_with_its_own_batch_statistics(tmp_path):
    frozen = run(hparams(model="noisy_net", ema_decay=1 - 1e-9), tmp_path, num_train_steps=20,
                 eval_steps=[0])  # fmt: skip
    assert frozen[1]["valid/ema_ce_loss"] == pytest.approx(frozen[0]["valid/ce_loss"], rel=1e-6)
    assert frozen[1]["valid/ce_loss"] < 0.7 * frozen[0]["valid/ce_loss"]


def test_other_evaluated_parameters_get_matching_statistics_and_leave_training_alone(tmp_path):
    hps = hparams(model="noisy_net", optimizer="evaluates_doubled")
    reports = run(hps, tmp_path / "often", num_train_steps=20, eval_frequency=5)
    run(hps, tmp_path / "once", num_train_steps=20, eval_frequency=20)
    np.testing.assert_equal(*(bh.load_checkpoint(tmp_path / name) for name in ("often", "once")))

    p = optax.tree.scale(2, bh.load_checkpoint(tmp_path / "once")["params"])
    seen = DIGITS["train"].read(training_indices(0, 0, 1280, 1197), None)["inputs"]
    hidden = seen.reshape(10, 128, 64) @ p["Dense_0"]["kernel"]
    x = DIGITS["valid"].arrays["inputs"].reshape(-1, 64) @ p["Dense_0"]["kernel"]
    x = (x - hidden.mean((0, 1))) / np.sqrt(hidden.var(1).mean(0) + 1e-5)
    x = np.maximum(x * p["BatchNorm_0"]["scale"] + p["BatchNorm_0"]["bias"], 0)
    log_p = log_softmax(x @ p["Dense_1"]["kernel"] + p["Dense_1"]["bias"], axis=1)
    expected = -log_p[np.arange(300), DIGITS["valid"].arrays["targets"]].mean()
    assert reports[-1]["valid/ce_loss"] == pytest.approx(expected, rel=1e-4)


def test_streamed_data_gives_the_same_trial_with_any_number_of_threads(tmp_path):
    hps = hparams(model="noisy_net", dataset="noisy_stream", batch_size=20, ema_decay=0.9)
    for threads in (0, 4):
        options = {"num_tf_data_map_parallel_calls": threads, "num_device_prefetches": threads}
        run(hps, tmp_path / str(threads), num_train_steps=20, eval_frequency=10, **options)
    assert_same_trial(tmp_path / "0", tmp_path / "4")
