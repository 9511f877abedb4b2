"""Each target damages a good file and reads it. What is not refused must be right."""

import gzip
import json
import lzma
import os
import struct
import zlib
from unittest import mock

import google_crc32c
import numpy as np
import yaml
from PIL import Image
from tokenizers import Tokenizer

import benchharness as bh
from benchharness.analysis.statistics.scoring import read_times, scores
from benchharness.datasets.tfds.record_files import TFRecordShards
from benchharness.datasets.vision.idx import read_idx
from benchharness.hyperparameters.config import read_config
from benchharness.hyperparameters.values import convert
from benchharness.plan.spaces import Auto, Space, read_space
from benchharness.storage.files import to_json
from benchharness.studies.spec.study_file import read_study
from benchharness.training.step.rates import Rates
from tests.datasets.text.test_documents import DOCUMENTS, as_bytes, json_lines, parquet
from tests.datasets.text.test_shards import npy
from tests.datasets.text.test_tokens import all_tokens
from tests.datasets.written_data import encode, idx_bytes, load, read_all, write
from tests.datasets.written_workloads import as_text, click_rows
from tests.fuzzing.damage import damaged_bytes, damaged_file, damaged_values

CLICKS = click_rows(12)
TIMES = {"adam": [1200.5, 34000.0], "Müller": [900.25, np.inf], "sgd": [2500.0, 80.0]}
RECIPE = {
    "model": "fully_connected",
    "hid_sizes": [8, 8],
    "batch_size": 64,
    "model_dtype": "float32",
    "teacher_checkpoint": "teacher",
    "lr_multipliers": [["/head*", 0.5]],
    "layer_rescale_factors": {"/head/kernel": 2},
    "quantization": {"weight_bits": 4, "activation_bound_update_freq": 5},
    "optimizer": "adam",
    "opt_hparams": {"beta1": 0.8},
    "lr_hparams": {
        "schedule": "piecewise_constant_warmup",
        "base_lr": 0.1,
        "warmup_steps": "5%",
        "decay_events": [10, "2ep"],
        "decay_factors": [0.5, 0.1],
    },
}
STUDY = {
    "seed": 1,
    "num_trials": 2,
    "num_seeds": 2,
    "candidate": "a",
    "plugins": ["mine.py"],
    "initializers": ["noop", {"name": "orthogonal", "hparam_overrides": {"init_gain": 2}}],
    "workloads": {
        "w": {
            "dataset": "digits",
            "data_dir": "data",
            "hparam_file": "nqm",
            "num_train_steps": 10,
            "vary": {"batch_size": [8, 16]},
            "target": {"metric": "valid/ce_loss", "mode": "below", "value": 0.1},
        }
    },
    "algorithms": {
        "a": {
            "hparam_overrides": {"optimizer": "adam"},
            "search_space": {
                "lr_hparams.base_lr": {"min": 0.01, "max": 1, "scaling": "log"},
                "opt_hparams.beta1": {"feasible_points": [0.8, 0.9]},
            },
        },
        "b": {"search_space": [{"grad_clip": 1}]},
        "c": {"search_space": "default"},
        "d": {"search_space": {"extends": "auto", "label_smoothing": {"min": 0, "max": 0.2}}},
    },
}
SCALED_STUDY = {
    "search": "adaptive",
    "prune": True,
    "pack": 4,
    "keep_checkpoints": "selected",
    "baseline": "a",
    "workloads": {
        "w": {
            "hparam_overrides": {"tokenizer": "tokenizer.json"},
            "scales": {"small": {"hid_sizes": [8]}, "large": {"hid_sizes": [16]}},
            "budgets": [10, 20],
            "baseline_budgets": [40],
            "tune_at": "small",
            "tracker": [],
            "target": {"metric": "valid/ce_loss", "mode": "below", "margin": 0.01},
        }
    },
    "algorithms": {
        "a": {"search_space": "auto"},
        "b": {
            "search_space": {"lr_hparams.warmup_steps": {"min": "1%", "max": "9%", "widen": True}}
        },
    },
}
ALGOPERF_SPACES = [
    {
        "learning_rate": {"min": 1e-4, "max": 1e-2, "scaling": "log"},
        "one_minus_beta1": {"min": 0.02, "max": 0.5, "scaling": "linear"},
        "dropout_rate": {"feasible_points": [0.0, 0.1]},
    },
    [{"learning_rate": 0.001, "dropout_rate": 0.1}, {"learning_rate": 0.01, "dropout_rate": 0.0}],
]


