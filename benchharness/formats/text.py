"""Turns bytes into text, for whole files and for streams."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from benchharness.errors import InputError
from benchharness.formats.files import open_bytes, read_bytes

MAX_BYTES = 4_000_000

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
_BLOCK_BYTES = 2**16
# A Latin, Greek or Cyrillic letter, a symbol, a byte-order mark, or two letters of another script.
_UTF_8 = re.compile(
    rb"[\xc2-\xc5\xcc-\xd1\xe2\xef\xf0][\x80-\xbf]|([\xc6-\xf4][\x80-\xbf]{1,3}){2}"
)


def read_text(path: Path, max_bytes: int | None = MAX_BYTES) -> str:
    return _without_nul("".join(_decoded([read_bytes(path, max_bytes)], path)), path)


@contextlib.contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Streams a file of any size, compressed or not, with `newline` as for `open`."""
    with open_bytes(path) as file:
        # Whole lines where possible, so that chardet sees no half of a character.
        blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
        stream = io.BufferedReader(_Utf8Stream(_decoded(blocks, path)))
        yield io.TextIOWrapper(stream, "utf-8", newline=newline)


def bounded_lines(file: IO[str], path: Path, max_length: int) -> Iterator[str]:
    """Refuses a longer line before it is in memory."""
    while line := file.readline(max_length):
        if len(line) == max_length:
            raise InputError(f"{path} has a line of over {max_length:,} characters.")
        yield line.removeprefix("\ufeff")  # Joined files keep each one's byte-order mark.


def stripped_lines(path: Path, max_length: int) -> Iterator[str]:
    """A stray carriage return is a space, unless most lines end in one, as on an old Mac."""
    with open_text(path, newline="\n") as file:
        start = file.buffer.peek()  # type: ignore[attr-defined]
        if len(re.findall(rb"\r[^\r\n]", start)) > 2 * start.count(b"\n"):
            file.reconfigure(newline=None)
        for line in bounded_lines(file, path, max_length):
            yield line.strip().replace("\r", " ").removesuffix("\x1a")  # DOS's end-of-file mark.


def _decoded(blocks: Iterable[bytes], path: Path) -> Iterator[str]:
    """Decodes strictly. If the text starts as ASCII, a later block decides its encoding."""
    import chardet

    encoding, decoder = "", None
    try:
        for block in blocks:
            if decoder is None or (encoding == "ascii" and not block.isascii()):
                found = chardet.detect(
                    block,
                    max_bytes=len(block) or 1,
                    include_encodings=_ENCODINGS,
                    compat_names=False,
                )
                # chardet takes text with a control character, such as DOS's last byte, for binary.
                encoding = found["encoding"] or "utf-8"
                if decoder is None:
                    _without_nul(block[:1024].decode(encoding, "ignore"), path)
                decoder = codecs.getincrementaldecoder(encoding)()
            # UTF-8 within Windows-1252 would decode without an error, as Ã© for é.
            if encoding == "cp1252" and (mixed := _UTF_8.search(block)):
                raise UnicodeDecodeError(encoding, block, *mixed.span(), "it is UTF-8")
            yield decoder.decode(block)
        if decoder:
            yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        place = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InputError(
            f"{path} mixes encodings or is damaged, at {place!r}. Save it as UTF-8."
        ) from None


class _Utf8Stream(io.RawIOBase):
    """Pieces of text as a file, since `TextIOWrapper` cannot change its encoding midway."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces, self._unread = filter(None, pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._unread.readinto(buffer):
            return count
        self._unread = io.BytesIO(next(self._pieces, "").encode())
        return self._unread.readinto(buffer)


def _without_nul(text: str, path: Path) -> str:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path} is not text: line {line} has a NUL byte, as in a binary file or in UTF-16 "
            "without a byte-order mark. Save it as UTF-8."
        )
    return text
