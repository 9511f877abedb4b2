"""Finds equal examples, which must fall in one split: else the held-out ones were trained on."""

from collections.abc import Callable, Sequence

import numpy as np

_CHUNK_BYTES = 2**22
_FEW = 10


def row_hashes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Equal where all the arrays have equal rows. They differ from one process to the next."""
    count = len(arrays[0])
    hashes = np.empty(count, np.int64)
    step = max(_CHUNK_BYTES // max(sum(array[:1].nbytes for array in arrays), 1), 1)
    for start in range(0, count, step):
        parts = (np.ascontiguousarray(array[start : start + step]) for array in arrays)
        rows = np.hstack([part.reshape(len(part), -1).view(np.uint8) for part in parts])
        hashes[start : start + step] = [*map(hash, rows.view(f"V{rows.shape[1]}")[:, 0].tolist())]
    return hashes


def first_copies(hashes: np.ndarray) -> np.ndarray:
    """For each example, the index of the one whose split it shares.

    An example that makes up over 1% of the data is a common case, as in a table of a few
    categories. Every split needs its share of those, so each stands for itself.
    """
    own = np.arange(len(hashes))
    _, first, group, sizes = np.unique(hashes, True, True, True)
    if len(first) < _FEW:
        return own
    return np.where(sizes[group] > max(len(hashes) // 100, _FEW), own, first[group])


def has_copies(hashes: np.ndarray) -> bool:
    return bool((first_copies(hashes) != np.arange(len(hashes))).any())


def split_with_copies(
    hashes: np.ndarray, split: Callable[[np.ndarray], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """The indices of each split. `split` divides the originals, and their copies follow."""
    first = first_copies(hashes)
    is_copy = first != np.arange(len(first))
    copies = np.flatnonzero(is_copy)
    return {
        name: np.append(originals, copies[np.isin(first[copies], originals)])
        for name, originals in split(np.flatnonzero(~is_copy)).items()
    }