def unpacked(content):
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def framed(records):
    """A TFRecord file, written from the format's description so that TensorFlow is not needed."""

    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(r))) + checked(r) for r in records)


def example(**features):
    """A tf.train.Example in protobuf's wire format, of bytes, small integers or floats."""

    def field(number, content):
        size = len(content)
        length = [size] if size < 128 else [size % 128 + 128, size // 128]
        return bytes([number << 3 | 2, *length]) + content

    def feature(value):
        if isinstance(value, float):
            return field(2, field(1, struct.pack("<f", value)))
        if isinstance(value, int):
            return field(3, field(1, bytes([value])))
        return field(1, field(1, value))

    entries = (field(1, k.encode()) + field(2, feature(v)) for k, v in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def write_tfds(folder, records, feature, change=lambda description: description):
    features = {"x": feature, "label": {"classLabel": {"numClasses": "3"}}}
    info = {
        "name": "own",
        "version": "1.0.0",
        "fileFormat": "tfrecord",
        "supervisedKeys": {"tuple": {"items": [{"featureKey": "x"}, {"featureKey": "label"}]}},
        "splits": [
            {"name": "train", "shardLengths": [str(len(records))], "filepathTemplate": "{SPLIT}"}
        ],
    }
    files = {"dataset_info": info, "features": {"featuresDict": {"features": features}}}
    for name, description in change(files).items():
        if name in files:
            write(folder / f"{name}.json", json.dumps(description).encode())
    write(folder / "train", framed(records))
    return folder


def tensor(encoding):
    return {"tensor": {"shape": {"dimensions": ["4"]}, "dtype": "uint8", "encoding": encoding}}


def image(side):
    return {"image": {"shape": {"dimensions": [side, side, "3"]}, "dtype": "uint8"}}


def idx(folder, rng):
    content = damaged_file(idx_bytes(np.arange(60, dtype="u1").reshape(3, 4, 5)), rng)
    assert idx_bytes(read_idx(write(folder / "images", content), 3)) == unpacked(content)


def cifar(folder, rng):
    good = b"".join(bytes([0, label]) + rng.randbytes(3072) for label in range(3))
    write(folder / "train.bin", good)
    content = write(folder / "test.bin", damaged_bytes(good, rng)).read_bytes()
    images, labels = load("cifar100", folder).splits["test"].arrays.values()
    found = [
        bytes([y]) + x.transpose(2, 0, 1).tobytes() for x, y in zip(images, labels, strict=True)
    ]
    assert sorted(found) == sorted(content[i + 1 : i + 3074] for i in range(0, len(content), 3074))
    assert labels.max() < 100


def tfrecord(folder, rng):
    records = [rng.randbytes(size) for size in (5, 0, 20)]
    if rng.random() < 0.8:
        found = list(TFRecordShards([write(folder / "shard", damaged_bytes(framed(records), rng))]))
        assert found == records[: len(found)]
        return
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")):
        TFRecordShards([shard := write(folder / "shard", framed(records))])
        (index,) = folder.glob("cache/*/*/*")
        index.write_bytes(damaged_bytes(index.read_bytes(), rng))
        try:
            assert list(TFRecordShards([shard])) == records
        except bh.InputError as error:
            raise AssertionError("a good file was blamed for its damaged index") from error


def tfds(folder, rng):
    """Damage that the checksums cannot see: in the descriptions, or before a record was written."""
    # Of one colour each, so that every crop has the same pixels.
    pictures = [Image.new("RGB", (4, 4), (50 * label, 100, 200)) for label in range(3)]
    files = [encode(picture, "PNG") for picture in pictures]
    tensors = [b"abcd", b"efgh", b"ijkl"]
    feature, values = rng.choice(
        [
            (image("4"), files),
            (image("-1"), files),
            (tensor("bytes"), tensors),
            (tensor("zlib"), list(map(zlib.compress, tensors))),
        ]
    )
    good = [example(x=value, label=label) for label, value in enumerate(values)]
    records = list(good)
    if rng.random() < 0.5:
        write_tfds(folder, records, feature, lambda files: damaged_values(files, rng))
    else:
        mistyped = example(x=rng.choice([values[0], 1, 0.5]), label=rng.choice([1, 1.0, b"1", 3]))
        records[rng.randrange(3)] = rng.choice([damaged_bytes(records[0], rng), mistyped])
        write_tfds(folder, records, feature)
    dataset = load("tfds", folder, tfds_name="own")
    found = []
    for split in dataset.splits.values():
        batch = read_all(split, seed=0)
        found += zip(batch["inputs"], batch["targets"], strict=True)
        assert batch["inputs"].shape[1:] == dataset.spec.input_shape
        assert (
            0 <= batch["targets"].min() <= batch["targets"].max() < dataset.spec.num_outputs < 2**31
        )
    assert len(found) == 3
    for label in (label for label in range(3) if records[label] == good[label]):
        expected = list(tensors[label])
        if "image" in feature:
            mode = ["L", "LA", "RGB", "RGBA"][dataset.spec.input_shape[-1] - 1]
            expected = pictures[label].convert(mode).getpixel((0, 0))
        assert any(y == label and (x == expected).all() for x, y in found)


def clicks(folder, rng):
    good = as_text(CLICKS, rng.choice("\t,;")).encode()
    content = damaged_file(good, rng)
    splits = load("criteo1tb", write(folder / "day_0", content)).splits.values()
    counts = np.vstack([read_all(split)["inputs"]["counts"] for split in splits])
    assert np.isfinite(counts).all()
    for line, row in zip(good.splitlines(), CLICKS, strict=True):
        if line in unpacked(content).splitlines():
            expected = np.log1p([max(int(cell or 0), 0) for cell in row[1:14]])
            assert np.isclose(counts, expected).all(1).any()


def tokens(folder, rng):
    content = damaged_bytes(rng.randbytes(60), rng)
    dataset = load("text", write(folder / "train.bin", content), max_target_length=7)
    expected = np.frombuffer(content, "<u2").tolist()
    found = [
        [batch["inputs"][0, 0], *batch["targets"][batch["weights"] > 0]]
        for batch in map(read_all, dataset.splits.values())
    ]
    assert (found[0] + found[1], dataset.spec.vocab_sizes) == (expected, (max(expected) + 1,))


def npy_tokens(folder, rng):
    path = write(folder / "a.npy", damaged_bytes(npy(np.arange(200, dtype="<u2")), rng))
    assert all_tokens(load("text", path)) == np.load(path).ravel().tolist()


def json_documents(folder, rng):
    good = json_lines(DOCUMENTS[:6])
    if rng.random() < 0.3:
        path = write(folder / "a.jsonl.xz", damaged_bytes(lzma.compress(good, preset=0), rng))
        assert all_tokens(load("text", path)) == as_bytes(DOCUMENTS[:6])
        return
    content = damaged_file(good, rng)
    found = bytes(all_tokens(load("text", write(folder / "a.jsonl", content)))).split(b"\xff")
    for line, text in zip(good.splitlines(), DOCUMENTS, strict=False):
        if line in unpacked(content).splitlines():
            assert text.encode() in found


def parquet_documents(folder, rng):
    """With checksums on its pages, a file is refused or gives no other text than was written."""
    content = damaged_bytes(parquet(DOCUMENTS[:9], write_page_checksum=True), rng)
    found = all_tokens(load("text", write(folder / "a.parquet", content)))
    assert found == as_bytes(DOCUMENTS[:9])


def tokenizer(folder, rng):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "</s>": 3}, "merges": [["a", "b"]]}
    good = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    content = damaged_bytes(json.dumps(good).encode(), rng)
    if rng.random() < 0.6:
        content = json.dumps(damaged_values(good, rng)).encode()
    file, text = write(folder / "tokenizer.json", content), "ab ba abba " * 20
    dataset = load("text", write(folder / "a.txt", text.encode()), tokenizer=file)
    expected = Tokenizer.from_buffer(dataset.files["tokenizer.json"]).encode(text).ids
    assert all_tokens(dataset) == expected
    assert max(expected) < dataset.spec.num_outputs <= 2**24


