import io
import json
import shutil

import numpy as np
import pytest

from benchharness import registry
from benchharness.datasets.core.dataset import Location
from benchharness.datasets.core.splits import Arrays
from benchharness.datasets.tfds import classification as tfds_dataset
from benchharness.errors import InputError
from tests.datasets import written_data as data

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def features():
    return data.offline_tfds().features


def constant_images(values, label=lambda value: value % 3):
    return [{"picture": np.full((6, 4, 3), v, np.uint8), "kind": label(v)} for v in values]


def prepare_images(root, features, splits, **options):
    kinds = {"picture": features.Image(shape=(6, 4, 3)), "kind": features.ClassLabel(num_classes=3)}
    return data.prepare_own(root, kinds, splits, **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory, features):
    splits = {
        "train": constant_images(range(30)),
        "validation": constant_images(range(100, 105)),
        "test": constant_images(range(200, 205), label=lambda value: -1),
    }
    return prepare_images(tmp_path_factory.mktemp("tfds"), features, splits)


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_a_secret_test_split_is_replaced_by_a_held_out_tenth(root, monkeypatch, fits_in_memory):
    if not fits_in_memory:
        monkeypatch.setattr(tfds_dataset, "MAX_BYTES_IN_MEMORY", 100)
    dataset = data.load("tfds", root, tfds_name="own")
    assert (dataset.spec.input_shape, dataset.spec.output_shape) == ((6, 4, 3), (3,))
    values = {}
    for name, split in dataset.splits.items():
        assert isinstance(split, Arrays) == fits_in_memory
        batch = dataset.prepare(data.read_all(split))
        values[name] = np.rint(255 * batch["inputs"][:, 0, 0, 0]).tolist()
        np.testing.assert_equal(batch["targets"], np.array(values[name]) % 3)
    assert sorted(values["valid"]) == list(range(100, 105))
    assert len(values["test"]) == 3
    assert sorted(values["train"] + values["test"]) == list(range(30))


@pytest.mark.parametrize("inner", ["own", "own/1.0.0"])
def test_data_dir_may_be_any_level_of_the_folder(root, inner):
    found = data.load("tfds", root / inner, tfds_name="own")
    assert found.fingerprint == data.load("tfds", root, tfds_name="own").fingerprint


def test_the_newest_version_is_taken_and_a_config_must_be_named(tmp_path, features):
    for config, version, count in [("a", "1.9.0", 10), ("a", "1.10.0", 20), ("b", "1.0.0", 30)]:
        splits = {"train": constant_images(range(count))}
        prepare_images(tmp_path, features, splits, version=version, config=config)
    for name, size in {"own/a": 16, "own/a:1.9.0": 8, "own/a:1.*.*": 16, "own/b": 24}.items():
        assert data.load("tfds", tmp_path, tfds_name=name).spec.train_size == size
    with pytest.raises(InputError, match="several kinds of own: a, b"):
        data.load("tfds", tmp_path, tfds_name="own")


@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
def test_tensors_are_read_in_every_encoding(tmp_path, features, encoding):
    tensor = features.Tensor(shape=(2, 2), dtype=np.float32, encoding=encoding)
    examples = [{"x": np.float32([[n, 0.5], [-1, 2]]), "y": n % 2} for n in range(10)]
    kinds = {"x": tensor, "y": features.ClassLabel(num_classes=2)}
    data.prepare_own(tmp_path, kinds, {"test": examples}, file_format="array_record")
    batch = data.read_all(data.load("tfds", tmp_path, tfds_name="own").splits["test"])
    order = batch["inputs"][:, 0, 0].argsort()
    np.testing.assert_equal(batch["inputs"][order], np.stack([e["x"] for e in examples]))
    np.testing.assert_equal(batch["targets"][order], np.arange(10) % 2)


def test_images_of_many_sizes_are_cropped(tmp_path, features):
    files = [io.BytesIO(data.encode(data.photograph(n, 30 + n))) for n in range(10)]
    kinds = {"image": features.Image(), "label": features.ClassLabel(num_classes=2)}
    data.prepare_own(tmp_path, kinds, {"train": [{"image": f, "label": 1} for f in files]})
    assert data.load("tfds", tmp_path, tfds_name="own").spec.input_shape == (224, 224, 3)
    train = data.load("tfds", tmp_path, tfds_name="own", image_size=16).splits["train"]
    assert data.read_all(train, seed=0)["inputs"].shape == (8, 16, 16, 3)


def test_a_set_without_classes_is_refused_with_its_features(tmp_path, features):
    data.prepare_own(tmp_path, {"review": features.Text()}, {"train": [{"review": "good"}]})
    with pytest.raises(InputError, match=r"not a classification set.*review \(text\)"):
        data.load("tfds", tmp_path, tfds_name="own")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("dataset_info.json", b"[]", "dataset_info.json"),
        ("dataset_info.json", b'{"name": "own"', "dataset_info.json"),
        ("features.json", json.dumps({"featuresDict": 1}).encode(), "features.json"),
        ("own-train.tfrecord-00000-of-00001", b"", "has 0 records, but"),
        ("own-train.tfrecord-00000-of-00001", None, "own-train.tfrecord"),
    ],
)
def test_a_damaged_folder_is_explained(root, tmp_path, file, content, message):
    path = shutil.copytree(root / "own" / "1.0.0", tmp_path / "copy") / file
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        data.load("tfds", path.parent, tfds_name="own")


def test_a_mistyped_name_gets_a_suggestion(root):
    with pytest.raises(InputError, match="Did you mean own"):
        data.load("tfds", root, tfds_name="owns")


def test_download_has_tfds_prepare_a_missing_set_once(tmp_path, features, monkeypatch):
    tfds = data.offline_tfds()
    calls = []

    def split_generators(self, dl_manager):
        calls.append(self.name)
        examples = [{"image": np.full((28, 28, 1), n, np.uint8), "label": 1} for n in range(12)]
        return {"train": enumerate(examples), "test": enumerate(examples)}

    monkeypatch.setattr(tfds.builder_cls("mnist"), "_split_generators", split_generators)
    for _ in range(2):
        dataset = registry.datasets.get("mnist")(Location(tmp_path / "new", download=True))
        assert dataset.spec.train_size == 10
    assert calls == ["mnist"]
