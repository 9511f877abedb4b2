import flax.linen as nn
import jax
import numpy as np
import pytest

from benchharness.initializers.lsuv import _output_variances


def test_lsuv_takes_no_notice_of_padding():
    rows, layer = np.random.default_rng(0).normal(size=(6, 3)), nn.Dense(4)
    params = {"kernel": np.ones((3, 4)), "bias": np.zeros(4)}
    padded = jax.numpy.pad(rows, ((0, 10), (0, 0)))
    variances = _output_variances(lambda p, x: layer.apply({"params": p}, x), params, padded)
    assert variances["/kernel"] == pytest.approx(rows.sum(1).var(), rel=1e-5)
