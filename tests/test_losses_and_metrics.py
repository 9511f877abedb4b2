import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

import benchharness as bh
from benchharness.losses import weighted_sum

rng = np.random.default_rng(0)
OUTPUTS = rng.normal(size=(40, 7)).astype(np.float32)
LABELS = rng.integers(0, 7, 40)
ONE_HOT = np.eye(7)[LABELS]
WEIGHTS = rng.choice([0.0, 1.0, 2.5], 40)
P = expit(OUTPUTS.astype(np.float64))


def mean(values):
    return float(weighted_sum(values, WEIGHTS)) / WEIGHTS.sum()


@pytest.mark.parametrize("targets", [LABELS, ONE_HOT], ids=["labels", "one-hot"])
@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("cross_entropy", -ONE_HOT * np.log(softmax(OUTPUTS, axis=1))),
        ("token_cross_entropy", -ONE_HOT * np.log(softmax(OUTPUTS, axis=1))),
        ("sigmoid_binary_cross_entropy", -ONE_HOT * np.log(P) - (1 - ONE_HOT) * np.log(1 - P)),
        ("sigmoid_mean_squared_error", (P - ONE_HOT) ** 2),
        ("mean_squared_error", (OUTPUTS - ONE_HOT) ** 2 / 2),
        ("mean_absolute_error", abs(OUTPUTS - ONE_HOT)),
    ],
)
def test_a_loss_follows_its_formula(name, terms, targets):
    expected = np.average(terms.sum(1), weights=WEIGHTS)
    assert mean(bh.registry.losses.get(name)(OUTPUTS, targets)) == pytest.approx(expected, rel=1e-5)


def test_error_rates_equal_scikit_learns():
    values = bh.registry.metrics.get("top5_classification_metrics")(OUTPUTS, LABELS)
    for name, k in (("error_rate", 1), ("top5_error_rate", 5)):
        accuracy = sk.top_k_accuracy_score(LABELS, OUTPUTS, k=k, sample_weight=WEIGHTS)
        assert mean(values[name]) == pytest.approx(1 - accuracy, rel=1e-6)


def test_constant_or_nan_outputs_are_not_counted_as_right():
    bundle = bh.registry.metrics.get("classification_metrics")
    np.testing.assert_array_equal(bundle(0 * OUTPUTS, LABELS)["error_rate"], LABELS != 0)
    assert bundle(np.nan * OUTPUTS, LABELS)["error_rate"].all()


def test_mean_average_precision_skips_missing_labels_and_tasks_of_one_class():
    draw = np.random.default_rng(1).random
    targets, known = (draw((40, 7)) < 0.4).astype(np.float32), draw((40, 7)) < 0.7
    targets[:, 0] = ~known[:, 0]
    bundle = bh.registry.metrics.get("binary_classification_metrics_ogbg_map")(OUTPUTS, targets)
    expected = [
        sk.average_precision_score(targets[known[:, i], i], OUTPUTS[known[:, i], i].astype(float))
        for i in range(1, 7)
    ]
    assert bundle["average_precision"](OUTPUTS, targets, known * 1.0) == np.mean(expected)
    assert bundle["num_examples"](OUTPUTS, targets, known * 1.0) == 40


@pytest.mark.parametrize("name", ["regression_metrics", "binary_autoencoder_metrics"])
def test_metrics_named_after_losses_equal_them(name):
    values = bh.registry.metrics.get(name)(OUTPUTS, ONE_HOT)
    assert len(values) == 2
    for loss, value in values.items():
        np.testing.assert_array_equal(value, bh.registry.losses.get(loss)(OUTPUTS, ONE_HOT))
