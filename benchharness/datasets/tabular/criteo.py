"""Criteo's click logs: a label, 13 counts and 26 categories on each line."""

import re
import warnings
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from benchharness.datasets.core.data_files import FlatFile, converted
from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS, constant_dataset
from benchharness.datasets.core.listing import unpacked_name, without_packed_copies
from benchharness.datasets.core.split_names import by_split, describe_origin
from benchharness.datasets.core.splits import Batch, Split, hold_out_tenths
from benchharness.datasets.tabular.click_cells import CATEGORIES, COUNTS, RECORD
from benchharness.datasets.tabular.click_logs import convert, is_unlabelled
from benchharness.errors import InputError
from benchharness.formats.files import reading
from benchharness.hyperparameters.bounds import Check, Count, PositiveInt
from benchharness.registry import datasets

_PART_OF_DAY = re.compile(r"(day_\d+)(?:[_-]\d+)+", re.IGNORECASE)
_LOG_NAME = re.compile(r"day_\d+([_-]\d+)*|(?!readme|\.).*\.(txt|tsv|csv)", re.IGNORECASE)
_COLUMN_SALTS = np.arange(CATEGORIES, dtype=np.int64) * 0x9E3779B1
"""Added to the hashes, so that in a shared table equal values of two columns get two rows."""
_EXPECTED = "a click log, or a folder of them such as day_0.gz"

VocabSizes = Annotated[
    tuple[PositiveInt, ...],
    Check("26 sizes that sum to below 2^31", lambda v: len(v) == CATEGORIES and sum(v) < 2**31),
]
TableSize = Annotated[PositiveInt, Check("below 2^31", lambda size: size < 2**31)]


class _Clicks(Split):
    """With one of `vocab_sizes`, all columns share that table."""

    def __init__(self, logs: FlatFile, vocab_sizes: tuple[int, ...], rows: range) -> None:
        self._logs, self._vocab_sizes, self._rows = logs, np.array(vocab_sizes), rows

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        records = self._logs.read((indices + self._rows.start).tolist())
        hashes = records["hashes"]
        if len(self._vocab_sizes) == 1:
            hashes = hashes + _COLUMN_SALTS
        categories = (hashes % self._vocab_sizes).astype(np.int32)
        inputs = {"counts": np.log1p(records["counts"]), "categories": categories}
        return {"inputs": inputs, "targets": records["label"][:, None].copy()}

    def fingerprint(self) -> str:
        is_whole = len(self._rows) == len(self._logs)
        return self._logs.content_hash + ("" if is_whole else f"{self._rows}")


@datasets.register(
    "criteo1tb",
    suggests={"loss": "sigmoid_binary_cross_entropy", "metrics": "binary_classification_metrics"},
)
def criteo1tb(
    location: Location,
    *,
    vocab_sizes: VocabSizes = (1024,) * CATEGORIES,
    shared_vocab_size: TableSize | None = None,
    held_out_day: Count | None = None,
) -> Dataset:
    """Counts become log(1 + x), with 0 for missing or negative ones. Categories are hashed.

    Args:
        vocab_sizes: The rows of each categorical column's own table.
        shared_vocab_size: In place of those, the rows of one table for all columns.
        held_out_day: The logs of this day, such as `day_23`, are not trained on. Their first half
            is `test`, and their second half `valid`.
    """
    sizes = (shared_vocab_size,) if shared_vocab_size else vocab_sizes
    root = location.existing("criteo1tb", _EXPECTED)
    splits: dict[str, Split] = {}
    found = {"train": [root]} if root.is_file() else _logs_in(root)
    if held_out_day is not None:
        found = _with_day_held_out(found, held_out_day, root)
    for split, paths in found.items():
        logs = converted("clicks-1", paths, RECORD, convert)
        rows = range(len(logs))
        if held_out_day is not None and split != "train":
            rows = rows[: len(rows) // 2] if split == "test" else rows[len(rows) // 2 :]
        splits[split] = _Clicks(logs, sizes, rows)
    origin = describe_origin(found, ["valid", "test"])
    return Dataset(_spec(sizes), hold_out_tenths(splits), origin=origin)


def _spec(vocab_sizes: tuple[int, ...]) -> DataSpec:
    return DataSpec(
        input_shape=(COUNTS + CATEGORIES,),
        output_shape=(1,),
        input_kind="clicks",
        target_kind="binary",
        vocab_sizes=vocab_sizes,
    )


def _without_files(
    vocab_sizes: tuple[int, ...], shared_vocab_size: int | None, **others: Any
) -> Dataset:
    inputs = {
        "counts": np.zeros((1, COUNTS), np.float32),
        "categories": np.zeros((1, CATEGORIES), np.int32),
    }
    spec = _spec((shared_vocab_size,) if shared_vocab_size else vocab_sizes)
    return constant_dataset(spec, {"inputs": inputs, "targets": np.zeros((1, 1), np.float32)})


KNOWN_SPECS["criteo1tb"] = _without_files


def _with_day_held_out(found: dict[str, list[Path]], day: int, root: Path) -> dict[str, list[Path]]:
    if named := [paths[0] for split, paths in found.items() if split != "train"]:
        raise InputError(
            f"held_out_day is {day}, but {named[0]} is held out by its name. Set held_out_day to "
            "null, or move that file away."
        )
    held_out = [p for p in found["train"] if re.match(rf"day_0*{day}(?!\d)", p.name, re.IGNORECASE)]
    train = [path for path in found["train"] if path not in held_out]
    if not (held_out and train):
        raise InputError(
            f"held_out_day is {day}, so {root} must be a folder with day_{day} and other days."
        )
    return {"train": train, "valid": held_out, "test": held_out}


def _logs_in(folder: Path) -> dict[str, list[Path]]:
    with reading(folder):
        paths = [p for p in folder.iterdir() if _LOG_NAME.fullmatch(unpacked_name(p))]
    by_name = {unpacked_name(p): p for p in without_packed_copies(filter(Path.is_file, paths))}
    # Of a day that is there both whole and in parts, read only the whole.
    paths = [
        path
        for name, path in by_name.items()
        if not ((part := _PART_OF_DAY.fullmatch(name)) and part[1] in by_name)
    ]
    found = by_split(sorted(paths, key=lambda path: (len(path.stem), path.stem)))
    for path in list(filter(is_unlabelled, found.get("test", []))):
        warnings.warn(f"{path} has no labels, and is not used.")
        found["test"].remove(path)
    if not any(found.values()):
        raise InputError(f"{folder} holds no click logs. data_dir must be {_EXPECTED}.")
    return {split: paths for split, paths in found.items() if paths}
