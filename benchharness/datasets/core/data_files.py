"""Files of fixed-size records, and the conversion of other files into them, with a cache."""

import contextlib
import hashlib
import os
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from benchharness.errors import InputError
from benchharness.runtime.user_cache import cache_folder

_TRAILER = struct.Struct("<Q32s32s")
"""After the content: its length, its hash, and a hash of the sources' sizes and times."""


class FlatFile:
    """Thread-safe reads of fixed-size records. A memory map would add them to resident memory."""

    def __init__(
        self,
        file: IO[bytes],
        dtype: np.dtype,
        num_bytes: int,
        digest: bytes,
        path: Path,
        offset: int = 0,
    ) -> None:
        self._file, self._dtype, self._path, self._offset = file, dtype, path, offset
        self._length = num_bytes // dtype.itemsize
        self.content_hash = digest.hex()
        weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self._length

    def read(self, starts: Iterable[int], count: int = 1) -> np.ndarray:
        """`count` records from each of `starts`, joined."""
        descriptor, size = self._file.fileno(), self._dtype.itemsize
        parts = [
            os.pread(descriptor, count * size, self._offset + start * size) for start in starts
        ]
        content = b"".join(parts)
        if len(content) != len(parts) * count * size:
            raise InputError(f"{self._path} has become shorter while it was in use.")
        return np.frombuffer(content, self._dtype)


def converted(
    kind: str, sources: Sequence[Path], dtype: np.dtype, convert: Callable[[], Iterable[bytes]]
) -> FlatFile:
    """Caches what `convert` yields until `sources` change. `kind` names the cache's folder."""
    path, stamp = _entry(kind, sources)
    file = _open_if_current(path, stamp) or _write(path, stamp, convert())
    file.seek(-_TRAILER.size, os.SEEK_END)
    length, content_hash, _ = _TRAILER.unpack(file.read())
    return FlatFile(file, dtype, length, content_hash, path)


def cached_bytes(kind: str, sources: Sequence[Path], compute: Callable[[], bytes]) -> bytes:
    """Like `converted`, for content that fits in memory. Its hash is checked on every read."""
    path, stamp = _entry(kind, sources)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content = stored[: -_TRAILER.size]
        if stored.endswith(_TRAILER.pack(len(content), hashlib.sha256(content).digest(), stamp)):
            return content
    content = compute()
    with contextlib.suppress(OSError):  # On a full disk, the next run computes it again.
        _write(path, stamp, [content]).close()
    return content


def _entry(kind: str, sources: Sequence[Path]) -> tuple[Path, bytes]:
    """The cache entry's path, and a stamp that changes when `sources` do."""
    try:
        stamp = _hash([(path.stat().st_size, path.stat().st_mtime_ns) for path in sources])
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    name = _hash([str(path.resolve()) for path in sources]).hex()
    return cache_folder() / kind / name, stamp


def _hash(value: object) -> bytes:
    return hashlib.sha256(b"%a" % (value,)).digest()


def _open_if_current(path: Path, stamp: bytes) -> IO[bytes] | None:
    try:
        file = path.open("rb")
    except OSError:
        return None
    length = file.seek(max(file.seek(0, os.SEEK_END) - _TRAILER.size, 0))
    stated_length, _, stated_stamp = _TRAILER.unpack(file.read().ljust(_TRAILER.size))
    if (stated_length, stated_stamp) == (length, stamp):
        return file
    file.close()
    return None


def _write(path: Path, stamp: bytes, chunks: Iterable[bytes]) -> IO[bytes]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, staged = tempfile.mkstemp(dir=path.parent)
        keep = True
    except OSError:  # Without a cache folder, the next run converts again.
        (descriptor, staged), keep = tempfile.mkstemp(), False
    file, digest = os.fdopen(descriptor, "w+b"), hashlib.sha256()
    try:
        for chunk in chunks:
            file.write(chunk)
            digest.update(chunk)
        file.write(_TRAILER.pack(file.tell(), digest.digest(), stamp))
        file.flush()
        os.fsync(descriptor)
        if keep:
            Path(staged).replace(path)
    except BaseException:
        file.close()
        raise
    finally:
        Path(staged).unlink(missing_ok=True)
    return file
