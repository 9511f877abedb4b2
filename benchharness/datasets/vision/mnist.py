"""MNIST, Fashion-MNIST and MNIST for autoencoders, from the original IDX files or from TFDS."""

from pathlib import Path

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS
from benchharness.datasets.core.splits import Batch
from benchharness.datasets.tfds.classification import load_train_and_test
from benchharness.datasets.vision.idx import find_idx, read_idx
from benchharness.datasets.vision.preprocessing.in_memory import (
    Labelled,
    scale_pixels,
    standard_splits,
)
from benchharness.errors import InputError
from benchharness.registry import datasets

SPEC = DataSpec(input_shape=(28, 28, 1), output_shape=(10,))
AUTOENCODER_SPEC = DataSpec(input_shape=(28, 28, 1), output_shape=(784,), target_kind="binary")
KNOWN_SPECS["mnist"] = KNOWN_SPECS["fashion_mnist"] = lambda: SPEC
KNOWN_SPECS["mnist_autoencoder"] = lambda: AUTOENCODER_SPEC

_EXPECTED = "a folder with train-images-idx3-ubyte.gz and the three other IDX files, or a TFDS one"
_TORCHVISION_FOLDERS = {"mnist": "MNIST/raw", "fashion_mnist": "FashionMNIST/raw"}


@datasets.register("mnist")
def mnist(location: Location) -> Dataset:
    """Handwritten digits of 28x28, split 50,000 / 10,000 / 10,000."""
    return _load(location, "mnist", train_share=50 / 60, valid_share=10 / 60)


@datasets.register("fashion_mnist")
def fashion_mnist(location: Location) -> Dataset:
    """Clothes of 28x28 in ten classes, split 45,000 / 5,000 / 10,000."""
    return _load(location, "fashion_mnist", train_share=45 / 60, valid_share=5 / 60)


@datasets.register(
    "mnist_autoencoder",
    suggests={"loss": "sigmoid_binary_cross_entropy", "metrics": "binary_autoencoder_metrics"},
)
def mnist_autoencoder(location: Location) -> Dataset:
    """The splits of `mnist`. Targets are the 784 pixels, from 0 to 1."""
    return Dataset(AUTOENCODER_SPEC, mnist(location).splits, _pixels_as_targets)


def _load(location: Location, name: str, **shares: float) -> Dataset:
    if folder := _idx_folder(location, name):
        train, test = _read_pair(folder, "train"), _read_pair(folder, "t10k")
    else:
        train, test = load_train_and_test(location, name, _EXPECTED)
    for images, labels in (train, test):
        if images.shape[1:] != SPEC.input_shape or labels.max() >= SPEC.num_outputs:
            raise InputError(
                f"{location.data_dir} does not hold {name}: its images have the shape "
                f"{images.shape[1:]}, and its labels go up to {labels.max()}."
            )
    return Dataset(SPEC, standard_splits(train, test, **shares), scale_pixels)


def _idx_folder(location: Location, name: str) -> Path | None:
    if location.data_dir is None:
        return None
    folders = (location.data_dir / inner for inner in ("", name, "raw", _TORCHVISION_FOLDERS[name]))
    return next((folder for folder in folders if find_idx(folder, "train-images")), None)


def _read_pair(folder: Path, split: str) -> Labelled:
    arrays = []
    for stem, rank in ((f"{split}-images", 3), (f"{split}-labels", 1)):
        path = find_idx(folder, stem)
        if path is None:
            raise InputError(f"{folder} lacks {stem}-idx{rank}-ubyte, gzipped or not.")
        arrays.append(read_idx(path, rank))
    images, labels = arrays
    if len(images) != len(labels):
        raise InputError(f"{folder} has {len(images)} {split} images, but {len(labels)} labels.")
    return images[..., None], labels


def _pixels_as_targets(batch: Batch) -> Batch:
    images = scale_pixels(batch)["inputs"]
    return batch | {"inputs": images, "targets": images.reshape(len(images), -1)}
