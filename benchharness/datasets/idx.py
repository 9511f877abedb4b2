"""Reads the IDX files in which MNIST and its relatives are published."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from benchharness.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_COMPRESSION = 1032  # The most that deflate can achieve.
_UNSIGNED_BYTES = 0x08


def find_idx(folder: Path, stem: str) -> Path | None:
    """The file such as `train-images-idx3-ubyte.gz`, however an unpacking tool renamed it."""
    name = re.compile(rf"{stem}[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
    for pattern in ("*", "*idx*/*"):  # Some tools unpack each file into a folder of its name.
        for path in sorted(folder.glob(pattern)):
            if name.fullmatch(path.name) and path.is_file():
                return path
    return None


def read_idx(path: Path, rank: int) -> np.ndarray:
    """An array of bytes with `rank` axes. The content, not the name, says if it is gzipped."""
    try:
        with path.open("rb") as raw:
            is_gzipped = raw.peek(2)[:2] == _GZIP_MAGIC
            file = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            header = file.read(4 + 4 * rank)
            if len(header) < 4 + 4 * rank or header[:4] != bytes([0, 0, _UNSIGNED_BYTES, rank]):
                raise InputError(f"{path} is not an IDX file of bytes with {rank} axes.")
            shape = struct.unpack(f">{rank}I", header[4:])
            size = math.prod(shape)
            room = path.stat().st_size * (_MAX_COMPRESSION if is_gzipped else 1)
            content = file.read(min(size, room) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}. Fetch it again.") from None
    if len(content) != size or not size:
        raise InputError(
            f"{path} is damaged: it does not hold the {shape} bytes that it declares. "
            "Fetch it again."
        )
    return np.frombuffer(content, np.uint8).reshape(shape)
