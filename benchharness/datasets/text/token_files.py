"""Finds the type and the place of the tokens in a file: bare, after llm.c's header, or `.npy`."""

import struct
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from benchharness.errors import InputError
from benchharness.formats.files import reading

TokenDtype = Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]

_NPY_MAGIC = np.lib.format.MAGIC_PREFIX
_UINT16 = np.dtype("<u2")
_HEADER_BYTES = 1024
_LLM_C_DTYPES: dict[tuple[int, int], np.dtype] = {
    (20240520, 1): _UINT16,
    (20240801, 7): np.dtype("<u4"),
}
"""By the header's magic number and version: for GPT-2, and for Llama 3."""
_CONTAINERS = {
    _NPY_MAGIC: "a .npy file under another name",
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
    with path.open("rb") as file:
        start = file.read(len(_NPY_MAGIC))
    if not _NPY_MAGIC.startswith(start):  # Dolma and OLMo give bare tokens this ending.
        if token_dtype is None:
            raise InputError(
                f"{path} has no .npy header. If it holds bare tokens, set token_dtype to their "
                "type. Otherwise copy it again."
            )
        return _bin_layout(path, size, token_dtype)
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
    return dtype, 0
