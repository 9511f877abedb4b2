"""Random access to the records of TFRecord and ArrayRecord shards, without TensorFlow."""

import abc
import bisect
import functools
import hashlib
import itertools
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from benchharness.datasets.core.data_files import cached_bytes
from benchharness.errors import InputError
from benchharness.formats.files import reading

_HEADER = struct.Struct("<QI")  # A TFRecord's length, and that length's checksum.
_FOOTER = struct.Struct("<I")  # Its content's checksum.
_OPEN_READERS = 128  # Well below the usual limit on open files, which ImageNet's shards exceed.


class Shards(abc.ABC):
    """Several files of records as one thread-safe sequence of bytes."""

    def __init__(self, paths: Sequence[Path], lengths: Sequence[int]) -> None:
        self.paths = list(paths)
        self._starts = [0, *itertools.accumulate(lengths)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> bytes:
        if not 0 <= index < len(self):
            raise IndexError(index)
        try:
            return self._read(*self._locate(index))
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot read {self.describe(index)}: {error}.") from None

    def describe(self, index: int) -> str:
        shard, position = self._locate(index)
        return f"record {position} of {self.paths[shard]}"

    def fingerprint(self) -> str:
        """Hashes the size of every shard, and the content of a few records."""
        digest = hashlib.sha256(b"%a" % [path.stat().st_size for path in self.paths])
        for index in range(0, len(self), len(self) // 16 + 1):
            digest.update(self[index])
        return f"{len(self)}:{digest.hexdigest()[:16]}"

    def _locate(self, index: int) -> tuple[int, int]:
        shard = bisect.bisect_right(self._starts, index) - 1
        return shard, index - self._starts[shard]

    @abc.abstractmethod
    def _read(self, shard: int, position: int) -> bytes: ...


class TFRecordShards(Shards):
    """The format has no index, so each shard is scanned once and its offsets are cached."""

    def __init__(self, paths: Sequence[Path]) -> None:
        with ThreadPoolExecutor(8) as pool:  # On a network disk, scanning is mostly waiting.
            self._offsets = list(pool.map(_offsets, paths))
        super().__init__(paths, [len(offsets) - 1 for offsets in self._offsets])

    def _read(self, shard: int, position: int) -> bytes:
        start, end = self._offsets[shard][position : position + 2].tolist()
        with self.paths[shard].open("rb", buffering=0) as file:
            file.seek(start + _HEADER.size)
            framed = file.read(end - start - _HEADER.size)
        record = framed[: -_FOOTER.size]
        if framed[-_FOOTER.size :] != _FOOTER.pack(_masked_crc(record)):
            raise ValueError("its checksum is wrong, so the file is damaged")
        return record


class ArrayRecordShards(Shards):
    def __init__(self, paths: Sequence[Path]) -> None:
        self._lock = threading.Lock()
        self._reader = functools.lru_cache(_OPEN_READERS)(_open_array_record)
        super().__init__(paths, [self._reader(path).num_records() for path in paths])

    def _read(self, shard: int, position: int) -> bytes:
        with self._lock:
            return self._reader(self.paths[shard]).read([position])[0]


def _open_array_record(path: Path) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        reader = ArrayRecordReader(
            str(path), options="readahead_buffer_size:0", file_reader_buffer_size=2**15
        )
        if not reader.ok():
            reader.close()  # Only this raises the reason.
    except RuntimeError as error:
        raise InputError(f"cannot read the ArrayRecord file {path}: {error}.") from None
    return reader


def _masked_crc(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _offsets(path: Path) -> np.ndarray:
    """The offset of each record, followed by the file's size."""
    with reading(path):
        return np.frombuffer(cached_bytes("tfrecord-offsets-1", [path], lambda: _scan(path)), "<i8")


def _scan(path: Path) -> bytes:
    offsets, size = [0], path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while (start := offsets[-1]) < size:
            file.seek(start)
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            length, crc = _HEADER.unpack(header)
            offsets.append(start + _HEADER.size + length + _FOOTER.size)
            if crc != _masked_crc(header[:8]) or offsets[-1] > size:
                raise InputError(
                    f"{path} is cut short, damaged or not an uncompressed TFRecord file: "
                    f"record {len(offsets) - 2}, at byte {start}, cannot be read."
                )
    return np.array(offsets, "<i8").tobytes()
