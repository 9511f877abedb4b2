"""Any classification set that TFDS has prepared."""

import math
import zlib
from typing import Any

import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.split_names import EITHER_HELD_OUT, describe_origin, split_words
from benchharness.datasets.core.splits import Records, Split, hold_out_tenths
from benchharness.datasets.tfds.folder import Feature, TfdsFolder, open_tfds
from benchharness.datasets.tfds.tf_example import one_image, one_label, read_example
from benchharness.datasets.vision.preprocessing.decoding import decode_pixels
from benchharness.datasets.vision.preprocessing.in_memory import (
    Labelled,
    in_canonical_order,
    scale_pixels,
)
from benchharness.datasets.vision.preprocessing.stream import (
    ImageOptions,
    ImageStream,
    image_dataset,
)
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.registry import datasets

MAX_BYTES_IN_MEMORY = 2**29

_SPLIT_NAMES = {
    "train": ("train",),
    "valid": ("validation", "valid", "val", "dev"),
    "test": ("test",),
}


@datasets.register("tfds")
def tfds(location: Location, *, tfds_name: str, image_size: PositiveInt | None = None) -> Dataset:
    """The TFDS set NAME[/CONFIG][:VERSION], which has one image or tensor and one class label.

    Images of one size are only scaled to [0, 1]. Those of many sizes, or any if `image_size` is
    set, are cropped and normalized as ImageNet's are.
    """
    sources = _labelled_splits(open_tfds(location, tfds_name))
    origin = describe_origin({s: source.paths for s, source in sources.items()}, ["valid", "test"])
    first = next(iter(sources.values()))
    is_image, shape = first.input.kind == "image", first.input.shape or (1,)
    splits: dict[str, Split]
    if is_image and (image_size or -1 in shape):
        options = ImageOptions(image_size=image_size or ImageOptions.image_size)
        splits = {split: ImageStream(source, options) for split, source in sources.items()}
        return image_dataset(hold_out_tenths(splits), first.num_classes, options, origin)
    if image_size or -1 in shape:
        raise InputError(
            f"the inputs of {tfds_name} are tensors of shape {shape}. They must all have one "
            "shape, and image_size cannot resize them."
        )
    example_bytes = math.prod(shape) * np.dtype(np.uint8 if is_image else np.float32).itemsize
    if example_bytes * sum(map(len, sources.values())) <= MAX_BYTES_IN_MEMORY:
        splits = {split: in_canonical_order(source.load()) for split, source in sources.items()}
    else:
        splits = {split: Records(source) for split, source in sources.items()}
    spec = DataSpec(input_shape=shape, output_shape=(first.num_classes,))
    return Dataset(spec, hold_out_tenths(splits), scale_pixels if is_image else None, origin=origin)


class ClassificationRecords:
    """A source of (input, label). An image stays bytes; any other input becomes float32."""

    def __init__(self, folder: TfdsFolder, split: str) -> None:
        self._keys = (
            _feature_key(folder, 0, ("image", "tensor")),
            _feature_key(folder, 1, ("classLabel",)),
        )
        self.input = folder.features[self._keys[0]]
        self.num_classes = folder.features[self._keys[1]].num_classes
        if not 0 < self.num_classes < 2**31:
            raise InputError(f"{folder.path} declares {self.num_classes} classes.")
        self.shards = folder.records(split)
        self.paths = self.shards.paths
        self.describe, self.fingerprint = self.shards.describe, self.shards.fingerprint

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int32]:
        if self.input.kind == "image":
            content, label = self.encoded(index)
            pixels = decode_pixels(content, self.input.shape, self.describe(index))
            return pixels, np.int32(label)
        values, labels = read_example(self.shards, index, self._keys)
        label = self._label(labels, index)
        try:
            return _tensor(values, self.input), np.int32(label)
        except (ValueError, TypeError, IndexError, OverflowError, zlib.error) as error:
            raise InputError(f"cannot read {self.describe(index)}: {error}") from None

    def encoded(self, index: int) -> tuple[bytes, int]:
        """An image's file, and its label."""
        images, labels = read_example(self.shards, index, self._keys)
        return one_image(images, self.describe(index)), self._label(labels, index)

    def is_labelled(self) -> bool:
        """TFDS gives the label -1 to test sets whose labels are not published."""
        return len(self) > 0 and list(read_example(self.shards, 0, self._keys)[1]) != [-1]

    def load(self) -> Labelled:
        """Every example, in memory."""
        if not len(self):
            raise InputError(f"the TFDS split in {self.shards.paths} is empty.")
        inputs, labels = zip(*(self[index] for index in range(len(self))), strict=True)
        return np.stack(inputs), np.stack(labels)

    def _label(self, labels: Any, index: int) -> int:
        return one_label(labels, range(self.num_classes), self.describe(index))


def load_train_and_test(location: Location, name: str, expected: str) -> tuple[Labelled, Labelled]:
    """Both splits of a small TFDS dataset, in memory."""
    folder = open_tfds(location, name, expected)
    train, test = (ClassificationRecords(folder, split).load() for split in ("train", "test"))
    return train, test


def _labelled_splits(folder: TfdsFolder) -> dict[str, ClassificationRecords]:
    sources = {}
    for split, name in _split_names(folder.split_names).items():
        if (source := ClassificationRecords(folder, name)).is_labelled():
            sources[split] = source
    if not sources:
        raise InputError(
            f"{folder.path} has no labelled split named train, validation or test. "
            f"Its splits are {', '.join(folder.split_names)}."
        )
    return sources


def _split_names(names: list[str]) -> dict[str, str]:
    """The TFDS name of each split: the usual one, or else the only variant, such as `train_v2`."""
    found: dict[str, str] = {}
    for split, usual in _SPLIT_NAMES.items():
        exact = [name for name in usual if name in names][:1]
        unused = [name for name in names if name not in found.values()]
        words = [split] if split == "train" else [split, *EITHER_HELD_OUT]
        variants = ([name for name in unused if split_words(name) == {word}] for word in words)
        if only := next((group for group in (exact, *variants) if len(group) == 1), None):
            found[split] = only[0]
    return found


def _feature_key(folder: TfdsFolder, position: int, kinds: tuple[str, ...]) -> str:
    """The supervised key at `position`, or else the only feature of the first of `kinds`."""
    candidates = {
        key: feature.kind
        for key, feature in folder.features.items()
        if feature.kind in kinds and feature.dtype not in ("string", "object", "str")
    }
    for key in folder.supervised_keys[position : position + 1]:
        if key in candidates:
            return key
    for kind in kinds:
        keys = [key for key in candidates if candidates[key] == kind]
        if len(keys) == 1:
            return keys[0]
        if usual := {"image", "label"}.intersection(keys):
            return min(usual)
    found = ", ".join(f"{key} ({feature.kind})" for key, feature in folder.features.items())
    raise InputError(
        f"{folder.path} is not a classification set with one image or tensor and one class label. "
        f"Its features are {found}."
    )


def _tensor(values: Any, feature: Feature) -> np.ndarray:
    if feature.encoding == "zlib":
        size = math.prod(feature.shape) * np.dtype(feature.dtype).itemsize
        inflater = zlib.decompressobj()
        values = [inflater.decompress(values[0], max(size, 0) + 1)]
        if not inflater.eof:
            raise ValueError(f"it does not unpack to the {size} bytes of its shape")
    if feature.encoding != "none":
        values = np.frombuffer(values[0], feature.dtype)
    return np.array(values, np.float32).reshape(feature.shape or (1,))
