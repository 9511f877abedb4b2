"""Streams photographs: threads decode and crop to bytes, and the device normalizes and mixes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import jax.numpy as jnp
import numpy as np

from benchharness.datasets.dataset import Dataset, DataSpec
from benchharness.datasets.image_crops import center_box, random_box, resample, squashed_box
from benchharness.datasets.image_decoding import opened
from benchharness.datasets.image_options import ImageOptions
from benchharness.datasets.mixing import mixing
from benchharness.datasets.randaugment import randaugment
from benchharness.datasets.splits import Batch, Split

if TYPE_CHECKING:
    from PIL.Image import Image


class EncodedImages(Protocol):
    """Labelled image files, wherever they are kept. Threads read them at the same time."""

    def __len__(self) -> int: ...

    def encoded(self, index: int) -> tuple[bytes, int]:
        """A file's content, and its class."""

    def describe(self, index: int) -> str:
        """Where the user finds it."""

    def fingerprint(self) -> str: ...


class ImageStream(Split):
    """With `upright`, a camera's EXIF rotation is applied. ImageNet's convention ignores it."""

    def __init__(self, images: EncodedImages, options: ImageOptions, upright: bool = False) -> None:
        self._images, self._options, self._upright = images, options, upright
        self._eval_size = options.eval_image_size or options.image_size

    def __len__(self) -> int:
        return len(self._images)

    def fingerprint(self) -> str:
        return self._images.fingerprint()

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        from PIL import ImageOps

        size = self._eval_size if seeds is None else self._options.image_size
        inputs = np.empty((len(indices), size, size, 3), np.uint8)
        targets = np.empty(len(indices), np.int32)
        for row, index in enumerate(indices.tolist()):
            content, targets[row] = self._images.encoded(index)
            with opened(content, self._images.describe(index)) as image:
                if self._upright:
                    ImageOps.exif_transpose(image, in_place=True)
                if seeds is None:
                    view = self._evaluation_view(image)
                else:
                    view = self._training_view(image, np.random.default_rng(seeds[row]))
                inputs[row] = np.asarray(view)
        return {"inputs": inputs, "targets": targets}

    def _evaluation_view(self, image: "Image") -> "Image":
        options = self._options
        find_box = center_box if options.eval_crop == "center_crop" else squashed_box
        box = find_box(*image.size, self._eval_size, options.eval_crop_padding)
        return resample(image, box, self._eval_size, options.interpolation)

    def _training_view(self, image: "Image", rng: np.random.Generator) -> "Image":
        from PIL.Image import Transpose

        options = self._options
        box = random_box(*image.size, options.min_crop_area, rng)
        box = box or center_box(*image.size, options.image_size, options.eval_crop_padding)
        image = resample(image, box, options.image_size, options.interpolation)
        if rng.random() < options.flip_probability:
            image = image.transpose(Transpose.FLIP_LEFT_RIGHT)
        return randaugment(image, options.randaug_num_layers, options.randaug_magnitude, rng)


def image_spec(options: ImageOptions, num_classes: int) -> DataSpec:
    size = options.image_size
    return DataSpec(input_shape=(size, size, 3), output_shape=(num_classes,))


def image_dataset(splits: Mapping[str, Split], num_classes: int, options: ImageOptions) -> Dataset:
    """Adds the device's share of the work to splits that are `ImageStream`s, or parts of them."""
    mean, std = (255 * np.array(v, np.float32) for v in (options.pixel_mean, options.pixel_std))

    def normalize(batch: Batch) -> Batch:
        return batch | {"inputs": (batch["inputs"].astype(jnp.float32) - mean) / std}

    mixup_alpha = options.alpha if options.use_mixup else None
    augment = mixing(num_classes, mixup_alpha=mixup_alpha, cutmix=options.use_cutmix)
    return Dataset(image_spec(options, num_classes), splits, normalize, augment)
