import io

import numpy as np
import pytest

from benchharness.datasets.vision.imagenet import synsets
from benchharness.errors import InputError
from tests.datasets import written_data as data

PUBLISHED_LABELS = {"n01440764": 0, "n02123045": 281, "n15075141": 999}  # Tench, tabby, tissue.


def write_folders(root, split="val"):
    for synset, label in PUBLISHED_LABELS.items():
        data.write(root / split / synset / "a.JPEG", data.encode(data.photograph(label)))
    return root


def by_label(dataset, split):
    batch = data.read_all(dataset.splits[split])
    return {key: array[batch["targets"].argsort()] for key, array in batch.items()}


def test_val_alone_loads_with_labels_among_all_thousand_synsets(tmp_path):
    dataset = data.load("imagenet", write_folders(tmp_path), image_size=8)
    assert list(dataset.splits) == ["valid"]
    assert dataset.spec.output_shape == (len(synsets()),) == (1000,)
    assert data.read_all(dataset.splits["valid"])["targets"].tolist() == [0, 281, 999]


def test_foreign_folders_are_explained(tmp_path):
    with pytest.raises(InputError, match="does not hold ImageNet"):
        data.load("imagenet", tmp_path)
    data.write(tmp_path / "val" / "ILSVRC2012_val_00000001.JPEG", b"")
    with pytest.raises(InputError, match="no images in class folders"):
        data.load("imagenet", tmp_path)
    data.write(tmp_path / "val" / "cats" / "a.jpg", b"")
    with pytest.raises(InputError, match=r"cats is not one of ImageNet's synsets.*image_folder"):
        data.load("imagenet", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True])
@pytest.mark.sampled("False")
def test_three_layouts_give_the_same_pixels_and_labels(request, tmp_path, real):
    folders = tmp_path / "folders"
    if real:
        data.as_train_and_val(request.getfixturevalue("real_data"), folders)
    else:
        write_folders(write_folders(folders), "train")
    files = sorted((folders / "val").glob("*/*"))
    classic = [(file.read_bytes(), synsets().index(file.parent.name) + 1) for file in files]
    data.write_classic_shards(tmp_path / "classic", "validation", classic)
    data.write_classic_shards(tmp_path / "classic" / "train", "train", classic)
    splits = {
        split: [
            {"image": io.BytesIO(f.read_bytes()), "label": f.parent.name, "file_name": f.name}
            for f in files
        ]
        for split in ("train", "validation")
    }
    data.prepare_from_catalog("imagenet2012", tmp_path / "tfds", splits)

    expected = by_label(data.load("imagenet", folders, image_size=32), "valid")
    for layout in ("classic", "tfds"):
        dataset = data.load("imagenet", tmp_path / layout, image_size=32)
        assert list(dataset.splits) == ["train", "valid"]
        for split in dataset.splits:
            np.testing.assert_equal(by_label(dataset, split), expected)


@pytest.mark.slow
def test_classic_records_need_every_shard_and_labels_from_one(tmp_path):
    examples = [(data.encode(data.photograph(0)), 0), (b"no image", 1)]
    data.write_classic_shards(tmp_path, "validation", examples)
    valid = data.load("imagenet", tmp_path).splits["valid"]
    with pytest.raises(InputError, match="label from 1 to 1000"):
        valid.read(np.array([0]), None)
    with pytest.raises(InputError, match=r"record 0 of .*00001-of-00002 is not an image"):
        valid.read(np.array([1]), None)
    (tmp_path / "validation-00000-of-00002").unlink()
    with pytest.raises(InputError, match="1 validation shards, but their names count 2"):
        data.load("imagenet", tmp_path)