def table(folder, rng):
    rows = [["x", "colour", "y"], *([i / 4, "rgb"[i % 3], i % 2] for i in range(12))]
    good = as_text(rows, rng.choice("\t,;")).encode()
    path = write(folder / "table.csv", damaged_file(good, rng))
    standardized = load("table", path, target_column="y").splits.values()
    assert all(np.isfinite(split.arrays["inputs"]).all() for split in standardized)
    splits = load("table", path, target_column="y", standardize=False).splits.values()
    found = np.vstack([np.c_[split.arrays["inputs"], split.arrays["targets"]] for split in splits])
    (header, *body), lines = good.splitlines(), unpacked(path.read_bytes()).splitlines()
    colours, classes = set(), set()
    for line, (x, colour, y) in zip(body, rows[1:], strict=True):
        if header in lines and line in lines:
            matches = found[found[:, -2] == x]  # The one-hot colour, then x, then the class.
            assert len(matches)
            if len(matches) == 1:  # Damage may have given another row the same x.
                assert matches[0, :-2].sum() == 1
                colours.add((colour, matches[0, :-2].argmax()))
                classes.add((y, matches[0, -1]))
    for pairs in (colours, classes):  # Each name has one code, and each code one name.
        assert len(pairs) == len(dict(pairs)) == len({code for _, code in pairs})


