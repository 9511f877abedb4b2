import flax.linen as nn
import jax
import numpy as np
import pytest

from benchharness.models.parts.pooling import max_pool
from benchharness.runtime import devices


@pytest.mark.parametrize("padding", ["SAME", ((1, 1), (1, 1))], ids=str)
def test_on_a_gpu_pooling_breaks_ties_as_xla_does_without_a_scatter(monkeypatch, padding):
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    x = np.random.default_rng(0).integers(-2, 1, (2, 7, 8, 3)).astype("f4")

    def with_gradient(pool):
        def both(x):
            y, backward = jax.vjp(pool, x)
            return y, *backward(np.arange(y.size, dtype="f4").reshape(y.shape))

        return jax.jit(both)

    ours = with_gradient(lambda x: max_pool(x, 3, 2, padding))
    xlas = with_gradient(lambda x: nn.max_pool(x, (3, 3), (2, 2), padding))
    jax.tree.map(np.testing.assert_array_equal, ours(x), xlas(x))
    assert "scatter" in xlas.lower(x).as_text()
    assert "scatter" not in ours.lower(x).as_text()
    x[0, 3, 3, 0] = np.nan
    np.testing.assert_array_equal(ours(x)[0], xlas(x)[0])
