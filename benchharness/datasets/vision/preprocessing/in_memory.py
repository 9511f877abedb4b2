"""Small images that stay in memory as bytes, and become floats on the device."""

import hashlib
import math

import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.batch_order import fixed_shuffle
from benchharness.datasets.core.splits import Arrays, Batch

Labelled = tuple[np.ndarray, np.ndarray]
"""Inputs, and one class for each."""


def scale_pixels(batch: Batch) -> Batch:
    """A dataset's `prepare`: bytes to floats from 0 to 1."""
    return batch | {"inputs": batch["inputs"].astype(jnp.float32) / 255}


def in_canonical_order(examples: Labelled, count: int | None = None) -> Arrays:
    """The first `count` of a shuffle that depends on the examples alone, not on their order.

    TFDS shuffles as it writes. With this order, its folders and the original files agree.
    """
    inputs, labels = examples
    by_content = np.lexsort((labels, _hashes(inputs)))
    order = by_content[fixed_shuffle(np.arange(len(labels))[:count], len(labels))]
    return Arrays(inputs[order], labels[order].astype(np.int32))


def standard_splits(
    train: Labelled, test: Labelled, *, train_share: float, valid_share: float
) -> dict[str, Arrays]:
    """Takes `train` and `valid` from the published training set, as the given shares of it."""
    num_train, num_valid = (round(len(train[1]) * share) for share in (train_share, valid_share))
    kept = in_canonical_order(train, num_train + num_valid).arrays
    return {
        "train": Arrays(kept["inputs"][:num_train], kept["targets"][:num_train]),
        "valid": Arrays(kept["inputs"][num_train:], kept["targets"][num_train:]),
        "test": in_canonical_order(test),
    }


def _hashes(inputs: np.ndarray) -> np.ndarray:
    """Hashes each example: a dot product with fixed random integers, modulo 2^64."""
    num_bytes = inputs.itemsize * math.prod(inputs.shape[1:])
    rows = np.ascontiguousarray(inputs).reshape(-1).view(np.uint8).reshape(len(inputs), num_bytes)
    words = rows.view(f"<u{math.gcd(num_bytes, 4)}")
    factors = np.frombuffer(hashlib.shake_128().digest(8 * words.shape[1]), "<u8")
    return np.einsum("ij,j->i", words, factors)
