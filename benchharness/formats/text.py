"""Turns bytes into text, for whole files and for streams."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import charset_normalizer

from benchharness.errors import InputError
from benchharness.formats.files import open_bytes, read_bytes

MAX_BYTES = 4_000_000

_WIDE = ("utf_16", "utf_32")  # Only with a byte-order mark.
_NARROW = ("utf_8", "cp1252")
_PIECE = re.compile(rb"[\x80-\xff][\x80-\xbf]*")  # Ends where no character can be cut in two.
_BLOCK_BYTES = 2**16


def encoding_of(content: bytes, accepted: tuple[str, ...] = _WIDE + _NARROW) -> str | None:
    """The first of the `accepted` encodings in which `content` is valid, if there is one."""
    # An empty sample turns off the statistics, which take odd but valid UTF-8 for Windows-1252.
    match = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=list(accepted), preemptive_behaviour=False
    ).best()
    return match.encoding if match and match.encoding in accepted else None


def read_text(path: Path, max_bytes: int | None = MAX_BYTES) -> str:
    """A whole file, which has one encoding."""
    content = read_bytes(path, max_bytes)
    encoding = encoding_of(content)
    if not encoding or "\0" in (text := content.decode(encoding)):
        raise InputError(f"{path} is not a text file in a known encoding. Save it as UTF-8.")
    return text.removeprefix("\ufeff")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Streams a file of any size, compressed or not, with `\\n` as its line ending."""
    try:
        with open_bytes(path) as file:
            start = file.peek(1024)[:1024]
            # A byte-order mark has four bytes or two.
            if wide := encoding_of(start[:4], _WIDE) or encoding_of(start[:2], _WIDE):
                yield io.TextIOWrapper(file, wide)
            elif b"\0" in start:
                raise UnicodeError
            else:
                yield io.TextIOWrapper(_Utf8Blocks(file), "utf-8-sig")  # type: ignore[type-var]
    except UnicodeError:
        raise InputError(
            f"{path} is not text in a known encoding. Save it as UTF-8, plain or compressed with "
            "gzip or xz."
        ) from None


def bounded_lines(file: IO[str], path: Path, max_length: int) -> Iterator[str]:
    """Refuses a longer line before it is in memory."""
    while line := file.readline(max_length):
        if len(line) == max_length:
            raise InputError(f"{path} has a line of over {max_length:,} characters.")
        yield line.removeprefix("\ufeff")  # Joined files keep each one's byte-order mark.


def stripped_lines(path: Path, max_length: int) -> Iterator[str]:
    with open_text(path) as file:
        for line in bounded_lines(file, path, max_length):
            yield line.strip().removesuffix("\x1a")  # DOS's end-of-file mark.


class _Utf8Blocks(io.BufferedIOBase):
    """Converts piece by piece, since joined files may mix UTF-8 and Windows-1252."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        block = self._file.read(_BLOCK_BYTES)
        if block.isascii():
            return block
        for _ in range(3):  # Do not cut a character in two.
            if b"\x80" <= self._file.peek(1)[:1] < b"\xc0":
                block += self._file.read(1)
        if encoding_of(block, _NARROW) == "utf_8":
            return block
        return _PIECE.sub(lambda piece: _as_utf8(piece[0]), block)


@functools.lru_cache(4096)
def _as_utf8(piece: bytes) -> bytes:
    if not (encoding := encoding_of(piece, _NARROW)):
        raise UnicodeError
    return piece.decode(encoding).encode()
