"""ImageNet (ILSVRC 2012), as a TFDS folder, classic TFRecords or folders of synsets."""

import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS
from benchharness.datasets.core.split_names import describe_origin
from benchharness.datasets.tfds.classification import ClassificationRecords
from benchharness.datasets.tfds.folder import find_tfds
from benchharness.datasets.tfds.record_files import TFRecordShards
from benchharness.datasets.tfds.tf_example import one_image, one_label, read_example
from benchharness.datasets.vision.image_folder import ClassFolders, split_folders
from benchharness.datasets.vision.preprocessing.stream import (
    ImageOptions,
    ImageStream,
    image_dataset,
    image_spec,
)
from benchharness.errors import InputError
from benchharness.registry import datasets
from benchharness.registry.signature import with_hparams_of

NUM_CLASSES = 1000
KNOWN_SPECS["imagenet"] = lambda **hparams: image_spec(ImageOptions(**hparams), NUM_CLASSES)

_PUBLISHED_SPLITS = {"train": "train", "valid": "validation"}
_EXPECTED = (
    "a TFDS folder with imagenet2012, a folder of TFRecords such as train-00000-of-01024, or one "
    "with train/SYNSET/ and val/SYNSET/. ImageNet's licence rules out --download"
)

Sources = Mapping[str, "ClassificationRecords | _ClassicRecords | ClassFolders"]


@datasets.register("imagenet", suggests={"metrics": "top5_classification_metrics"})
@with_hparams_of(ImageOptions)
def imagenet(location: Location, **hparams: Any) -> Dataset:
    """1,281,167 training and 50,000 validation photographs in 1,000 classes, or a part of them."""
    options = ImageOptions(**hparams)
    root = location.existing("imagenet", _EXPECTED)
    sources = _from_tfds(root) or _from_classic_records(root) or _from_folders(root)
    if not sources:
        raise InputError(f"{root} does not hold ImageNet. data_dir must be {_EXPECTED}.")
    splits = {split: ImageStream(images, options) for split, images in sources.items()}
    files = {
        split: s.root if isinstance(s, ClassFolders) else s.paths for split, s in sources.items()
    }
    return image_dataset(splits, NUM_CLASSES, options, describe_origin(files))


def synsets() -> list[str]:
    """The names of the classes, in the order of their labels. TFDS ships the list."""
    package = Path(getattr(importlib.util.find_spec("tensorflow_datasets"), "origin", "")).parent
    return sorted((package / "datasets" / "imagenet2012" / "labels.txt").read_text().split())


def _from_tfds(root: Path) -> Sources:
    folder = find_tfds(root, "imagenet2012")
    return {
        split: ClassificationRecords(folder, name)
        for split, name in _PUBLISHED_SPLITS.items()
        if folder and name in folder.split_names
    }


def _from_classic_records(root: Path) -> Sources:
    shards = {split: _classic_shards(root, name) for split, name in _PUBLISHED_SPLITS.items()}
    return {split: _ClassicRecords(paths) for split, paths in shards.items() if paths}


def _from_folders(root: Path) -> Sources:
    return {
        split: ClassFolders(folder, synsets(), "ImageNet's synsets (see the dataset image_folder)")
        for split, folder in split_folders(root).items()
        if split in _PUBLISHED_SPLITS
    }


def _classic_shards(root: Path, name: str) -> list[Path]:
    pattern = re.compile(rf"{name}-(\d+)-of-(\d+)(\.tfrecords?)?")
    for folder in (root, root / name):
        matches = [m for path in folder.glob(f"{name}-*") if (m := pattern.fullmatch(path.name))]
        if not matches:
            continue
        numbers, total = sorted(int(match[1]) for match in matches), int(matches[0][2])
        if len(numbers) != total or numbers != list(range(total)):
            raise InputError(
                f"{folder} has {len(numbers)} {name} shards, but their names count {total}, "
                "from 0. Copy the missing ones, and remove any of another set."
            )
        return sorted(folder / match[0] for match in matches)
    return []


class _ClassicRecords(TFRecordShards):
    """As written by TensorFlow's Inception scripts, which keep label 0 for a background class."""

    def encoded(self, index: int) -> tuple[bytes, int]:
        images, labels = read_example(self, index, ("image/encoded", "image/class/label"))
        record = self.describe(index)
        return one_image(images, record), one_label(labels, range(1, NUM_CLASSES + 1), record) - 1
