"""Between pyarrow and NumPy. pyarrow's own conversions import pandas, for 0.5 s and 50 MB."""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Cells: TypeAlias = pa.ChunkedArray

# The default, mimalloc, keeps what is freed, and parses more slowly.
_HAS_JEMALLOC = "jemalloc" in pa.supported_memory_backends()
POOL = pa.jemalloc_memory_pool() if _HAS_JEMALLOC else pa.default_memory_pool()


def release_freed_memory() -> None:
    """`release_unused` acts on the default pool, whichever pool it is called on."""
    default = pa.default_memory_pool()
    pa.set_memory_pool(POOL)
    POOL.release_unused()
    pa.set_memory_pool(default)


def to_numpy(numbers: pa.ChunkedArray) -> np.ndarray:
    chunks = [np.from_dlpack(chunk) for chunk in numbers.chunks]
    return np.concatenate(chunks) if chunks else np.empty(0, np.uint8)


def as_strings(cells: Cells) -> np.ndarray:
    """An array of objects, in which equal cells share one string."""
    if not len(cells):
        return np.empty(0, object)
    encoded = pc.dictionary_encode(cells, memory_pool=POOL).combine_chunks(POOL)
    indices: np.ndarray = np.from_dlpack(encoded.indices)
    return np.array(encoded.dictionary.to_pylist(), object)[indices]


def matches(cells: Cells, pattern: str) -> np.ndarray:
    """Which cells match the whole pattern."""
    found = pc.match_substring_regex(cells, f"^(?:{pattern})$")
    return to_numpy(found.cast(pa.uint8())).view(bool)


def as_mask(is_kept: np.ndarray) -> pa.BooleanArray:
    bits = pa.py_buffer(np.packbits(is_kept, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(is_kept), [None, bits])
