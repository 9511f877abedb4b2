"""Opens the user's files, plain or compressed with gzip or xz, with errors that name the file."""

import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchharness.errors import InputError

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\0": lzma.open}
_MAX_RATIO = 100
_ANY_RATIO_UP_TO = 10_000_000


class _Unpacked(io.RawIOBase):
    """A stream that refuses to expand beyond `_MAX_RATIO` times its packed size."""

    def __init__(self, packed: io.BufferedReader, file: io.BufferedIOBase, path: Path) -> None:
        self._packed, self._file, self._path, self._num_bytes = packed, file, path, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer)
        self._num_bytes += count
        check_expansion(self._path, self._packed.tell(), self._num_bytes, "unpack it first")
        # Of joined xz streams, `lzma` takes one that begins damaged for the end of the file.
        if not count and self._packed.peek(1):
            raise lzma.LZMAError("what follows its first part cannot be unpacked")
        return count


def check_expansion(path: Path, packed_size: int, size: int, advice: str) -> None:
    if size > max(_ANY_RATIO_UP_TO, _MAX_RATIO * packed_size):
        raise InputError(
            f"{path} unpacks to over {_MAX_RATIO} times its size. If that is right, {advice}."
        )


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Turns a failed read in the block into an `InputError` that names `path`."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is damaged: {error}. Fetch it again.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None


def read_bytes(path: Path, max_bytes: int | None) -> bytes:
    """A whole file, as it is. A pipe shows its size only as it is read."""
    with reading(path), path.open("rb") as file:
        if max_bytes is None:
            return file.read()
        if path.stat().st_size > max_bytes or len(content := file.read(max_bytes + 1)) > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
        return content


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Unpacks the file if it is gzip or xz. Read errors in the block become `InputError`."""
    with reading(path), path.open("rb") as file:
        start = file.peek(6)
        unpack = next((f for magic, f in _UNPACKERS.items() if start.startswith(magic)), None)
        yield io.BufferedReader(_Unpacked(file, unpack(file), path), 2**16) if unpack else file
