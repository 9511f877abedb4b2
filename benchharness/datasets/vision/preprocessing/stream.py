"""Streams photographs: threads decode and crop to bytes, and the device does the rest."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec
from benchharness.datasets.core.splits import Batch, Split
from benchharness.datasets.vision.preprocessing import crops
from benchharness.datasets.vision.preprocessing.decoding import in_mode, opened
from benchharness.datasets.vision.preprocessing.mixing import mixing, randomly_mirrored
from benchharness.datasets.vision.preprocessing.partial_jpeg import baseline_jpeg
from benchharness.datasets.vision.preprocessing.randaugment import randaugment
from benchharness.hyperparameters.bounds import (
    Check,
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveInt,
)

Range = Annotated[tuple[float, float], Check("two values, the lower first", lambda v: v[0] < v[1])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """The hparams that every dataset of photographs has. See docs/how-to/imagenet.md."""

    image_size: PositiveInt = 224
    eval_image_size: PositiveInt | None = None
    eval_crop: Literal["center_crop", "resize_crop"] = "center_crop"
    eval_crop_padding: Count = 32
    min_crop_area: Fraction = 0.08
    flip_probability: Fraction = 0.5
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    pixel_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    pixel_std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    pixel_range: Range | None = None
    randaug_num_layers: Count = 0
    randaug_magnitude: NonNegative = 10.0
    use_mixup: bool = False
    alpha: Positive = 0.2
    use_cutmix: bool = False


class EncodedImages(Protocol):
    """Labelled image files, in folders or in records. Must be thread-safe."""

    def __len__(self) -> int: ...

    def encoded(self, index: int) -> tuple[bytes, int]:
        """A file's content, and its class."""

    def describe(self, index: int) -> str:
        """The image's location, for error messages."""

    def fingerprint(self) -> str: ...


class ImageStream(Split):
    """With `upright`, a camera's EXIF rotation is applied. ImageNet's convention ignores it."""

    def __init__(self, images: EncodedImages, options: ImageOptions, upright: bool = False) -> None:
        self.images, self._options, self._upright = images, options, upright
        self._eval_size = options.eval_image_size or options.image_size

    def __len__(self) -> int:
        return len(self.images)

    def fingerprint(self) -> str:
        return self.images.fingerprint()

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        size = self._eval_size if seeds is None else self._options.image_size
        inputs = np.empty((len(indices), size, size, 3), np.uint8)
        targets = np.empty(len(indices), np.int32)
        for row, index in enumerate(indices.tolist()):
            content, targets[row] = self.images.encoded(index)
            name = self.images.describe(index)
            if seeds is None:
                inputs[row] = self._evaluation_view(content, name)
            else:
                rng = np.random.default_rng(seeds[row])
                inputs[row] = self._training_view(content, name, rng)
        return {"inputs": inputs, "targets": targets}

    def _evaluation_view(self, content: bytes, name: str) -> np.ndarray:
        options = self._options
        find_box = crops.center_box if options.eval_crop == "center_crop" else crops.squashed_box
        with opened(content, name, self._upright, options.pixel_range) as image:
            box = find_box(*image.size, self._eval_size, options.eval_crop_padding)
            return crops.resample(image, box, self._eval_size, options.interpolation)

    def _training_view(self, content: bytes, name: str, rng: np.random.Generator) -> np.ndarray:
        options = self._options
        crop = self._random_crop(content, name, rng)
        pixels = crops.resample_simd(crop, options.image_size, options.interpolation)
        return randaugment(pixels, options.randaug_num_layers, options.randaug_magnitude, rng)

    def _random_crop(self, content: bytes, name: str, rng: np.random.Generator) -> np.ndarray:
        jpeg = baseline_jpeg(content)
        if jpeg and not (self._upright and jpeg.has_exif):
            left, top, right, bottom = map(int, self._training_box(jpeg.width, jpeg.height, rng))
            if (rows := jpeg.top_rows(bottom)) is not None:
                return rows[top:bottom, left:right]
        with opened(content, name, self._upright, self._options.pixel_range) as image:
            return np.asarray(in_mode(image.crop(self._training_box(*image.size, rng)), "RGB"))

    def _training_box(self, width: int, height: int, rng: np.random.Generator) -> crops.Box:
        options = self._options
        box = crops.random_box(width, height, options.min_crop_area, rng)
        return box or crops.center_box(width, height, options.image_size, options.eval_crop_padding)


def image_spec(options: ImageOptions, num_classes: int) -> DataSpec:
    size = options.image_size
    return DataSpec(input_shape=(size, size, 3), output_shape=(num_classes,))


def image_dataset(
    splits: Mapping[str, Split], num_classes: int, options: ImageOptions, origin: str = ""
) -> Dataset:
    """Adds normalization, flips and mixing, which run on the device, to streamed images."""
    mean, std = (255 * np.array(v, np.float32) for v in (options.pixel_mean, options.pixel_std))

    def normalize(batch: Batch) -> Batch:
        return batch | {"inputs": (batch["inputs"].astype(jnp.float32) - mean) / std}

    mixup_alpha = options.alpha if options.use_mixup else None
    mix = mixing(num_classes, mixup_alpha=mixup_alpha, cutmix=options.use_cutmix)

    def augment(batch: Batch, key: jax.Array) -> Batch:
        flip_key, mix_key = jax.random.split(key)
        return mix(randomly_mirrored(batch, options.flip_probability, flip_key), mix_key)

    return Dataset(image_spec(options, num_classes), splits, normalize, augment, origin)
