"""Generated data, which needs no files."""

import jax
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
        """Only one number is stored for each example, so that any shape fits in memory."""
        ones = batch["inputs"].reshape(-1, *[1] * len(input_shape))
        return batch | {"inputs": jnp.broadcast_to(ones, (len(ones), *input_shape))}

    sizes = {"train": train_size, "valid": valid_size, "test": test_size}
    splits = {
        name: Arrays(np.ones(size, np.float32), np.zeros(size, np.int32))
        for name, size in sizes.items()
    }
    return Dataset(DataSpec(input_shape=input_shape, output_shape=output_shape), splits, fill)


@datasets.register(
    "nqm_noise", suggests={"loss": "mean_squared_error", "metrics": "regression_metrics"}
)
def nqm_noise(
    location: Location, *, input_shape: tuple[PositiveInt] = (100,), train_size: PositiveInt = 1024
) -> Dataset:
    """Standard normal inputs in training, and zeros in evaluation, which gives the exact loss."""

    def zeros(batch: Batch) -> Batch:
        blank = jnp.zeros((len(batch["targets"]), *input_shape))
        return {"inputs": blank, "targets": blank}

    def draw(batch: Batch, key: jax.Array) -> Batch:
        return batch | {"inputs": jax.random.normal(key, batch["inputs"].shape)}

    sizes = {"train": train_size, "valid": 1, "test": 1}
    splits = {name: Arrays(*np.zeros((2, size), np.float32)) for name, size in sizes.items()}
    spec = DataSpec(input_shape=input_shape, output_shape=input_shape, target_kind="values")
    return Dataset(spec, splits, zeros, draw)
