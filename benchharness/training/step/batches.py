"""Draws the training batches of a step: on the host from a stream, or inside the compiled step.

Both ways take the examples that `datasets/core/batch_order.py` gives for the seed.
"""

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core import batch_order
from benchharness.datasets.core.splits import Batch
from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.workload.description import Workload


def read_batch(workload: Workload, seed: Tree, number: int, rows: slice = slice(None)) -> Batch:
    """`rows` of the trial's `number`th batch, as stored. A step may take several batches."""
    split, size = workload.train_split, workload.training.batch_size
    indices = batch_order.training_indices(int(seed), number * size, size, len(split))
    seeds = batch_order.example_seeds(int(seed), number * size, size)
    return split.read(indices[rows], seeds[rows])


def read_step(workload: Workload, seed: Tree, step: int) -> Batch:
    """This process's rows of the batches of `step`, stacked on a new first axis."""
    parts = workload.training.batches_per_step
    rows = devices.own_rows(workload.training.batch_size)
    batches = [read_batch(workload, seed, step * parts + i, rows) for i in range(parts)]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *batches)


def gather_step(workload: Workload, arrays: Batch, seed: jax.Array, step: jax.Array) -> Batch:
    """Like `read_step`, for a training split whose `arrays` are on the device."""
    training = workload.training
    sizes = training.examples_per_step, len(workload.train_split)
    indices = batch_order.traced_training_indices(
        seed, step, *sizes, with_loop=not devices.loops_wait_for_host()
    ).reshape(training.batches_per_step, training.batch_size)
    stored = jax.tree.map(lambda array: jnp.take(array, indices, 0, mode="clip"), arrays)
    return jax.lax.with_sharding_constraint(stored, workload.layout.rows(axis=1))


def augmented(workload: Workload, stored: Batch, seed: Tree, step: Tree, part: Tree = 0) -> Batch:
    """Batch `part` of `step`, as the model sees it in training."""
    batch, augment = workload.prepare(stored), workload.dataset.augment
    return augment(batch, key_for(Purpose.AUGMENTATION, seed, step, part)) if augment else batch
