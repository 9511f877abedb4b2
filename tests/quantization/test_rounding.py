import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchharness.quantization.rounding import largest_magnitude, quantize

X = np.random.default_rng(0).normal(size=5000).astype(np.float32)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_signed_and_unsigned_values_follow_their_formulas(bits):
    x, bound, top = X.astype(float), 1.5 + 2**-23, 2 ** (bits - 1) - 1
    signed = np.floor(np.clip(x * top / bound, -top, top) + 0.5) * bound / top
    unsigned = np.clip(np.floor(x * 2**bits / bound), 0, 2**bits - 1) * bound / 2**bits
    np.testing.assert_allclose(quantize(X, 1.5, bits), signed, atol=1e-6)
    np.testing.assert_allclose(quantize(X, 1.5, bits, unsigned=True), unsigned, atol=1e-6)


@pytest.mark.parametrize("unsigned", [False, True])
def test_the_gradient_is_one_inside_the_bounds_and_none_reaches_the_bound(unsigned):
    of_x, of_bound = jax.grad(lambda x, b: quantize(x, b, 2, unsigned).sum(), (0, 1))(X, 1.5)
    np.testing.assert_array_equal(of_x, (X < 1.5) & ((0 if unsigned else -1.5) < X))
    assert of_bound == 0


def test_each_channels_largest_weight_keeps_its_value_and_gradient():
    kernel = 30 * X.reshape(10, 500)
    rounded, slope = jax.jvp(
        lambda w: quantize(w, largest_magnitude(w, (1,)), 3), (kernel,), (np.ones_like(kernel),)
    )
    np.testing.assert_allclose(np.abs(rounded).max(0), np.abs(kernel).max(0), rtol=1e-6)
    assert (slope == 1).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.sampled("float16")
def test_a_channel_of_zeros_stays_zero_in_its_own_dtype(dtype):
    zeros = jnp.zeros((2, 3), dtype)
    rounded = quantize(zeros, largest_magnitude(zeros, (1,)), 8)
    np.testing.assert_array_equal(rounded, zeros, strict=True)
