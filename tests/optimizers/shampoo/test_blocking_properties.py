import math

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from benchharness.optimizers.shampoo.blocking import Blocking, merged_shape

SHAPES = st.lists(st.integers(1, 7), max_size=3).map(tuple)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 300), max_size=6).map(tuple), st.integers(1, 5000))
def test_merging_keeps_the_size_and_makes_no_new_axis_beyond_the_limit(shape, limit):
    merged = merged_shape(shape, limit)
    assert math.prod(merged) == math.prod(shape)
    assert all(side <= limit or side in shape for side in merged)


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(st.lists(SHAPES, min_size=2, max_size=3), st.integers(1, 5), st.none() | st.integers(1, 20))
def test_each_entry_is_visited_once_an_axis_and_returns_to_its_place(shapes, size, merge_limit):
    tensors = [np.arange(math.prod(shape), dtype="f").reshape(shape) for shape in shapes]
    blocking = Blocking(tensors, size, merge_limit, max_side=6)

    @jax.jit
    def doubled_along_each_axis(tensors):
        factors = blocking.measure(tensors, lambda blocks, axis: np.zeros(len(blocks)))
        return blocking.transform(tensors, factors, lambda blocks, factors, axis: 2 * blocks)

    assert all(kind.size <= size for kind in blocking.counts)
    for tensor, result in zip(tensors, doubled_along_each_axis(tensors), strict=True):
        rank = len(merged_shape(tensor.shape, merge_limit) if merge_limit else tensor.shape)
        is_blocked = tensor.ndim and max(tensor.shape) <= 6
        np.testing.assert_array_equal(result, tensor * 2**rank if is_blocked else tensor)