def times(folder, rng):
    rows = [["submission", "ogbg", "wmt"], *([name, *row] for name, row in TIMES.items())]
    good = as_text(rows, rng.choice("\t,;")).encode()
    content = damaged_bytes(good, rng)
    found, lines = read_times(write(folder / "times.csv", content)), content.splitlines()
    assert scores(found).between(0, 1 + 1e-12).all()
    header, *body = good.splitlines()
    for line, (name, row) in zip(body, TIMES.items(), strict=True):
        if header in lines and line in lines:
            assert found.loc[name].tolist() == row


def damaged_document(document, folder, rng):
    name, dump = rng.choice([("file.json", json.dumps), ("file.yaml", _as_yaml)])
    if rng.random() < 0.6:
        return write(folder / name, dump(damaged_values(document, rng)).encode())
    return write(folder / name, damaged_bytes(dump(document).encode(), rng))


def _as_yaml(document):
    return yaml.safe_dump(document, sort_keys=False)


def recipe(folder, rng):
    hparams = bh.build_hparams(hparam_file=damaged_document(RECIPE, folder, rng))
    stored = write(folder / "hparams.json", to_json(hparams.to_dict()).encode())
    assert bh.build_hparams(hparam_file=stored) == hparams
    assert (Rates(read_config(hparams), 100, train_size=1000).block(0) >= 0).all()


def study(folder, rng):
    found = read_study(damaged_document(STUDY, folder, rng))
    for workload in found.workloads:
        assert workload.name.encode()
        bh.build_hparams(hparam_file=workload.hparam_file, hparam_overrides=workload.hparams)
    for algorithm in found.algorithms:
        _check_space(algorithm.space, found.seed)


def scaled_study(folder, rng):
    found = read_study(damaged_document(SCALED_STUDY, folder, rng))
    cells = [workload.cell for workload in found.workloads if workload.cell]
    assert {cell.tuned_at for cell in cells} <= {None, *(cell.scale for cell in cells)}
    for workload in found.workloads:
        assert not workload.cell or workload.cell.budget == workload.options.num_train_steps
    for algorithm in found.algorithms:
        _check_space(algorithm.space, found.seed)


def algoperf_space(folder, rng):
    file = damaged_document(rng.choice(ALGOPERF_SPACES), folder, rng)
    _check_space(read_space(file.name, "search_space", folder), 0)


def _check_space(space, seed):
    if isinstance(space, Auto):  # Its other ranges depend on the optimizer, not on the file.
        space = Space(space.added)
    for point in json.loads(to_json(convert(space.points(2, seed, 0), tuple, "points"))):
        for key, allowed in space.dimensions.items():
            assert (
                allowed.feasible_points or allowed.min <= allowed.number(point[key]) <= allowed.max
            )


TARGETS = [idx, cifar, tfrecord, tfds, clicks, tokens, table, times, recipe, study]
TARGETS += [npy_tokens, json_documents, parquet_documents, tokenizer, scaled_study, algoperf_space]
