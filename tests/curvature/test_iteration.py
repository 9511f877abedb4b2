import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import benchharness as bh
from benchharness.curvature import basis
from benchharness.runtime import memory


def with_eigenvalues(values, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    q = np.linalg.qr(rng.normal(size=(len(values), len(values)))).Q
    return ((q * values) @ q.T).astype(dtype), rng.normal(size=len(values)).astype(dtype)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 1000))
def test_ritz_values_lie_within_their_residuals_and_weights_give_the_moments(size, steps, seed):
    values = np.random.default_rng(seed).normal(size=size)
    matrix, start = with_eigenvalues(values, seed)
    result = bh.lanczos(matrix.__matmul__, start, steps)
    assert len(result.tridiag) == min(size, steps)
    assert (np.diff(result.eigenvalues) >= 0).all()
    assert (abs(result.eigenvalues[:, None] - values).min(1) <= result.residuals + 1e-10).all()
    for power in range(min(2 * steps, 5)):
        exact = start @ np.linalg.matrix_power(matrix, power) @ start / (start @ start)
        assert result.weights @ result.eigenvalues**power == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("distinct", [[0], [5], [2, 3, 7], [-4, 0, 1]])
def test_more_steps_than_distinct_eigenvalues_stop_early_and_invent_none(distinct, array, scale):
    matrix, start = with_eigenvalues(np.resize(distinct, 60) * scale, dtype=np.float32)
    result = bh.lanczos(array(matrix).__matmul__, array(start), 30)
    np.testing.assert_allclose(result.eigenvalues / scale, distinct, atol=1e-4)
    assert result.weights.sum() == pytest.approx(1)


def test_a_long_run_in_float32_makes_no_copies_of_a_converged_eigenvalue():
    values = np.r_[np.linspace(0, 1, 298), 50, 1000]
    matrix, start = with_eigenvalues(values, dtype=np.float32)
    result = bh.lanczos(jnp.asarray(matrix).__matmul__, jnp.asarray(start), 80)
    np.testing.assert_allclose(result.eigenvalues[-3:], [1, 50, 1000], rtol=1e-3)


def test_a_tolerance_stops_early_but_not_before_a_faint_outlier():
    diagonal = np.r_[np.linspace(1, 1.001, 100_000), 2]
    result = bh.lanczos(lambda v: diagonal * v, np.ones(len(diagonal)), 50, tolerance=1e-2)
    assert len(result.tridiag) < 10
    assert result.eigenvalues[-1] == pytest.approx(2, rel=1e-4)


def test_the_start_can_be_a_tree():
    start = {"a": jnp.ones((2, 2)), "b": jnp.array(1)}
    result = bh.lanczos(lambda v: {"a": 3 * v["a"], "b": -v["b"]}, start, 5)
    np.testing.assert_allclose([result.eigenvalues, result.weights], [[-1, 3], [0.2, 0.8]], 1e-5)


def test_a_basis_beyond_the_limit_of_a_container_is_refused(monkeypatch):
    assert basis.fits_on_device(10, 10**6)
    monkeypatch.setattr(memory, "_host_bytes", lambda: 10**7)
    with pytest.raises(bh.InputError, match="this machine has room for"):
        basis.fits_on_device(10, 10**6)


def test_a_basis_too_large_for_the_device_lies_on_the_host_with_the_same_result(monkeypatch):
    matrix, start = map(jnp.asarray, with_eigenvalues(np.arange(50.0), dtype=np.float32))
    on_device = bh.lanczos(matrix.__matmul__, start, 20)
    monkeypatch.setattr(basis, "free_device_bytes", lambda: 1000)
    np.testing.assert_array_equal(
        bh.lanczos(matrix.__matmul__, start, 20).tridiag, on_device.tridiag
    )
    vectors = basis.Basis(20, start)
    vectors.append(start)
    assert isinstance(vectors.vectors[0], np.ndarray)


@pytest.mark.parametrize(
    ("matvec", "start", "steps", "message"),
    [
        (abs, np.ones(10**7, np.float32), 10**7, "takes 400,000.0 GB"),
        (abs, [0, 0], 2, "not zero"),
        (np.eye(3), np.ones(3), 2, "matvec must be a function"),
        (abs, np.ones(3), 0, "num_steps must be above 0"),
        (lambda v: v * np.nan, np.ones(3), 2, "not finite"),
        (lambda v: v[:2], np.ones(3), 2, "3 numbers into 2"),
    ],
)
def test_bad_input_is_named(matvec, start, steps, message):
    with pytest.raises(bh.InputError, match=message):
        bh.lanczos(matvec, start, steps)
