"""Criteo's click logs: a label, 13 counts and 26 categories on each line."""

import itertools
import math
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np

from benchharness.datasets import format_1
from benchharness.datasets.core.data_files import FlatFile, converted
from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.split_names import describe_origin, files_by_split
from benchharness.datasets.core.splits import Batch, Split, hold_out_tenths
from benchharness.datasets.tabular.cells import MISSING, binary_label, is_missing
from benchharness.errors import InputError
from benchharness.formats.delimited import NumberedRow, open_rows
from benchharness.hyperparameters.bounds import Check, PositiveInt
from benchharness.registry import datasets

_COUNTS, _CATEGORIES = 13, 26
_WIDTH = 1 + _COUNTS + _CATEGORIES
_PACKED = struct.Struct(f"<f{_COUNTS}f{_CATEGORIES}I")
_RECORD = np.dtype([("label", "<f4"), ("counts", "<f4", _COUNTS), ("hashes", "<u4", _CATEGORIES)])
_COLUMNS = ["label", *(f"i{n + 1}" for n in range(_COUNTS))]
_COLUMNS += [f"c{n + 1}" for n in range(_CATEGORIES)]
_PART_OF_DAY = re.compile(r"(day_\d+)(?:[_-]\d+)+(?:\.gz)?", re.IGNORECASE)
_LOG_NAME = re.compile(
    r"day_\d+([_-]\d+)*(\.gz)?|(?!readme|\.).*\.(txt|tsv|csv)(\.gz)?", re.IGNORECASE
)
_EXPECTED = "a click log, or a folder of them such as day_0.gz"
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\s]\d{3})+")
_ROWS_PER_CHUNK = 4096

VocabSizes = Annotated[
    tuple[PositiveInt, ...],
    Check("26 sizes that sum to below 2^31", lambda v: len(v) == _CATEGORIES and sum(v) < 2**31),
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
def criteo1tb(location: Location, *, vocab_sizes: VocabSizes = (1024,) * _CATEGORIES) -> Dataset:
    """Counts become log(1 + x), with 0 for missing or negative ones. Categories are hashed."""
    root = location.existing("criteo1tb", _EXPECTED)
    splits: dict[str, Split] = {}
    found = {"train": [root]} if root.is_file() else _logs_in(root)
    for split, paths in found.items():
        logs = converted("clicks-1", paths, _RECORD, _convert)
        splits[split] = _Clicks(logs, vocab_sizes)
    spec = DataSpec(
        input_shape=(_COUNTS + _CATEGORIES,),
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
    for path in list(filter(_is_unlabelled, found.get("test", []))):
        warnings.warn(f"{path} has no labels, and is not used.", stacklevel=1)
        found["test"].remove(path)
    if not any(found.values()):
        raise InputError(f"{folder} holds no click logs. data_dir must be {_EXPECTED}.")
    return {split: paths for split, paths in found.items() if paths}


def _is_unlabelled(path: Path) -> bool:
    """As Kaggle's test set is: every line lacks one cell, or the header lacks the label."""
    with open_rows(path) as (_, rows):
        first = [cells for _, cells in itertools.islice(rows, 100)]
    if not first:
        return False
    names = {cell.lower() for cell in first[0]}
    has_id_for_label = len(names) == _WIDTH and names - set(_COLUMNS[1:]) == {"id"}
    return has_id_for_label or all(len(cells) == _WIDTH - 1 for cells in first)


def _convert(path: Path) -> Iterator[bytes]:
    with open_rows(path) as (_, rows):
        records = (_pack(path, row) for row in _body(path, rows))
        while chunk := b"".join(itertools.islice(records, _ROWS_PER_CHUNK)):
            yield chunk


def _body(path: Path, rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """The rows below any title or header, with the columns in the log's own order."""
    order, header, is_empty = None, None, True
    for line, cells in rows:
        if is_empty and order is None and binary_label(cells[0]) is None:
            names = [cell.lower() for cell in cells]
            if set(_COLUMNS) <= set(names):
                order, header = [names.index(name) for name in _COLUMNS], cells
                continue
            # A title, or a header of other names: unlike a record, it has no number in it.
            if not any(re.fullmatch(r"-?[\d.,]+", cell) for cell in cells):
                header = cells
                continue
        if cells == header:
            continue
        width = len(header) if order and header else _WIDTH
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but a click log has a label, "
                f"{_COUNTS} counts and {_CATEGORIES} categories."
            )
        is_empty = False
        yield line, [cells[i] for i in order] if order else cells[:_WIDTH]
    if is_empty:
        raise InputError(f"{path} holds no click records.")


def _pack(path: Path, row: NumberedRow) -> bytes:
    line, cells = row
    if (label := binary_label(cells[0])) not in (0, 1):
        raise InputError(f"{path}, line {line}: the label must be 0 or 1, not {cells[0]!r:.40}.")
    try:
        counts = [max(_count(cell), 0) if cell else 0 for cell in cells[1 : 1 + _COUNTS]]
    except ValueError as error:
        raise InputError(f"{path}, line {line}: {error}") from None
    names = map(str.lower, cells[1 + _COUNTS :])
    hashes = [0 if name in MISSING else zlib.crc32(name.encode()) for name in names]
    return _PACKED.pack(label, *counts, *hashes)


def _count(cell: str) -> float:
    """Counts are integers, so 1.234 has a thousands separator and 12.0 has a decimal mark."""
    if cell.isdecimal() and len(cell) < 38:
        return int(cell)
    if is_missing(cell):
        return 0
    if _GROUPED.fullmatch(cell) and re.fullmatch(r"\d+[.,]000", cell):
        raise ValueError(f"the count {cell} could have decimals or thousands. Remove the mark.")
    try:
        value = float(
            re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell.replace(",", ".")
        )
    except ValueError:
        value = math.nan
    if not (value.is_integer() and abs(value) < 1e38):
        raise ValueError(f"a count must be a whole number, not {cell!r:.40}.")
    return value
