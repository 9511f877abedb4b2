"""Reads the IDX files in which MNIST and its relatives are published."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from benchharness.errors import InputError
from benchharness.formats.files import open_bytes

_CHUNK = 2**22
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
    """An array of bytes with `rank` axes."""
    with open_bytes(path) as file:
        header = file.read(4 + 4 * rank)
        if len(header) < 4 + 4 * rank or header[:4] != bytes([0, 0, _UNSIGNED_BYTES, rank]):
            raise InputError(f"{path} is not an IDX file of bytes with {rank} axes.")
        shape = struct.unpack(f">{rank}I", header[4:])
        size, content = math.prod(shape), bytearray()
        # In pieces, since a damaged header may declare any size.
        while len(content) <= size and (chunk := file.read(_CHUNK)):
            content += chunk
    if len(content) != size or not size:
        raise InputError(
            f"{path} is damaged: it does not hold the {shape} bytes that it declares. "
            "Fetch it again."
        )
    return np.frombuffer(content, np.uint8).reshape(shape)
