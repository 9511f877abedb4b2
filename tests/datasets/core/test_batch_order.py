import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchharness.datasets.core.batch_order import (
    fixed_shuffle,
    traced_training_indices,
    training_indices,
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(0, 10**6), st.integers(1, 3000))
def test_every_epoch_is_a_permutation(seed, epoch, size):
    assert sorted(training_indices(seed, epoch * size, size, size)) == list(range(size))


@pytest.mark.parametrize(
    ("size", "count", "step"),
    [
        (1, 4, 3),
        (7, 20, 3),
        (1197, 128, 10**6),
        (1_281_167, 4096, 2 * 10**6),
        (2**31 - 1, 99, 2**30),
    ],
)
@pytest.mark.sampled("2147483647-99-1073741824")
def test_the_device_and_the_host_agree_also_past_32_bits(size, count, step):
    traced = jax.jit(traced_training_indices, static_argnums=(2, 3))
    on_device = traced(np.uint32(2**32 - 5), np.int32(step), count, size)
    np.testing.assert_array_equal(on_device, training_indices(2**32 - 5, step * count, count, size))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 17, 1197, 50_000])
@pytest.mark.sampled("17")
def test_the_form_without_a_loop_gives_the_same_order(size):
    traced = functools.partial(traced_training_indices, count=300, size=size, with_loop=False)
    steps = np.arange(200, dtype=np.int32)
    assert "while" not in str(jax.make_jaxpr(traced)(np.uint32(9), steps[0]))
    found = jax.jit(jax.vmap(traced, (None, 0)))(np.uint32(9), steps)
    np.testing.assert_array_equal(found.ravel(), training_indices(9, 0, 60_000, size))


def test_positions_and_neighbours_are_uniform_over_epochs():
    epochs = training_indices(0, 0, 50 * 4000, 50).reshape(4000, 50)
    assert stats.chisquare(np.bincount(epochs[:, 0])).pvalue > 0.001
    assert stats.chisquare(np.bincount((epochs[:, 1] - epochs[:, 0]) % 50)[1:]).pvalue > 0.001
    assert len(np.unique(epochs, axis=0)) == 4000


def test_sizes_past_32_bits_are_reached():
    indices = training_indices(0, 10**10, 1000, 6 * 10**9)
    assert len(set(indices)) == 1000
    assert 2**32 < indices.max() < 6 * 10**9


def test_the_order_that_stored_trials_resume_through_is_unchanged():
    assert training_indices(7, 1000, 5, 1197).tolist() == [310, 77, 633, 538, 296]
    assert fixed_shuffle(np.arange(5), 1797).tolist() == [307, 1375, 1182, 876, 1230]
