"""Files of tokens: bare, or after the header that llm.c writes."""

import bisect
import functools
import hashlib
import itertools
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from benchharness import legacy
from benchharness.datasets.core.data_files import FlatFile, cached_bytes
from benchharness.errors import InputError
from benchharness.formats.files import reading

TokenDtype = Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]

_CHUNK = 2**20
_MAX_VOCABULARY = 2**24
_UINT16 = np.dtype("<u2")
_HEADER_BYTES = 1024
_LLM_C_DTYPES: dict[tuple[int, int], np.dtype] = {
    (20240520, 1): _UINT16,
    (20240801, 7): np.dtype("<u4"),
}
"""By the header's magic number and version: for GPT-2, and for Llama 3."""
_CONTAINERS = {
    b"\x93NUMPY": "a .npy file",
    b"PK\x03\x04": "a ZIP archive",
    b"\x1f\x8b\x08": "gzipped",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY": "compressed with bzip2",
    b"\x89HDF": "an HDF5 file",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"MMIDIDX": "Megatron's index",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
}


class Shards:
    """The tokens of several files, read as one sequence."""

    def __init__(self, files: Sequence[FlatFile]) -> None:
        self._files = files
        self._starts = [0, *itertools.accumulate(map(len, files))]
        self.content_hash = "+".join(file.content_hash for file in files)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, span: range) -> np.ndarray:
        parts = []
        while span:
            number = bisect.bisect_right(self._starts, span.start) - 1
            count = min(len(span), self._starts[number + 1] - span.start)
            parts.append(self._files[number].read([span.start - self._starts[number]], count))
            span = span[count:]
        return np.concatenate(parts)


def open_tokens(path: Path, token_dtype: TokenDtype | None) -> tuple[FlatFile, int]:
    """The tokens, and the size of their vocabulary."""
    with reading(path):
        size = path.stat().st_size
        dtype, offset = _layout(path, size, token_dtype)
        summarize = functools.partial(_summarize, path, dtype, offset)
        summary = cached_bytes(f"token-summary-2/{dtype.name}-{offset}", [path], summarize)
        digest = hashlib.sha256(summary).digest()
        file = FlatFile(path.open("rb"), dtype, size - offset, digest, path, offset)
    return file, int.from_bytes(summary[: dtype.itemsize], "little") + 1


def _layout(path: Path, size: int, token_dtype: TokenDtype | None) -> tuple[np.dtype, int]:
    """The tokens' dtype, and the byte at which they start."""
    with path.open("rb") as file:
        start = file.read(_CHUNK)
    for prefix, container in _CONTAINERS.items():
        if start.startswith(prefix):
            legacy.refuse(f"{path} is {container}. Save bare tokens, with NumPy's `tofile`.")
    magic, version, count = struct.unpack("<3i", start[:12].ljust(12))
    if (dtype := _LLM_C_DTYPES.get((magic, version))) is not None:
        if legacy.keeps(f"llm.c's header in {path} is read as tokens"):
            return _UINT16, 0
        if token_dtype not in (None, dtype.name):
            raise InputError(
                f"token_dtype is {token_dtype}, but {path}'s header says {dtype.name}."
            )
        if size != _HEADER_BYTES + count * dtype.itemsize:
            raise InputError(
                f"the header of {path} counts {count:,} tokens of {dtype.name}, but the file has "
                f"{size:,} bytes. Copy it again, and keep shards as separate files."
            )
        return dtype, _HEADER_BYTES
    is_padded = size > _HEADER_BYTES and not any(start[32:_HEADER_BYTES])
    if is_padded and 2000_00_00 < magic < 2100_00_00:  # llm.c's magic numbers are dates.
        legacy.refuse(
            f"{path} has a header of an unknown kind (magic number {magic}, version {version}). "
            "Save its tokens bare, with NumPy's `tofile`."
        )
        return _UINT16, 0
    dtype = np.dtype(token_dtype or "uint16").newbyteorder("<")
    if size % dtype.itemsize:
        amount = "an odd number of" if dtype.itemsize == 2 else f"{size:,}"
        raise InputError(
            f"{path} has {amount} bytes, so it is not tokens of {dtype.name}. Set token_dtype."
        )
    if token_dtype is None and start:
        _check_is_uint16(path, np.frombuffer(start, _UINT16))
    return dtype, 0


