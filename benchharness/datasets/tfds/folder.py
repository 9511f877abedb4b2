"""Finds and describes a prepared TFDS dataset. Only downloading imports TFDS itself."""

import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchharness.datasets.core.dataset import Location
from benchharness.datasets.tfds.record_files import ArrayRecordShards, Shards, TFRecordShards
from benchharness.errors import InputError, suggestion

_INFO = "dataset_info.json"
_NAME = re.compile(r"(?P<name>\w+)(/(?P<config>[\w.+-]+))?(:(?P<version>[\d*]+\.[\d*]+\.[\d*]+))?")
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_READERS = {"tfrecord": TFRecordShards, "array_record": ArrayRecordShards}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError)
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


@dataclasses.dataclass(frozen=True)
class Feature:
    """How one key of the records is stored. An axis of unknown length is -1."""

    kind: str
    """TFDS's word for it: `image`, `classLabel`, `tensor`, `text` and so on."""
    shape: tuple[int, ...]
    dtype: str
    encoding: str
    num_classes: int


class TfdsFolder:
    """One version of one dataset.

    Attributes:
        features: The features, by their keys in the records.
        supervised_keys: The input's and the target's key, if the dataset declares them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading_json(path / _INFO) as info:
            self.name = str(info["name"])
            self._format = str(info.get("fileFormat", "tfrecord"))
            self._splits = {
                str(split["name"]): self._shard_files(split) for split in info["splits"]
            }
            self.split_names = list(self._splits)
            self.supervised_keys = _supervised_keys(info.get("supervisedKeys", {}))
        with _reading_json(path / "features.json") as features:
            self.features = dict(_flatten(features, ""))

    def records(self, split: str) -> Shards:
        if split not in self._splits:
            raise InputError(f"{self.path} has no split {split}, only {', '.join(self._splits)}.")
        if self._format not in _READERS:
            raise InputError(
                f"{self.path} is stored as {self._format}. Prepare it as {' or '.join(_READERS)}."
            )
        paths, expected = self._splits[split]
        shards = _READERS[self._format](paths)
        if len(shards) != expected:
            raise InputError(
                f"the split {split} of {self.path} has {len(shards)} records, but {_INFO} counts "
                f"{expected}. Prepare it again."
            )
        return shards

    def _shard_files(self, split: dict[str, Any]) -> tuple[list[Path], int]:
        lengths = [int(length) for length in split.get("shardLengths", [])]
        paths = []
        for index in range(len(lengths)):
            name = split.get("filepathTemplate", _DEFAULT_TEMPLATE)
            for field, value in {
                "DATASET": self.name,
                "SPLIT": split["name"],
                "FILEFORMAT": self._format,
                "SHARD_INDEX": f"{index:05}",
                "NUM_SHARDS": f"{len(lengths):05}",
                "SHARD_X_OF_Y": f"{index:05}-of-{len(lengths):05}",
            }.items():
                name = name.replace(f"{{{field}}}", value)
            if not name.isprintable():
                raise ValueError(f"a shard is named {name!r:.100}")
            paths.append(self.path / name)
        return paths, sum(lengths)


def open_tfds(location: Location, name: str, expected: str = "a TFDS folder") -> TfdsFolder:
    """The dataset `name`, which is fetched if it is missing and the user allows that."""
    if location.download:
        root = location.data_dir or Path.home() / "tensorflow_datasets"  # TFDS's own default.
        return find_tfds(root, name) or TfdsFolder(_download(root, name))
    root = location.existing(name, f"{expected}; --download fetches it")
    folder = find_tfds(root, name)
    if folder is None:
        present = [path.name for path in root.glob("*/")]
        raise InputError(
            f"{root} does not hold {name}.{suggestion(name, set(present) - {name})} data_dir must "
            f"be {expected}; --download fetches it."
        )
    return folder


def find_tfds(root: Path, name: str) -> TfdsFolder | None:
    """The newest `NAME[/CONFIG][:VERSION]`. `root` is TFDS's data folder, or any level below."""
    parts = _NAME.fullmatch(name)
    if parts is None:
        raise InputError(f"{name!r} is not a TFDS name, which is NAME[/CONFIG][:VERSION].")
    base = root / parts["name"] if (root / parts["name"]).is_dir() else root
    config = parts["config"] or _default_config(base)
    found = []
    for file in (*base.glob(_INFO), *base.glob(f"*/{_INFO}"), *base.glob(f"*/*/{_INFO}")):
        if "incomplete" in file.parent.name:  # TFDS's name for a preparation in progress.
            continue
        with _reading_json(file) as info:
            file_config, version = info.get("configName", ""), info.get("version", "")
            fits = Path(version or "none").match(parts["version"] or "*")
            if info["name"] == parts["name"] and config in (None, file_config) and fits:
                order = [int(n) for n in version.split(".")] if _VERSION.fullmatch(version) else []
                found.append((file_config, order, file.parent))
    configs = sorted({file_config for file_config, _, _ in found})
    if len(configs) > 1:
        raise InputError(
            f"{base} holds several kinds of {name}: {', '.join(configs)}. "
            f"Name one, as in {parts['name']}/{configs[-1]}."
        )
    return TfdsFolder(max(found)[2]) if found else None


def _default_config(base: Path) -> str | None:
    file = base / ".config" / "metadata.json"
    if not file.is_file():
        return None
    with _reading_json(file) as metadata:
        return metadata.get("default_config_name")


@contextlib.contextmanager
def _reading_json(file: Path) -> Iterator[Any]:
    """The JSON in `file`. A missing or malformed entry in the block becomes an `InputError`."""
    try:
        yield json.loads(file.read_bytes())
    except InputError:
        raise
    except (OSError, RecursionError, *_MALFORMED) as error:
        raise InputError(
            f"cannot read {file} ({type(error).__name__}: {error}). "
            "Prepare the dataset again with TFDS 4.5 or later."
        ) from None


def _supervised_keys(keys: dict[str, Any]) -> tuple[str, ...]:
    if "input" in keys:
        return str(keys["input"]), str(keys["output"])
    return tuple(str(item.get("featureKey", "")) for item in keys.get("tuple", {}).get("items", []))


def _flatten(node: dict[str, Any], key: str) -> Iterator[tuple[str, Feature]]:
    (kind,) = node.keys() - {"pythonClassName", "description", "valueRange"}
    details = node[kind]
    if kind == "featuresDict":
        for name, inner in details["features"].items():
            yield from _flatten(inner, f"{key}/{name}" if key else name)
        return
    shape = tuple(int(length) for length in details.get("shape", {}).get("dimensions", []))
    dtype, encoding = str(details.get("dtype", "int64")), str(details.get("encoding", "none"))
    yield key, Feature(kind, shape, dtype, encoding, int(details.get("numClasses", 0)))


def _download(root: Path, name: str) -> Path:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    with contextlib.suppress(RuntimeError):  # The user's own code has started TensorFlow already.
        for accelerator in ("GPU", "TPU"):
            tf.config.set_visible_devices([], accelerator)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder = tfds.builder(name, data_dir=root)
            builder.download_and_prepare()
    except Exception as error:  # TFDS passes on whatever its many sources raise.
        raise InputError(f"TFDS could not fetch {name} into {root}: {error!s:.600}") from None
    return Path(builder.data_dir)
