import functools

import jax
import numpy as np
import pytest
from scipy import stats

from benchharness.datasets.vision.preprocessing.mixing import mixing

COUNT = 2000


@functools.cache
def compiled(**kinds):
    return jax.jit(mixing(2, **kinds))


def mixed(seed=0, **kinds):
    """Images that are 0 for class 0 and 1 for class 1, in turn; returns the mixed batch."""
    labels = np.arange(COUNT, dtype=np.int32) % 2
    images = np.broadcast_to(labels.reshape(-1, 1, 1, 1), (COUNT, 20, 30, 2)).astype(np.float32)
    augment = compiled(**kinds)
    return jax.device_get(augment({"inputs": images, "targets": labels}, jax.random.key(seed)))


def test_with_both_kinds_off_there_is_nothing_to_run():
    batch = {"inputs": np.ones((2, 4, 4, 3)), "targets": np.arange(2)}
    assert mixing(2, mixup_alpha=None)(batch, jax.random.key(0)) is batch


@pytest.mark.parametrize("cutmix", [True, False])
@pytest.mark.sampled("True")  # It shares its compiled program with a test below.
def test_mixup_ratios_follow_the_beta_distribution(cutmix):
    ratios = mixed(mixup_alpha=0.2, cutmix=cutmix)["targets"][1 : COUNT // 2 : 2, 1]
    assert stats.kstest(ratios, stats.beta(0.2, 0.2).cdf).statistic < 0.07


def test_cutmix_pastes_one_clipped_rectangle():
    pasted = mixed(mixup_alpha=None, cutmix=True)["inputs"][::2, :, :, 0]
    np.testing.assert_equal(pasted, pasted.max(1, keepdims=True) * pasted.max(2, keepdims=True))
    # A side s loses s^2/4 to the edges on average, and s^2 is uniform: the mean area is 77/240.
    assert pasted.mean() == pytest.approx(77 / 240, abs=0.025)


def test_half_the_batch_gets_each_kind_and_targets_match_the_true_shares():
    batch = mixed(mixup_alpha=0.2, cutmix=True)
    images, targets = batch["inputs"], batch["targets"]
    assert (np.ptp(images[: COUNT // 2], axis=(1, 2, 3)) == 0).all()
    assert np.unique(images[COUNT // 2 :]).tolist() == [0, 1]
    np.testing.assert_allclose(targets[:, 1], images.mean((1, 2, 3), dtype=float), atol=1e-5)
    np.testing.assert_allclose(targets.sum(1), 1, atol=1e-6)


def test_the_key_alone_decides_the_mix():
    first, again, other = (mixed(seed, mixup_alpha=None, cutmix=True) for seed in (0, 0, 1))
    np.testing.assert_equal(first, again)
    assert (first["targets"] != other["targets"]).any()
