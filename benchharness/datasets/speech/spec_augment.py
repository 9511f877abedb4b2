"""SpecAugment (Park et al. 2019): zeroes random spans of frames and of bins."""

import dataclasses

import jax
import jax.numpy as jnp

from benchharness.datasets.core.splits import Batch


@dataclasses.dataclass(frozen=True)
class SpecAugment:
    time_masks: int
    time_mask_ratio: float
    frequency_masks: int
    frequency_mask_bins: int

    def __call__(self, batch: Batch, key: jax.Array) -> Batch:
        features, lengths = batch["inputs"]["features"], batch["inputs"]["lengths"]
        _, frames, bins = features.shape
        time_key, frequency_key = jax.random.split(key)
        longest, all_bins = lengths * self.time_mask_ratio, jnp.full_like(lengths, bins)
        widest = jnp.minimum(all_bins, self.frequency_mask_bins)
        in_time = _spans(time_key, self.time_masks, longest, lengths, frames)
        in_frequency = _spans(frequency_key, self.frequency_masks, widest, all_bins, bins)
        masked = jnp.where(in_time[:, :, None] | in_frequency[:, None, :], 0, features)
        return batch | {"inputs": batch["inputs"] | {"features": masked}}


def _spans(
    key: jax.Array, count: int, bound_B: jax.Array, extent_B: jax.Array, size: int
) -> jax.Array:
    """Marks `count` spans of `size` places, each narrower than `bound` and within `extent`."""
    for_width, for_start = jax.random.uniform(key, (2, count, len(extent_B)))
    widths = jnp.floor(for_width * bound_B)
    starts = jnp.floor(for_start * (extent_B - widths + 1))
    offsets = jnp.arange(size) - starts[..., None]
    return ((offsets >= 0) & (offsets < widths[..., None])).any(0)
