"""CIFAR-10 and CIFAR-100, from the original binary files or from TFDS."""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS
from benchharness.datasets.core.splits import Batch
from benchharness.datasets.tfds.classification import load_train_and_test
from benchharness.datasets.vision.preprocessing.in_memory import (
    Labelled,
    scale_pixels,
    standard_splits,
)
from benchharness.datasets.vision.preprocessing.mixing import mixing, randomly_mirrored
from benchharness.errors import InputError
from benchharness.formats.files import reading
from benchharness.hyperparameters.bounds import Count, Fraction, Positive
from benchharness.registry import datasets

_SIDE = 32


@dataclasses.dataclass(frozen=True)
class _Cifar:
    name: str
    num_classes: int
    folder: str
    train_files: tuple[str, ...]
    test_file: str
    label_bytes: int
    """CIFAR-100 has a coarse label before the fine one."""
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def load(
        self,
        location: Location,
        *,
        flip_probability: Fraction = 0.5,
        crop_num_pixels: Count = 4,
        use_mixup: bool = False,
        alpha: Positive = 1.0,
    ) -> Dataset:
        """Colour images of 32x32, standardized by channel, split 45,000 / 5,000 / 10,000.

        Training shifts each by up to `crop_num_pixels`, mirrors it, and may apply mixup.
        """
        mix = mixing(self.num_classes, mixup_alpha=alpha if use_mixup else None)

        def augment(batch: Batch, key: jax.Array) -> Batch:
            shift_key, flip_key, mix_key = jax.random.split(key, 3)
            images = _randomly_shifted(batch["inputs"], crop_num_pixels, shift_key)
            batch = randomly_mirrored(batch | {"inputs": images}, flip_probability, flip_key)
            return mix(batch, mix_key)

        splits = standard_splits(*self._read(location), train_share=0.9, valid_share=0.1)
        return Dataset(self.spec(), splits, self._standardize, augment)

    def spec(self, **hparams: object) -> DataSpec:
        return DataSpec(input_shape=(_SIDE, _SIDE, 3), output_shape=(self.num_classes,))

    def _standardize(self, batch: Batch) -> Batch:
        pixels = scale_pixels(batch)["inputs"]
        return batch | {"inputs": (pixels - jnp.array(self.mean)) / jnp.array(self.deviation)}

    def _read(self, location: Location) -> tuple[Labelled, Labelled]:
        root = location.data_dir
        for folder in (root / self.folder, root) if root else ():
            if any((folder / name).is_file() for name in (*self.train_files, self.test_file)):
                train = self._read_files(folder, *self.train_files)
                return train, self._read_files(folder, self.test_file)
        expected = (
            f"the unpacked binary version, with {self.test_file}, or a TFDS folder (the Python "
            "version is pickled, and is not read)"
        )
        return load_train_and_test(location, self.name, expected)

    def _read_files(self, folder: Path, *names: str) -> Labelled:
        records = np.concatenate([self._records(folder / name) for name in names])
        planes = records[:, self.label_bytes :].reshape(-1, 3, _SIDE, _SIDE)
        return planes.transpose(0, 2, 3, 1), records[:, self.label_bytes - 1]

    def _records(self, path: Path) -> np.ndarray:
        width = self.label_bytes + 3 * _SIDE**2
        with reading(path):
            size = path.stat().st_size
            if size % width or not 0 < size <= 50_000 * width:
                raise InputError(
                    f"{path} is damaged, or not of {self.name}: its {size:,} bytes are not up to "
                    f"50,000 records of {width:,}."
                )
            records = np.fromfile(path, np.uint8).reshape(-1, width)
        if (wrong := records[:, self.label_bytes - 1] >= self.num_classes).any():
            raise InputError(f"record {wrong.argmax()} of {path} has no label of {self.name}.")
        return records


def _randomly_shifted(images: jax.Array, max_shift: int, key: jax.Array) -> jax.Array:
    """A crop of each image padded with zeros, which after standardizing are the mean colour."""
    margins, num_offsets = (max_shift, max_shift), 2 * max_shift + 1
    padded = jnp.pad(images, ((0, 0), margins, margins, (0, 0)))
    corners = jax.random.randint(key, (len(images), 3), 0, jnp.array([num_offsets, num_offsets, 1]))
    crop = functools.partial(jax.lax.dynamic_slice, slice_sizes=images.shape[1:])
    return jax.vmap(crop)(padded, corners)


for _cifar in (
    _Cifar(
        name="cifar10",
        num_classes=10,
        folder="cifar-10-batches-bin",
        train_files=tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
        test_file="test_batch.bin",
        label_bytes=1,
        mean=(0.4914, 0.4822, 0.4465),
        deviation=(0.2470, 0.2435, 0.2616),
    ),
    _Cifar(
        name="cifar100",
        num_classes=100,
        folder="cifar-100-binary",
        train_files=("train.bin",),
        test_file="test.bin",
        label_bytes=2,
        mean=(0.5071, 0.4865, 0.4409),
        deviation=(0.2673, 0.2564, 0.2762),
    ),
):
    datasets.register(_cifar.name)(_cifar.load)
    KNOWN_SPECS[_cifar.name] = _cifar.spec
