"""Converts a block of a click log by column, to what `click_cells` makes of each cell."""

import contextlib
import functools
import zlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchharness.datasets.tabular.cells import MISSING
from benchharness.datasets.tabular.click_cells import (
    CATEGORIES,
    COUNTS,
    RECORD,
    read_category,
    read_count,
    read_label,
)
from benchharness.formats.arrow import POOL, as_mask

_MAX_PLAIN_CATEGORY = 64
_read_count = functools.lru_cache(2**16)(read_count)


def records_of(cells: pa.Table) -> bytes:
    """From the label, counts and categories, in that order. A wrong cell raises `ValueError`."""
    label, *others = cells.combine_chunks(POOL).to_batches()[0].columns
    records = np.empty(len(label), RECORD)
    records["label"] = _each_distinct(read_label, label, np.float32)
    records["counts"] = _counts(pa.concat_arrays(others[:COUNTS], POOL)).reshape(COUNTS, -1).T
    records["hashes"] = _hashes(pa.concat_arrays(others[COUNTS:], POOL)).reshape(CATEGORIES, -1).T
    return records.tobytes()


def _buffers(cells: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """The length of each cell, and the bytes of all."""
    _, offsets, data = cells.buffers()
    starts = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return starts[1:] - starts[:-1], np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]]


def _each_distinct(read: Callable[[str], float], cells: pa.StringArray, dtype: type) -> np.ndarray:
    """For any spelling, at the cost of a Python call for each distinct cell."""
    encoded = pc.dictionary_encode(cells, memory_pool=POOL)
    indices: np.ndarray = np.from_dlpack(encoded.indices)
    values = [read(cell) for cell in encoded.dictionary.to_pylist()]
    return np.array(values, np.float64).astype(dtype)[indices]


def _counts(cells: pa.StringArray) -> np.ndarray:
    lengths, data = _buffers(cells)
    # pyarrow also reads hexadecimal, and drops the sign that -0 has in the stored record.
    has_minus_zero = ((data[:-1] == ord("-")) & (data[1:] == ord("0"))).any()
    if data.max(initial=0) <= ord("9") and not has_minus_zero:
        is_given = as_mask(lengths > 0).buffers()[1]
        given = pa.Array.from_buffers(pa.string(), len(cells), [is_given, *cells.buffers()[1:]])
        with contextlib.suppress(pa.ArrowInvalid):
            _, values = given.cast(pa.int32(), memory_pool=POOL).buffers()
            counts = np.frombuffer(values, np.int32, len(cells))
            return np.maximum(counts, 0) * (lengths > 0)
    return _each_distinct(_read_count, cells, np.float32)


def _hashes(cells: pa.StringArray) -> np.ndarray:
    lengths, data = _buffers(cells)
    hashes, longest = np.zeros(len(cells), np.uint32), int(lengths.max())
    if not longest:
        return hashes
    if data.min() <= ord(" ") or data.max() > ord("~") or longest > _MAX_PLAIN_CATEGORY:
        return _each_distinct(read_category, cells, np.uint32)
    if np.count_nonzero(lengths) * longest == len(data):  # One length, as in Criteo's own logs.
        hashes[lengths > 0] = _hashes_of_rows(data.reshape(-1, longest))
        return hashes
    starts = lengths.cumsum() - lengths
    for length in (np.flatnonzero(np.bincount(lengths)[1:]) + 1).tolist():
        chosen, windows = lengths == length, np.lib.stride_tricks.sliding_window_view(data, length)
        hashes[chosen] = _hashes_of_rows(windows[starts[chosen]])
    return hashes


def _hashes_of_rows(names: np.ndarray) -> np.ndarray:
    """`read_category` of ASCII. For one length, a CRC is the XOR of a term for each two bytes."""
    count, length = names.shape
    pairs = (np.pad(names, [(0, 0), (1, 0)]) if length % 2 else names).view("<u2")
    crcs = np.full(count, zlib.crc32(bytes(length)), np.uint32)
    for number, column in enumerate(pairs.T[::-1]):
        crcs ^= _crc_terms(2 * number).take(column)
    for name in MISSING:
        if len(name) == length:
            is_missing = np.flatnonzero(crcs == zlib.crc32(name.encode()))
            lowered = np.strings.lower(names[is_missing].view(f"S{length}")[:, 0])
            crcs[is_missing[lowered == name.encode()]] = 0
    return crcs


@functools.cache
def _crc_terms(num_after: int) -> np.ndarray:
    """What each little-endian pair of bytes adds in lower case, if `num_after` bytes follow it."""
    first, second = (
        np.array([zlib.crc32(bytes([byte]).lower() + bytes(n)) for byte in range(256)], np.uint32)
        for n in (num_after + 1, num_after)
    )
    return ((second ^ second[0])[:, None] ^ first ^ first[0]).ravel()
