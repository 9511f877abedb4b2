"""Reads a TFDS split as inputs and class labels."""

import math
import zlib
from typing import Any

import numpy as np

from benchharness.datasets.images.arrays import Labelled
from benchharness.datasets.images.decoding import decode_pixels
from benchharness.datasets.tfds.folder import Feature, TfdsFolder
from benchharness.datasets.tfds.tf_example import one_file, one_label, read_example
from benchharness.errors import InputError


class ClassificationRecords:
    """A source of (input, label). An image stays bytes; any other input becomes float32."""

    def __init__(self, folder: TfdsFolder, split: str) -> None:
        self._keys = (_key(folder, 0, ("image", "tensor")), _key(folder, 1, ("classLabel",)))
        self.input = folder.features[self._keys[0]]
        self.num_classes = folder.features[self._keys[1]].num_classes
        if not 0 < self.num_classes < 2**31:
            raise InputError(f"{folder.path} declares {self.num_classes} classes.")
        self.shards = folder.records(split)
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
        return one_file(images, self.describe(index)), self._label(labels, index)

    def is_labelled(self) -> bool:
        """TFDS gives the label -1 to the test sets whose answers are secret."""
        return len(self) > 0 and list(read_example(self.shards, 0, self._keys)[1]) != [-1]

    def load(self) -> Labelled:
        """Every example, in memory."""
        if not len(self):
            raise InputError(f"the TFDS split in {self.shards.paths} is empty.")
        inputs, labels = zip(*(self[index] for index in range(len(self))), strict=True)
        return np.stack(inputs), np.stack(labels)

    def _label(self, labels: Any, index: int) -> int:
        return one_label(labels, range(self.num_classes), self.describe(index))


def _key(folder: TfdsFolder, position: int, kinds: tuple[str, ...]) -> str:
    """The supervised key at `position`, or else the only feature of the first of `kinds`."""
    fitting = {
        key: feature.kind
        for key, feature in folder.features.items()
        if feature.kind in kinds and feature.dtype not in ("string", "object", "str")
    }
    for key in folder.supervised_keys[position : position + 1]:
        if key in fitting:
            return key
    for kind in kinds:
        keys = [key for key in fitting if fitting[key] == kind]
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
    if feature.encoding != "none":
        content = values[0]
        if feature.encoding == "zlib":
            content = _inflated(
                content, math.prod(feature.shape) * np.dtype(feature.dtype).itemsize
            )
        values = np.frombuffer(content, feature.dtype)
    return np.array(values, np.float32).reshape(feature.shape or (1,))


def _inflated(packed: bytes, size: int) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(packed, max(size, 0) + 1)
    if not inflater.eof:
        raise ValueError(f"it does not unpack to the {size} bytes of its shape")
    return content
