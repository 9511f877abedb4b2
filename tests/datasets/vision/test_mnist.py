import gzip
import struct
import subprocess
import sys

import numpy as np
import pytest

from benchharness.datasets.vision.idx import read_idx
from benchharness.datasets.vision.preprocessing.in_memory import in_canonical_order
from benchharness.errors import InputError
from tests.datasets import written_data as data


def examples(count, seed):
    rng = np.random.default_rng(seed)
    return rng.integers(256, size=(count, 28, 28), dtype=np.uint8), np.arange(
        count, dtype="u1"
    ) % 10


@pytest.fixture
def folder(tmp_path):
    return data.write_idx_folder(tmp_path / "plain", examples(120, 0), examples(20, 1))


def pairs(images, labels):
    return {(image.tobytes(), int(label)) for image, label in zip(images, labels, strict=True)}


def test_splits_divide_the_examples_and_keep_their_labels(folder):
    splits = data.load("mnist", folder).splits
    assert [len(split) for split in splits.values()] == [100, 20, 20]
    train, valid, test = (pairs(*split.arrays.values()) for split in splits.values())
    assert train | valid == pairs(*examples(120, 0))
    assert test == pairs(*examples(20, 1))


def test_pixels_stay_bytes_until_they_are_divided_by_255(folder):
    dataset = data.load("mnist", folder)
    batch = data.read_all(dataset.splits["test"])
    assert batch["inputs"].dtype == np.uint8
    np.testing.assert_allclose(dataset.prepare(batch)["inputs"], batch["inputs"] / 255, rtol=1e-6)


@pytest.mark.parametrize(
    "renamed",
    [
        lambda name: name,
        lambda name: name.removesuffix(".gz"),  # A browser dropped the suffix, not the gzip.
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name.upper(),
        lambda name: f"{name.removesuffix('.gz')}/{name}",
        lambda name: f"MNIST/raw/{name}",
    ],
)
def test_gzipped_and_renamed_files_give_the_same_dataset(folder, tmp_path, renamed):
    packed = data.write_idx_folder(tmp_path / "gz", examples(120, 0), examples(20, 1), gzipped=True)
    for path in packed.iterdir():
        data.write(tmp_path / "other" / renamed(path.name), path.read_bytes())
    assert (
        data.load("mnist", tmp_path / "other").fingerprint == data.load("mnist", folder).fingerprint
    )


@pytest.mark.parametrize("shape", [(5,), (2, 3), (4, 4, 1)])
def test_canonical_order_forgets_the_given_order_even_among_equal_inputs(shape):
    rng = np.random.default_rng(0)
    inputs, labels = rng.integers(2, size=(300, *shape), dtype=np.uint8), rng.integers(3, size=300)
    shuffle = rng.permutation(300)
    shuffled = in_canonical_order((inputs[shuffle], labels[shuffle]))
    np.testing.assert_equal(shuffled.arrays, in_canonical_order((inputs, labels)).arrays)


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: b"",
        lambda good: b"<html>Not found</html>",
        lambda good: good[:-1],
        lambda good: good + b"\0",
        lambda good: gzip.compress(good)[:-20],
        lambda good: gzip.compress(good)[:-8] + bytes(8),
        lambda good: good[:4] + struct.pack(">3I", *[2**32 - 1] * 3) + good[16:],
        lambda good: good[:4] + bytes(12),
    ],
)
def test_a_damaged_file_is_named(folder, damage):
    path = folder / "t10k-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=path.name):
        data.load("mnist", folder)


def test_incomplete_or_foreign_folders_are_explained(folder, tmp_path):
    (folder / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(InputError, match="lacks t10k-labels"):
        data.load("mnist", folder)
    data.write_idx_folder(folder, examples(12, 0), (examples(5, 0)[0], np.zeros(4, "u1")))
    with pytest.raises(InputError, match="5 t10k images, but 4 labels"):
        data.load("mnist", folder)
    data.write_idx_folder(folder, examples(12, 0), (examples(5, 0)[0], np.full(5, 25, "u1")))
    with pytest.raises(InputError, match="labels go up to 25"):
        data.load("mnist", folder)
    with pytest.raises(InputError, match=r"does not hold mnist.*--download"):
        data.load("mnist", tmp_path)
    with pytest.raises(InputError, match="needs --data_dir"):
        data.load("mnist", None)


@pytest.mark.slow
def test_real_fashion_mnist_has_the_stated_splits_and_published_mean(fashion_mnist_dir):
    splits = data.load("fashion_mnist", fashion_mnist_dir).splits
    assert [len(split) for split in splits.values()] == [45_000, 5_000, 10_000]
    assert splits["train"].arrays["inputs"].mean() / 255 == pytest.approx(0.286, abs=0.002)
    assert np.bincount(splits["test"].arrays["targets"]).tolist() == [1000] * 10
    assert np.bincount(splits["valid"].arrays["targets"]).min() > 430


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
@pytest.mark.sampled("tfrecord")
def test_tfds_gives_the_same_batches_as_idx_without_tensorflow(
    fashion_mnist_dir, tmp_path, file_format
):
    images = read_idx(fashion_mnist_dir / "t10k-images-idx3-ubyte.gz", 3)
    labels = read_idx(fashion_mnist_dir / "t10k-labels-idx1-ubyte.gz", 1)
    parts = {"train": (images[:240], labels[:240]), "test": (images[-40:], labels[-40:])}
    from_idx = data.load("fashion_mnist", data.write_idx_folder(tmp_path / "idx", **parts))
    splits = {
        name: [{"image": x[..., None], "label": int(y)} for x, y in zip(*part, strict=True)]
        for name, part in parts.items()
    }
    root = data.prepare_from_catalog("fashion_mnist", tmp_path, splits, file_format=file_format)
    for name, split in data.load("fashion_mnist", root).splits.items():
        np.testing.assert_equal(split.arrays, from_idx.splits[name].arrays)

    script = (
        "import pathlib, sys; from benchharness.datasets.core import dataset;"
        "from benchharness.datasets.vision import mnist;"
        "mnist.fashion_mnist(dataset.Location(pathlib.Path(sys.argv[1])));"
        "sys.exit('tensorflow' in sys.modules or 'tensorflow_datasets' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, root], check=True)
