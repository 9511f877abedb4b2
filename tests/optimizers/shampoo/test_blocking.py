import itertools

import jax
import numpy as np
import pytest

from benchharness.optimizers.shampoo.blocking import Blocking, merged_shape
from benchharness.optimizers.shampoo.statistics import gram_matrices, multiply


@pytest.mark.parametrize(
    ("shape", "limit", "merged"),
    [
        ((1, 2, 512, 1, 2048, 1, 3, 4), 1024, (1024, 2048, 12)),
        ((3, 3, 64, 64), 4096, (576, 64)),
        ((5000, 1), 4096, (5000,)),
        ((1, 1), 4096, (1,)),
    ],
)
def test_small_axes_merge_from_the_left(shape, limit, merged):
    assert merged_shape(shape, limit) == merged


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled("0")
def test_stacked_blocks_give_what_a_loop_over_blocks_gives(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 5))
    tensors = [rng.normal(size=rng.integers(1, 8, rank)).astype("f") for rank in (1, 2, 2, 3)]
    blocking = Blocking(tensors, size, None, 100)

    @jax.jit
    def times_own_grams(tensors):
        return multiply(blocking, tensors, gram_matrices(blocking, tensors, "highest"), "highest")

    for tensor, result in zip(tensors, jax.device_get(times_own_grams(tensors)), strict=True):
        for corner in itertools.product(*(range(0, side, size) for side in tensor.shape)):
            place = tuple(slice(start, start + size) for start in corner)
            block = expected = np.float64(tensor[place])
            for axis in range(block.ndim):
                unfolded = np.moveaxis(block, axis, 0).reshape(block.shape[axis], -1)
                expected = np.tensordot(expected, unfolded @ unfolded.T, (0, 0))
            np.testing.assert_allclose(result[place], expected, atol=1e-5 * abs(expected).max())
