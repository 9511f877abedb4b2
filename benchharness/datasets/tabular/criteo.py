"""Criteo's click logs: a label, 13 counts and 26 categories on each line."""

import re
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np

from benchharness.datasets import format_1
from benchharness.datasets.core.data_files import FlatFile, converted
from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.split_names import describe_origin, files_by_split
from benchharness.datasets.core.splits import Batch, Split, hold_out_tenths
from benchharness.datasets.tabular.click_cells import CATEGORIES, COUNTS, RECORD
from benchharness.datasets.tabular.click_logs import convert, is_unlabelled
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Check, PositiveInt
from benchharness.registry import datasets

_PART_OF_DAY = re.compile(r"(day_\d+)(?:[_-]\d+)+(?:\.gz)?", re.IGNORECASE)
_LOG_NAME = re.compile(
    r"day_\d+([_-]\d+)*(\.gz)?|(?!readme|\.).*\.(txt|tsv|csv)(\.gz)?", re.IGNORECASE
)
_EXPECTED = "a click log, or a folder of them such as day_0.gz"

VocabSizes = Annotated[
    tuple[PositiveInt, ...],
    Check("26 sizes that sum to below 2^31", lambda v: len(v) == CATEGORIES and sum(v) < 2**31),
]


class _Clicks(Split):
    def __init__(self, logs: FlatFile, vocab_sizes: tuple[int, ...]) -> None:
        self._logs, self._vocab_sizes = logs, np.array(vocab_sizes)

    def __len__(self) -> int:
        return len(self._logs)

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        records = self._logs.read(indices.tolist())
        categories = (records["hashes"] % self._vocab_sizes).astype(np.int32)
        inputs = {"counts": np.log1p(records["counts"]), "categories": categories}
        return {"inputs": inputs, "targets": records["label"][:, None].copy()}

    def fingerprint(self) -> str:
        return self._logs.content_hash


@datasets.register(
    "criteo1tb",
    suggests={"loss": "sigmoid_binary_cross_entropy", "metrics": "binary_classification_metrics"},
)
def criteo1tb(location: Location, *, vocab_sizes: VocabSizes = (1024,) * CATEGORIES) -> Dataset:
    """Counts become log(1 + x), with 0 for missing or negative ones. Categories are hashed."""
    root = location.existing("criteo1tb", _EXPECTED)
    splits: dict[str, Split] = {}
    found = {"train": [root]} if root.is_file() else _logs_in(root)
    for split, paths in found.items():
        logs = converted("clicks-1", paths, RECORD, convert)
        splits[split] = _Clicks(logs, vocab_sizes)
    spec = DataSpec(
        input_shape=(COUNTS + CATEGORIES,),
        output_shape=(1,),
        input_kind="clicks",
        target_kind="binary",
        vocab_sizes=vocab_sizes,
    )
    return Dataset(spec, hold_out_tenths(splits), origin=describe_origin(found, ["valid", "test"]))


def _logs_in(folder: Path) -> dict[str, list[Path]]:
    paths = [path for path in folder.iterdir() if _LOG_NAME.fullmatch(path.name) and path.is_file()]
    # Of a log that is there both gzipped and unpacked, read only one copy.
    paths = [path for path in paths if not (path.suffix == ".gz" and path.with_suffix("") in paths)]
    # The same goes for a day that is there both whole and in parts.
    names = {path.name.removesuffix(".gz") for path in paths}
    paths = [
        p for p in paths if not ((part := _PART_OF_DAY.fullmatch(p.name)) and part[1] in names)
    ]
    paths = format_1.click_logs(sorted(paths, key=lambda path: (len(path.stem), path.stem)))
    found = files_by_split(paths)
    for path in list(filter(is_unlabelled, found.get("test", []))):
        warnings.warn(f"{path} has no labels, and is not used.", stacklevel=1)
        found["test"].remove(path)
    if not any(found.values()):
        raise InputError(f"{folder} holds no click logs. data_dir must be {_EXPECTED}.")
    return {split: paths for split, paths in found.items() if paths}
