"""Files of fixed-size records, and the conversion of other files into them, with a cache."""

import contextlib
import fcntl
import hashlib
import os
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from benchharness.errors import InputError
from benchharness.runtime.user_cache import cache_folder

Convert = Callable[[Path], Iterable[bytes]]

_TRAILER = struct.Struct("<Q32s32s")
"""After the content: its length, its hash, and a hash of the sources' sizes and times."""
_FINISHED = struct.Struct("<Q32s32s")
"""In the journal, for each finished source: the length and hash of all so far, and its identity."""
_CHUNK = 2**20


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


def converted(kind: str, sources: Sequence[Path], dtype: np.dtype, convert: Convert) -> FlatFile:
    """Caches what `convert` yields for each source in turn, until the sources change.

    One process converts while the others wait. After a kill or an error, the next call goes on
    with the first source that was not finished. `kind` names the cache's folder.
    """
    path, stamp = _entry(kind, sources)
    file = _open_if_current(path, stamp) or _convert_once(path, stamp, sources, convert)
    file.seek(-_TRAILER.size, os.SEEK_END)
    length, content_hash, _ = _TRAILER.unpack(file.read())
    return FlatFile(file, dtype, length, content_hash, path)


def cached_bytes(kind: str, sources: Sequence[Path], compute: Callable[[], bytes]) -> bytes:
    """Like `converted`, for content that fits in memory. Its hash is checked on every read."""
    path, stamp = _entry(kind, sources)
    if (content := _read_if_current(path, stamp)) is not None:
        return content
    with _locked(path.with_suffix(".lock")) as lock:
        if (content := _read_if_current(path, stamp)) is None:
            content = compute()
            trailer = _TRAILER.pack(len(content), hashlib.sha256(content).digest(), stamp)
            with contextlib.suppress(OSError):  # On a full disk, the next run computes it again.
                path.write_bytes(content + trailer)
        if lock:
            Path(lock.name).unlink(missing_ok=True)
    return content


def stamp_of(sources: Sequence[Path]) -> bytes:
    """Changes when the size or the time of one of `sources` does."""
    try:
        return _hash([(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, sources)])
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None


def _entry(kind: str, sources: Sequence[Path]) -> tuple[Path, bytes]:
    stamp = stamp_of(sources)
    return cache_folder() / kind / _name(sources), stamp


def _name(sources: Sequence[Path]) -> str:
    return _hash([str(path.resolve()) for path in sources]).hex()


def _hash(value: object) -> bytes:
    return hashlib.sha256(b"%a" % (value,)).digest()


def _read_if_current(path: Path, stamp: bytes) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content = stored[: -_TRAILER.size]
        if stored.endswith(_TRAILER.pack(len(content), hashlib.sha256(content).digest(), stamp)):
            return content
    return None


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


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes] | None]:
    """Waits for the file's lock, and its holder may delete it. None if the cache allows no lock."""
    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            while file is None:
                opened = stack.enter_context(path.open("a+b"))
                fcntl.flock(opened, fcntl.LOCK_EX)
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(opened.fileno()), path.stat()):
                        file = opened
        yield file


def _convert_once(path: Path, stamp: bytes, sources: Sequence[Path], convert: Convert) -> IO[bytes]:
    # Named for the first source alone, so that removing a bad file does not lose the work before.
    partial = path.with_name(f"{_name(sources[:1])}.partial")
    with _locked(partial.with_suffix(".journal")) as journal, contextlib.ExitStack() as on_error:
        if (file := _open_if_current(path, stamp)) is None:
            if journal is None:
                return _convert_alone(path, stamp, sources, convert)
            file = on_error.enter_context(partial.open("a+b"))
            _append(file, journal, stamp, sources, convert)
            partial.replace(path)
        if journal:
            Path(journal.name).unlink(missing_ok=True)
        on_error.pop_all()
        return file


def _convert_alone(
    path: Path, stamp: bytes, sources: Sequence[Path], convert: Convert
) -> IO[bytes]:
    """Without a lock, the work is neither shared nor resumed. Without a cache, it is not kept."""
    try:
        (descriptor, staged), keep = tempfile.mkstemp(dir=path.parent), True
    except OSError:
        (descriptor, staged), keep = tempfile.mkstemp(), False
    with contextlib.ExitStack() as on_error, tempfile.TemporaryFile() as journal:
        file = on_error.enter_context(os.fdopen(descriptor, "w+b"))
        try:
            _append(file, journal, stamp, sources, convert)
            if keep:
                Path(staged).replace(path)
        finally:
            Path(staged).unlink(missing_ok=True)
        on_error.pop_all()
    return file


def _append(
    file: IO[bytes], journal: IO[bytes], stamp: bytes, sources: Sequence[Path], convert: Convert
) -> None:
    """Converts the sources that `journal` does not vouch for, and ends `file` with its trailer."""
    identities = [_hash((_name([source]), stamp_of([source]))) for source in sources]
    done, digest = _rewind(file, journal, identities)
    for source, identity in zip(sources[done:], identities[done:], strict=True):
        for chunk in convert(source):
            file.write(chunk)
            digest.update(chunk)
        file.flush()
        journal.write(_FINISHED.pack(file.tell(), digest.digest(), identity))
        journal.flush()
    file.write(_TRAILER.pack(file.tell(), digest.digest(), stamp))
    file.flush()
    os.fsync(file.fileno())


def _rewind(
    file: IO[bytes], journal: IO[bytes], identities: list[bytes]
) -> tuple[int, "hashlib._Hash"]:
    """Cuts both files after the last source that is unchanged and whose content is intact.

    Returns the number of sources up to there, and the hash of their content.
    """
    file.seek(0)
    journal.seek(0)
    done, end, digest = 0, 0, hashlib.sha256()
    for identity in identities:
        entry = journal.read(_FINISHED.size).ljust(_FINISHED.size)
        length, stated_digest, stated_identity = _FINISHED.unpack(entry)
        if stated_identity != identity or length < end:
            break
        extended = digest.copy()
        while chunk := file.read(min(_CHUNK, length - file.tell())):
            extended.update(chunk)
        if extended.digest() != stated_digest:
            break
        done, end, digest = done + 1, file.tell(), extended
    file.seek(file.truncate(end))
    journal.seek(journal.truncate(done * _FINISHED.size))
    return done, digest
