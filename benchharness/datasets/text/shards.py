"""Reads many files of tokens as one sequence, where they are, with few of them open."""

import bisect
import concurrent.futures
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchharness.datasets.core.data_files import FlatFile, cached_bytes, stamp_of
from benchharness.datasets.text.plausibility import MAX_VOCABULARY, check_plausible
from benchharness.datasets.text.token_files import TokenDtype, TokenLayout, layout_of
from benchharness.errors import InputError
from benchharness.formats.files import reading

_MAX_OPEN = 32
_SCANNING_THREADS = 8
_CHUNK = 2**20
_MIN_BARE_BYTES = 8
"""A shard that is cut shorter no longer shows that it had a header."""


@dataclasses.dataclass(frozen=True)
class Shard:
    path: Path
    layout: TokenLayout
    stamp: bytes
    largest: int
    digest: bytes

    @classmethod
    def scan(cls, path: Path, layout: TokenLayout) -> "Shard":
        """Reads the file only if it has changed since the last scan."""
        dtype, stamp = layout.dtype, stamp_of([path])
        kind = f"token-summary-2/{dtype.name}-{layout.offset}"
        summary = cached_bytes(kind, [path], functools.partial(_summarize, path, layout))
        largest = int.from_bytes(summary[: dtype.itemsize], "little")
        return cls(path, layout, stamp, largest, hashlib.sha256(summary).digest())

    def open(self) -> FlatFile:
        if stamp_of([self.path]) != self.stamp:
            raise InputError(f"{self.path} has changed while it was in use.")
        dtype, offset, num_bytes = self.layout
        with reading(self.path):
            return FlatFile(self.path.open("rb"), dtype, num_bytes, self.digest, self.path, offset)


class Shards:
    def __init__(self, files: Sequence[Shard]) -> None:
        self.files = files
        self.content_hash = "+".join(file.digest.hex() for file in files)
        lengths = (file.layout.num_bytes // file.layout.dtype.itemsize for file in files)
        self._starts = [0, *itertools.accumulate(lengths)]
        # A file that leaves this cache is closed once no thread reads it.
        self._open = functools.lru_cache(_MAX_OPEN)(lambda number: files[number].open())

    @classmethod
    def open_all(
        cls, found: Mapping[str, Sequence[Path]], token_dtype: TokenDtype | None
    ) -> dict[str, "Shards"]:
        """Checks every header before it scans any tokens, so that a torn shard is found at once."""
        layouts = {path: layout_of(path, token_dtype) for paths in found.values() for path in paths}
        _check_no_lost_header(layouts, token_dtype)
        for path, layout in layouts.items():
            if layout.num_bytes and not layout.offset:
                with reading(path):
                    check_plausible(path, layout.dtype, is_named=token_dtype is not None)
        with concurrent.futures.ThreadPoolExecutor(_SCANNING_THREADS) as pool:
            shards = dict(
                zip(layouts, pool.map(Shard.scan, layouts, layouts.values()), strict=True)
            )
        return {split: cls([shards[path] for path in paths]) for split, paths in found.items()}

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, span: range) -> tuple[np.ndarray, None]:
        parts = []
        while span:
            number = bisect.bisect_right(self._starts, span.start) - 1
            count = min(len(span), self._starts[number + 1] - span.start)
            parts.append(self._open(number).read([span.start - self._starts[number]], count))
            span = span[count:]
        return np.concatenate(parts), None


def _check_no_lost_header(
    layouts: Mapping[Path, TokenLayout], token_dtype: TokenDtype | None
) -> None:
    """A damaged or cut header would be read as tokens. `token_dtype` vouches for bare shards."""
    if not any(layout.offset for layout in layouts.values()):
        return
    for path, (_, offset, num_bytes) in layouts.items():
        if not offset and (token_dtype is None or num_bytes < _MIN_BARE_BYTES):
            raise InputError(
                f"{path} has {num_bytes:,} bytes, and not the header that the other shards have. "
                "Copy it again, or for bare tokens set token_dtype."
            )


def _summarize(path: Path, layout: TokenLayout) -> bytes:
    """The largest token, followed by a hash of all."""
    largest, digest, dtype = 0, hashlib.sha256(), layout.dtype
    with reading(path), path.open("rb") as file:
        file.seek(layout.offset)
        while chunk := file.read(_CHUNK):
            tokens = np.frombuffer(chunk, dtype)
            smallest, largest = int(tokens.min()), max(largest, int(tokens.max()))
            if smallest < 0 or largest >= MAX_VOCABULARY:
                advice = "" if layout.offset else " Is token_dtype right?"
                raise InputError(
                    f"read as {dtype.name}, {path} has the token "
                    f"{smallest if smallest < 0 else largest}, but tokens run from 0 to below "
                    f"{MAX_VOCABULARY:,}.{advice}"
                )
            digest.update(chunk)
    return largest.to_bytes(dtype.itemsize, "little") + digest.digest()
