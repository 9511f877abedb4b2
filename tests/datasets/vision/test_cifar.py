import jax
import numpy as np
import pytest

import benchharness as bh
from tests.datasets.written_data import load, prepare_from_catalog, read_all, write
from tests.datasets.written_workloads import contents

rng = np.random.default_rng(0)
IMAGES, LABELS = rng.integers(0, 256, (60, 32, 32, 3), np.uint8), rng.integers(0, 10, 60, np.uint8)


def write_binary(folder, name):
    labels = [LABELS] if name == "cifar10" else [LABELS // 5, LABELS]
    records = np.column_stack([*labels, IMAGES.transpose(0, 3, 1, 2).reshape(60, -1)])
    files = [f"cifar-10-batches-bin/data_batch_{i + 1}.bin" for i in range(5)]
    files = [*files, "cifar-10-batches-bin/test_batch.bin"]
    parts = np.split(records, 6)
    if name == "cifar100":
        files, parts = ["train.bin", "test.bin"], np.split(records, [50])
    for file, part in zip(files, parts, strict=True):
        write(folder / file, part.tobytes())
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_the_binary_files_and_tfds_give_the_same_splits(tmp_path, name):
    examples = [
        {"id": "x", "image": x, "label": int(y)} for x, y in zip(IMAGES, LABELS, strict=True)
    ]
    if name == "cifar100":
        examples = [example | {"coarse_label": example["label"] // 5} for example in examples]
    prepare_from_catalog(name, tmp_path / "tfds", {"train": examples[:50], "test": examples[50:]})
    spec, splits = contents(load(name, write_binary(tmp_path / "binary", name)))
    assert (spec.train_size, spec.valid_size, spec.test_size) == (45, 5, 10)
    np.testing.assert_equal(contents(load(name, tmp_path / "tfds")), (spec, splits))


def test_augmentation_shifts_and_mirrors(tmp_path):
    dataset = load("cifar10", write_binary(tmp_path, "cifar10"), crop_num_pixels=1)
    batch = dataset.prepare(read_all(dataset.splits["train"]))
    augmented = np.asarray(jax.jit(dataset.augment)(batch, jax.random.key(0))["inputs"])
    padded = np.pad(batch["inputs"], [(0, 0), (1, 1), (1, 1), (0, 0)])
    matches = {
        (y, x, way): (padded[:, y : y + 32, x : x + 32][:, :, ::way] == augmented).all((1, 2, 3))
        for y in range(3)
        for x in range(3)
        for way in (1, -1)
    }
    assert (sum(matches.values()) == 1).all()
    assert sum(found.any() for found in matches.values()) > 12


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "is damaged"),
        (lambda content: b"\x0a" + content[1:], "record 0"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    file = write_binary(tmp_path, "cifar10") / "cifar-10-batches-bin" / "data_batch_3.bin"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(bh.InputError, match=message) as error:
        load("cifar10", tmp_path)
    assert "data_batch_3.bin" in str(error.value)


def test_the_pickled_version_is_not_read(tmp_path):
    write(tmp_path / "cifar-10-batches-py" / "data_batch_1", b"")
    with pytest.raises(bh.InputError, match="Python version is pickled"):
        load("cifar10", tmp_path)
