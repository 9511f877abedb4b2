"""Reads text files of any size, however they were saved."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from benchharness.errors import InputError
from benchharness.formats.documents import marked_encoding
from benchharness.formats.gzipped import open_bytes

_FALLBACK = "benchharness.cp1252"


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_FALLBACK, _as_windows_1252)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Gzipped or not, with one kind of line ending. Bytes that are not UTF-8 are Windows-1252."""
    try:
        with open_bytes(path) as file:
            start = file.peek(1024)[:1024]
            encoding = marked_encoding(start)
            if encoding is None and b"\0" in start:
                raise UnicodeError
            errors = "strict" if encoding else _FALLBACK
            yield io.TextIOWrapper(file, encoding or "utf-8-sig", errors)
    except UnicodeError:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.") from None
