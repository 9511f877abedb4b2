"""Turns bytes into text, for whole files and for streams."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from benchharness.errors import InputError
from benchharness.formats.files import open_bytes, read_bytes

MAX_BYTES = 4_000_000

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
_SAMPLE_BYTES = 200_000
# A Latin, Greek or Cyrillic letter, a symbol, a byte-order mark, or two letters of another script.
_UTF_8 = re.compile(
    rb"[\xc2-\xc5\xcc-\xd1\xe2\xef\xf0][\x80-\xbf]|([\xc6-\xf4][\x80-\xbf]{1,3}){2}"
)


def read_text(path: Path, max_bytes: int | None = MAX_BYTES) -> str:
    content = read_bytes(path, max_bytes)
    with _decoded(io.BufferedReader(io.BytesIO(content)), path, len(content) + 1, "") as file:
        return _without_nul(file.read(), path)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Streams a file of any size, compressed or not, with `\\n` as its line ending."""
    with open_bytes(path) as packed, _decoded(packed, path, _SAMPLE_BYTES, None) as file:
        yield file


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


@contextlib.contextmanager
def _decoded(file: Any, path: Path, sample_bytes: int, newline: str | None) -> Iterator[IO[str]]:
    """Decodes strictly, in the encoding of the first `sample_bytes`."""
    file = io.BufferedReader(file, sample_bytes)
    sample = file.peek()
    try:
        encoding = _encoding_of(sample)
        _without_nul(sample[:1024].decode(encoding or "utf-8", "ignore"), path)
        if not encoding:
            raise UnicodeError
        checked = _Unmixed(file) if encoding == "cp1252" else file
        yield io.TextIOWrapper(checked, encoding, newline=newline)
    except UnicodeDecodeError as error:
        place = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InputError(
            f"{path} mixes encodings or is damaged, at {place!r}. Save it as UTF-8."
        ) from None
    except UnicodeError:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.") from None


def _without_nul(text: str, path: Path) -> str:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path} is not text: line {line} has a NUL byte, as in a binary file or in UTF-16 "
            "without a byte-order mark. Save it as UTF-8."
        )
    return text


def _encoding_of(sample: bytes) -> str | None:
    if sample.isascii():  # Spares most commands the 0.2 s that chardet takes to load.
        return "utf-8"
    import chardet

    return chardet.detect(
        sample, max_bytes=len(sample), include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]


class _Unmixed(io.BufferedReader):
    """Refuses UTF-8 within Windows-1252, which would decode without an error, as Ã© for é."""

    def read(self, size: int | None = -1) -> bytes:
        block = super().read(size)
        if found := _UTF_8.search(block):
            raise UnicodeDecodeError("cp1252", block, *found.span(), "it is UTF-8")
        return block

    read1 = read