def _check_is_uint16(path: Path, tokens: np.ndarray) -> None:
    advice = "Set token_dtype to the type that it was saved in, even if that is uint16."
    if _are_floats(tokens) or (tokens.any() and len(tokens) > 16 and not (tokens & 255).any()):
        legacy.refuse(
            f"{path} seems to hold floats or big-endian numbers. Save the tokens as little-endian "
            "integers, and set token_dtype."
        )
    elif _are_halves(tokens):
        legacy.refuse(f"{path} seems to hold tokens of 32 or 64 bits. {advice}")
    elif _are_pairs_of_bytes(tokens):
        legacy.refuse(f"{path} seems to hold tokens of 8 bits. {advice}")
    elif _are_big_endian(tokens):
        legacy.refuse(
            f"{path} seems to hold big-endian numbers. Save the tokens as little-endian integers, "
            "and set token_dtype."
        )
    elif (tokens >= 0xFF00).mean() > 0.002:
        message = f"{path} is read as uint16, but uses its whole range, as bytes would. {advice}"
        warnings.warn(message, stacklevel=1)


def _are_floats(tokens: np.ndarray) -> bool:
    values = tokens[: len(tokens) // 2 * 2].view("<f4")
    if len(values) < 8 or not ((values >= 0) & (values < _MAX_VOCABULARY)).all():
        return False
    return bool((values == values.round()).all() and len(np.unique(values)) > 2)


def _are_halves(tokens: np.ndarray) -> bool:
    """In wider tokens, every second uint16 is a high half: tiny, or all ones if negative."""
    low, high = tokens[::2], tokens[1::2]
    if len(high) < 3 or not low.any():
        return False
    largest = int(high[high != 0xFFFF].max(initial=0))
    return largest == 0 or (len(high) > 25 and largest < 16 and low.max() > max(16, 5 * largest))


def _are_big_endian(tokens: np.ndarray) -> bool:
    """The size of the vocabulary limits the high half or byte of a token, and not the low one."""
    distinct = np.unique(tokens)
    top_low = int((distinct & 255).max())
    chance = ((top_low + 1) / 256) ** len(distinct)
    is_swapped = chance < 1e-9 and len(np.unique(distinct >> 8)) > max(top_low + 1, 128)
    return is_swapped or _are_halves(tokens[1:].byteswap())


def _are_pairs_of_bytes(tokens: np.ndarray) -> bool:
    """In real uint16, the low byte takes any value, and the high one is distributed otherwise."""
    low, high = tokens & 255, tokens >> 8
    top_low, top_high = int(low.max()), int(high.max())
    num_distinct, alphabet = len(np.unique(tokens)), np.unique(low)
    chance = ((top_low + 1) / 256) ** num_distinct
    if top_high and chance < 1e-4 and abs(top_low - top_high) <= max(1, top_low // 4):
        return True
    has_small_alphabet = num_distinct > 16 and len(alphabet) < 0.8 * min(num_distinct, 200)
    if has_small_alphabet and np.isin(np.unique(high), alphabet).mean() > 0.7 and high.min():
        return True
    if (differ := low != high).sum() < 100:  # Padding has two equal bytes in either case.
        return False
    lows, highs = (np.bincount(b[differ], minlength=256) / differ.sum() for b in (low, high))
    return bool(np.abs(lows - highs).sum() < 0.3 * np.abs(lows - 1 / 256).sum())


def _summarize(path: Path, dtype: np.dtype, offset: int) -> bytes:
    """The largest token, followed by a hash of all."""
    largest, digest = 0, hashlib.sha256()
    with path.open("rb") as file:
        file.seek(offset)
        while chunk := file.read(_CHUNK):
            tokens = np.frombuffer(chunk, dtype)
            smallest, largest = int(tokens.min()), max(largest, int(tokens.max()))
            if smallest < 0 or largest >= _MAX_VOCABULARY:
                raise InputError(
                    f"read as {dtype.name}, {path} has the token "
                    f"{smallest if smallest < 0 else largest}, but tokens run from 0 to below "
                    f"{_MAX_VOCABULARY:,}. Is token_dtype right?"
                )
            digest.update(chunk)
    return largest.to_bytes(dtype.itemsize, "little") + digest.digest()
