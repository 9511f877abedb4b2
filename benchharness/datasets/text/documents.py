"""Streams the documents of a text file, of JSON Lines or of Parquet."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

from benchharness.errors import InputError, suggestion
from benchharness.formats.files import check_expansion, open_bytes
from benchharness.formats.text import open_text, stripped_lines

Kind = Literal["plain", "json", "parquet"]

_PACKED = r"(\.gz|\.xz)"
_NAMES: dict[Kind, str] = {
    "plain": rf".*\.txt{_PACKED}?",
    # C4 and Dolma call theirs .json.gz. A plain .json is more often a folder's description.
    "json": rf".*\.(jsonl|ndjson){_PACKED}?|.*\.json{_PACKED}",
    "parquet": rf".*\.parquet{_PACKED}?",
}
_PIECE = 2**16
_MAX_LINE = 100_000_000
_PARQUET_ROWS = 16


def kind_of(path: Path) -> Kind | None:
    return next((k for k, name in _NAMES.items() if re.fullmatch(name, path.name.lower())), None)


def has_records(path: Path) -> bool:
    """Whether it holds many documents. A file of any other name is one text."""
    return kind_of(path) in ("json", "parquet")


def read_pieces(path: Path, column: str) -> Iterator[str | None]:
    """The text in pieces of bounded length, with None after each document that is not empty."""
    documents: Iterable[Iterable[str]] = [read_plain(path)]
    if has_records(path):
        texts = _from_json(path, column) if kind_of(path) == "json" else _from_parquet(path, column)
        documents = ((text[i : i + _PIECE] for i in range(0, len(text), _PIECE)) for text in texts)
    for document in documents:
        piece = None
        for piece in document:
            yield piece
        if piece:
            yield None


def read_plain(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while piece := file.read(_PIECE):
            yield piece


def _from_json(path: Path, column: str) -> Iterator[str]:
    record = None
    for number, line in enumerate(stripped_lines(path, _MAX_LINE), 1):
        if not line:
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise InputError(
                f"{where} is not JSON ({reason}). JSON Lines has one whole object on each line."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f'{where} must be an object, such as {{"{column}": "..."}}.')
        _check_has(column, list(record), where)
        yield _checked_text(record[column], column, where)
    if record is None:
        raise InputError(f"{path} is empty. Export it again, or move it away.")


def _from_parquet(path: Path, column: str) -> Iterator[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _seekable(path) as file:
        size, length, advice = file.seek(0, os.SEEK_END), 0, "save it as JSON Lines"
        try:
            # With a buffer, a row group is not read whole.
            table = pq.ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            _check_has(column, table.schema_arrow.names, str(path))
            check_expansion(path, size, _declared_size(table.metadata), advice)
            batches = table.iter_batches(_PARQUET_ROWS, columns=[column], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            number = 0
            for number, value in enumerate(values, 1):
                text = _checked_text(value, column, f"{path}, row {number}")
                # A text that repeats is stored, and declared, only once.
                check_expansion(path, size, length := length + len(text), advice)
                yield text
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{path} is damaged, or is not Parquet: {error}") from None
        if number != table.metadata.num_rows:
            raise InputError(f"{path} is damaged: it does not have the rows that it declares.")


def _declared_size(metadata: Any) -> int:
    """In bytes, with one more for each row, since any number of nulls takes no room."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    # Of all columns, since pyarrow aborts the process if asked about a damaged one.
    return sum(group.total_byte_size + group.num_rows for group in groups)


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """Parquet is read from its end, so a compressed file is unpacked first."""
    with open_bytes(path) as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            yield unpacked


def _check_has(column: str, names: list[str], where: str) -> None:
    if column not in names:
        raise InputError(
            f"{where} has no {column!r}, only {names!r:.200}. Set text_column."
            + suggestion(column, names)
        )
    if names.count(column) > 1:
        raise InputError(f"{where} has two columns named {column}.")


def _checked_text(value: Any, column: str, where: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{where}: {column} must be text, not {value!r:.60}. Set text_column.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where}: {column} has half of a surrogate pair, {value[error.start]!r}. Remove it."
        ) from None
    return value
