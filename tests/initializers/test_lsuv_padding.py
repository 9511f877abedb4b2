import flax.linen as nn
import jax
import numpy as np
import pytest

from benchharness.initializers.context import InitContext
from benchharness.initializers.lsuv import _variance_meter


def test_lsuv_takes_no_notice_of_padding():
    rows, layer = np.random.default_rng(0).normal(size=(6, 3)), nn.Dense(4)
    params = {"kernel": np.ones((3, 4)), "bias": np.zeros(4)}
    padded = jax.numpy.pad(rows, ((0, 10), (0, 0)))
    unused = dict.fromkeys(["key", "model", "data", "objective", "batch", "record"])
    context = InitContext(apply=lambda p, x: layer.apply({"params": p}, x), **unused)
    variances = _variance_meter(context.for_tree(params))(params, padded)
    assert variances["/kernel", 0] == pytest.approx(rows.sum(1).var(), rel=1e-5)
