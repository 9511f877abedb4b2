import flax.linen as nn
import jax
import numpy as np
import pytest

import benchharness as bh
from benchharness.models.parts.layers import BatchNorm

X = np.random.default_rng(0).normal(2, 3, (8, 5, 4)).astype(np.float32)
VARIABLES = nn.BatchNorm(False).init(jax.random.key(0), X)


def apply(layer, x, **keywords):
    return layer.apply(VARIABLES, x, mutable=["batch_stats"], **keywords)


def assert_close(one, other):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), one, other)


@pytest.mark.parametrize("train", [True, False])
def test_batch_norm_equals_flaxs(train):
    assert_close(apply(BatchNorm(train), X), apply(nn.BatchNorm(not train, momentum=0.9), X))


def test_ghost_batches_are_normalized_apart():
    halves = [apply(nn.BatchNorm(False), half)[0] for half in np.split(X, 2)]
    assert_close(apply(BatchNorm(True, virtual_batch_size=4), X)[0], np.concatenate(halves))
    with pytest.raises(bh.InputError, match=r"virtual_batch_size \(3\) must divide"):
        apply(BatchNorm(True, virtual_batch_size=3), X)


def test_dense_kernels_start_with_the_stated_variance():
    data = bh.DataSpec(input_shape=(400,), output_shape=(300,))
    model = bh.registry.models.get("fully_connected")(
        data, hid_sizes=(500,), kernel_scales=(2, 0.1)
    )
    params = model.init(jax.random.key(0), np.ones((1, 400)), train=False)["params"]
    variances = [float(params[layer]["kernel"].var()) for layer in ("Dense_0", "Dense_1")]
    assert variances == pytest.approx([2 / 400, 0.1 / 500], rel=0.01)


def test_a_batch_of_only_padding_is_finite_and_leaves_the_statistics():
    outputs, state = apply(BatchNorm(True), X[:, 0], mask=np.zeros(8, bool))
    assert np.isfinite(outputs).all()
    assert_close(state["batch_stats"], VARIABLES["batch_stats"])
