"""Turns a stored batch of audio into spectrograms that are standardized by bin."""

import dataclasses
import json
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.batch_order import fixed_shuffle
from benchharness.datasets.core.dataset import Location
from benchharness.datasets.core.splits import Batch
from benchharness.datasets.speech.audio import read_samples
from benchharness.datasets.speech.clips import Clips
from benchharness.datasets.speech.front_end import NUM_BINS, log_mel, num_frames
from benchharness.errors import InputError

_FILE_NAME = "bin_statistics.json"
_MEASURED_CLIPS = 256
_FULL_SCALE = 2**15
_MIN_STD = 0.01
"""A bin may never leave the floor, as in audio that was resampled from 8 kHz."""


@dataclasses.dataclass(frozen=True)
class BinStatistics:
    mean: tuple[float, ...] = (0.0,) * NUM_BINS
    std: tuple[float, ...] = (1.0,) * NUM_BINS

    @classmethod
    def load(cls, location: Location, train: Callable[[], Clips]) -> "BinStatistics":
        """A stored trial gets the statistics that it began with."""
        if (kept := location.kept_files.get(_FILE_NAME)) is None:
            return cls._measure(train())
        try:
            stored = json.loads(kept)
            mean, std = np.array([stored["mean"], stored["std"]], float).reshape(2, NUM_BINS)
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise InputError(f"the trial's {_FILE_NAME} is damaged.") from None
        return cls(tuple(mean.tolist()), tuple(std.tolist()))

    @classmethod
    def _measure(cls, clips: Clips) -> "BinStatistics":
        sums = np.zeros((3, NUM_BINS))
        for index in fixed_shuffle(np.arange(min(len(clips), _MEASURED_CLIPS)), len(clips)):
            samples = read_samples(clips.path(index), clips.num_samples[index])
            features = log_mel(samples[None] / _FULL_SCALE)[0]
            sums += [(features**power).sum(0) for power in range(3)]
        mean, mean_square = sums[1:] / sums[0]
        std = np.sqrt(np.maximum(mean_square - mean**2, _MIN_STD**2))
        # Rounded, so that machines whose last bits differ agree.
        return cls(tuple(mean.round(4).tolist()), tuple(std.round(4).tolist()))

    @property
    def files(self) -> Mapping[str, bytes]:
        return {_FILE_NAME: json.dumps(dataclasses.asdict(self)).encode()}

    def prepare(self, batch: Batch) -> Batch:
        """Runs on the device. Frames of padding become 0."""
        audio, lengths = batch["inputs"]["audio"], num_frames(batch["inputs"]["lengths"])
        features = log_mel(jnp.asarray(audio, jnp.float32) / _FULL_SCALE)
        mean, std = np.array([self.mean, self.std], np.float32)
        features = (features - mean) / std
        is_real = jnp.arange(features.shape[1])[:, None] < lengths[:, None, None]
        return batch | {"inputs": {"features": jnp.where(is_real, features, 0), "lengths": lengths}}
