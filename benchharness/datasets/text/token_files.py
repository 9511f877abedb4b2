"""Finds the type and the place of the tokens in a file: bare, after llm.c's header, or `.npy`."""

import struct
import warnings
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from benchharness.datasets.core.data_files import cached_bytes
from benchharness.errors import InputError
from benchharness.formats.files import reading

TokenDtype = Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]

MAX_VOCABULARY = 2**24

_SAMPLE_BYTES = 2**20
_UINT16 = np.dtype("<u2")
_HEADER_BYTES = 1024
_LLM_C_DTYPES: dict[tuple[int, int], np.dtype] = {
    (20240520, 1): _UINT16,
    (20240801, 7): np.dtype("<u4"),
}
"""By the header's magic number and version: for GPT-2, and for Llama 3."""
_CONTAINERS = {
    b"\x93NUMPY": "a .npy file under another name",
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


class TokenLayout(NamedTuple):
    dtype: np.dtype
    offset: int
    num_bytes: int


def layout_of(path: Path, token_dtype: TokenDtype | None) -> TokenLayout:
    """Refuses a file that is torn, or is not what its name or `token_dtype` says."""
    with reading(path):
        size = path.stat().st_size
        read = _npy_layout if path.suffix.lower() == ".npy" else _bin_layout
        dtype, offset = read(path, size, token_dtype)
    return TokenLayout(dtype, offset, size - offset)


def _npy_layout(path: Path, size: int, token_dtype: TokenDtype | None) -> tuple[np.dtype, int]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # The header is Python source, which fails in many ways.
        raise InputError(
            f"{path} is cut short, or is not a .npy array of integers ({error}). Copy it again."
        ) from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise InputError(
            f"{path} must hold integers, in one sequence or in rows in C order. It has "
            f"{array.dtype} of shape {array.shape}."
        )
    _check_header(path, size, array.dtype, array.offset, array.size, token_dtype)
    return array.dtype, array.offset


def _check_header(
    path: Path, size: int, dtype: np.dtype, offset: int, count: int, token_dtype: TokenDtype | None
) -> None:
    if token_dtype not in (None, dtype.name):
        raise InputError(f"token_dtype is {token_dtype}, but {path}'s header says {dtype.name}.")
    if size != offset + count * dtype.itemsize:
        raise InputError(
            f"the header of {path} counts {count:,} tokens of {dtype.name}, but the file has "
            f"{size:,} bytes. Copy it again, and keep shards as separate files."
        )


def _bin_layout(path: Path, size: int, token_dtype: TokenDtype | None) -> tuple[np.dtype, int]:
    """The tokens' dtype, and the byte at which they start."""
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    for prefix, container in _CONTAINERS.items():
        if start.startswith(prefix):
            raise InputError(f"{path} is {container}. Save bare tokens, with NumPy's `tofile`.")
    magic, version, count = struct.unpack("<3i", start[:12].ljust(12))
    if (dtype := _LLM_C_DTYPES.get((magic, version))) is not None:
        _check_header(path, size, dtype, _HEADER_BYTES, count, token_dtype)
        return dtype, _HEADER_BYTES
    is_padded = size > _HEADER_BYTES and not any(start[32:_HEADER_BYTES])
    if is_padded and 2000_00_00 < magic < 2100_00_00:  # llm.c's magic numbers are dates.
        raise InputError(
            f"{path} has a header of an unknown kind (magic number {magic}, version {version}). "
            "Save its tokens bare, with NumPy's `tofile`."
        )
    dtype = np.dtype(token_dtype or "uint16").newbyteorder("<")
    if size % dtype.itemsize:
        amount = "an odd number of" if dtype.itemsize == 2 else f"{size:,}"
        raise InputError(
            f"{path} has {amount} bytes, so it is not tokens of {dtype.name}. Set token_dtype."
        )
    if token_dtype is None and start:
        _check_is_uint16(path)
    return dtype, 0


def _check_is_uint16(path: Path) -> None:
    advice = "Set token_dtype to the type that it was saved in, even if that is uint16."
    little_endian = "Save the tokens as little-endian integers, and set token_dtype."
    match cached_bytes("token-type-1", [path], lambda: _apparent_type(path)):
        case b"float":
            raise InputError(f"{path} seems to hold floats or big-endian numbers. {little_endian}")
        case b"wide":
            raise InputError(f"{path} seems to hold tokens of 32 or 64 bits. {advice}")
        case b"byte":
            raise InputError(f"{path} seems to hold tokens of 8 bits. {advice}")
        case b"big-endian":
            raise InputError(f"{path} seems to hold big-endian numbers. {little_endian}")
        case b"uniform":
            doubt = f"{path} is read as uint16, but uses its whole range, as bytes would."
            warnings.warn(f"{doubt} {advice}")


def _apparent_type(path: Path) -> bytes:
    tokens = np.fromfile(path, _UINT16, _SAMPLE_BYTES // 2)
    if _are_floats(tokens) or (tokens.any() and len(tokens) > 16 and not (tokens & 255).any()):
        return b"float"
    if _are_halves(tokens):
        return b"wide"
    if _are_pairs_of_bytes(tokens):
        return b"byte"
    if _are_big_endian(tokens):
        return b"big-endian"
    return b"uniform" if (tokens >= 0xFF00).mean() > 0.002 else b"uint16"


def _are_floats(tokens: np.ndarray) -> bool:
    values = tokens[: len(tokens) // 2 * 2].view("<f4")
    if len(values) < 8 or not ((values >= 0) & (values < MAX_VOCABULARY)).all():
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
