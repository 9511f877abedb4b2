"""Reads text files of any size, however they were saved."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from benchharness.documents import marked_encoding
from benchharness.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_FALLBACK = "benchharness.cp1252"


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_FALLBACK, _as_windows_1252)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Gzipped or not, with one kind of line ending. Bytes that are not UTF-8 are Windows-1252."""
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw
            start = file.peek(1024)[:1024]
            encoding = marked_encoding(start)
            if encoding is None and b"\0" in start:
                raise UnicodeError
            errors = "strict" if encoding else _FALLBACK
            yield io.TextIOWrapper(file, encoding or "utf-8-sig", errors)
    except UnicodeError:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None
