"""Constant data, for timing a model or trying a config."""

import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.splits import Arrays, Batch
from benchharness.hyperparameters.bounds import Count, PositiveInt, Sizes
from benchharness.registry import datasets


@datasets.register("fake")
def fake(
    location: Location,
    *,
    input_shape: Sizes = (28, 28, 1),
    output_shape: tuple[PositiveInt] = (10,),
    train_size: PositiveInt = 1024,
    valid_size: Count = 256,
    test_size: Count = 256,
) -> Dataset:
    """All-ones inputs of class 0."""

    def fill(batch: Batch) -> Batch:
        """Only one number an example is stored, so that any shape and size fits."""
        ones = batch["inputs"].reshape(-1, *[1] * len(input_shape))
        return batch | {"inputs": jnp.broadcast_to(ones, (len(ones), *input_shape))}

    sizes = {"train": train_size, "valid": valid_size, "test": test_size}
    splits = {
        name: Arrays(np.ones(size, np.float32), np.zeros(size, np.int32))
        for name, size in sizes.items()
    }
    return Dataset(DataSpec(input_shape=input_shape, output_shape=output_shape), splits, fill)
