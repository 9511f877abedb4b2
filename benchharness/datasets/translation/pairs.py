"""Tokenizes sentence pairs once, in the cache, and streams them as rows of a fixed length."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchharness.datasets.core.batch_order import fixed_shuffle
from benchharness.datasets.core.copies import first_copies
from benchharness.datasets.core.data_files import FlatFile, converted
from benchharness.datasets.core.splits import Batch, Split
from benchharness.datasets.text.pieces import Pieces
from benchharness.errors import InputError

Pair = tuple[str, str]

_SIDES = ("source", "target")
_ENTRY = np.dtype([("start", "<i8"), ("sizes", "<i4", 2)])
"""Where a pair's tokens begin, and how many each side has with its end token."""
_PAIRS_PER_CHUNK = 1024
_TOKENS_PER_CHUNK = 2**16


@dataclasses.dataclass(frozen=True)
class Corpus:
    """`read` streams the pairs in `paths`. `key` tells apart the ways to read the same files."""

    paths: Sequence[Path]
    key: str
    read: Callable[[], Iterable[Pair]]

    def sentences(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.read())

    def with_tenth_held_out(self) -> dict[str, "Corpus"]:
        """Every tenth pair, with its copies."""

        @functools.cache
        def is_held_out() -> np.ndarray:
            first = first_copies(np.fromiter(map(hash, self.read()), np.int64))
            return (np.cumsum(first == np.arange(len(first))) % 10 == 0)[first]

        def read(held_out: bool) -> Iterator[Pair]:
            yield from itertools.compress(self.read(), is_held_out() == held_out)

        return {
            split: Corpus(self.paths, f"{self.key}-{split}", functools.partial(read, held_out))
            for split, held_out in (("train", False), ("valid", True))
        }

    def cached(self, name: str, dtype: np.dtype, arrays: Iterable[np.ndarray]) -> FlatFile:
        """`arrays` is lazy, and runs only if the files have changed."""

        def convert(path: Path) -> Iterator[bytes]:
            # The result depends on all the files, so none counts as converted before the last.
            if path == self.paths[-1]:
                yield from (np.asarray(array, dtype).tobytes() for array in arrays)

        return converted(f"pairs-1/{self.key}/{name}", self.paths, dtype, convert)


class PairRows(Split):
    """Each row has one pair, or if `packed`, as many as fit, from a fixed shuffle."""

    def __init__(self, corpus: Corpus, pieces: Pieces, length: int, packed: bool) -> None:
        assert pieces.end_id is not None
        self._length, self._end = length, pieces.end_id
        dtype = np.dtype("<u2" if len(pieces.model) <= 2**16 else "<u4")
        self._tokens = corpus.cached(pieces.identity, dtype, _tokenized(corpus, pieces))
        name = f"{pieces.identity}-index"
        entries = corpus.cached(name, _ENTRY, _entries(self._tokens, self._end))
        name += f"-{length}-{'packed' if packed else 'single'}"
        self._entries = corpus.cached(name, _ENTRY, _usable(entries, length, packed))
        self._bounds = None
        if packed:
            bounds = _row_bounds(self._entries, length)
            self._bounds = corpus.cached(f"{name}-rows", np.dtype("<i8"), bounds)
        _check_enough(corpus, len(self._entries), len(entries), length)

    @property
    def num_pairs(self) -> int:
        return len(self._entries)

    def __len__(self) -> int:
        return self.num_pairs if self._bounds is None else len(self._bounds) - 1

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        return as_batch([self._row(index) for index in indices.tolist()], self._length, self._end)

    def fingerprint(self) -> str:
        return f"{self._tokens.content_hash}:{self._entries.content_hash}"

    def _row(self, index: int) -> list[list[np.ndarray]]:
        first, stop = (index, index + 1) if self._bounds is None else self._bounds.read([index], 2)
        entries = self._entries.read([first], stop - first)
        return [
            np.split(self._tokens.read([start], sum(sizes)), sizes[:1])
            for start, sizes in zip(entries["start"], entries["sizes"].tolist(), strict=True)
        ]


def as_batch(rows: Sequence[Sequence[Sequence[np.ndarray]]], length: int, end: int) -> Batch:
    """From each row's pairs of tokens. Segments number a row's pairs from 1, and 0 is padding."""
    inputs = {"end_token": np.full(len(rows), end, np.int32)}
    for number, side in enumerate(_SIDES):
        tokens, segments = np.zeros((2, len(rows), length), np.int32)
        for index, row in enumerate(rows):
            stop = 0
            for segment, pair in enumerate(row, 1):
                start, stop = stop, stop + len(pair[number])
                tokens[index, start:stop], segments[index, start:stop] = pair[number], segment
        inputs |= {side: tokens, f"{side}_segments": segments}
    weights = (inputs["target_segments"] > 0).astype(np.float32)
    return {"inputs": inputs, "targets": inputs["target"], "weights": weights}


def _tokenized(corpus: Corpus, pieces: Pieces) -> Iterator[np.ndarray]:
    """Source and target in turn, each with its end token."""
    sentences = corpus.sentences()
    while chunk := list(itertools.islice(sentences, 2 * _PAIRS_PER_CHUNK)):
        yield np.array([token for ids in pieces.encode(chunk) for token in (*ids, pieces.end_id)])


def _entries(tokens: FlatFile, end: int) -> Iterator[np.ndarray]:
    edges = np.zeros(1, np.int64)
    for start in range(0, len(tokens), _TOKENS_PER_CHUNK):
        chunk = tokens.read([start], min(_TOKENS_PER_CHUNK, len(tokens) - start))
        edges = np.concatenate([edges, start + 1 + np.flatnonzero(chunk == end)])
        count = (len(edges) - 1) // 2
        entries = np.empty(count, _ENTRY)
        entries["start"] = edges[: 2 * count : 2]
        entries["sizes"] = np.diff(edges[: 2 * count + 1]).reshape(count, 2)
        edges = edges[2 * count :]
        yield entries


def _usable(entries: FlatFile, length: int, shuffled: bool) -> Iterator[np.ndarray]:
    """Shuffled, since neighbours in a file are alike, and would share a row in every epoch."""
    for start in range(0, len(entries), _PAIRS_PER_CHUNK):
        places = np.arange(start, min(start + _PAIRS_PER_CHUNK, len(entries)))
        chunk = entries.read((fixed_shuffle(places, len(entries)) if shuffled else places).tolist())
        yield chunk[((chunk["sizes"] > 1) & (chunk["sizes"] <= length)).all(1)]


def _row_bounds(entries: FlatFile, length: int) -> Iterator[np.ndarray]:
    """The first pair of each row, and then the number of pairs."""
    source_room = target_room = 0
    for start in range(0, len(entries), _PAIRS_PER_CHUNK):
        sizes = entries.read([start], min(_PAIRS_PER_CHUNK, len(entries) - start))["sizes"]
        firsts = []
        for index, (source, target) in enumerate(sizes.tolist(), start):
            if source > source_room or target > target_room:
                firsts.append(index)
                source_room = target_room = length
            source_room, target_room = source_room - source, target_room - target
        yield np.array(firsts)
    yield np.array([len(entries)])


def _check_enough(corpus: Corpus, usable: int, total: int, length: int) -> None:
    where = f"{corpus.paths[0]}{' and the files with it' if len(corpus.paths) > 1 else ''}"
    why = f"a side is empty, or has more than max_target_length ({length}) tokens with its end"
    if not total:
        raise InputError(
            f"{where} have too few sentence pairs. Without validation files, ten are needed."
        )
    if not usable:
        raise InputError(f"none of the {total:,} pairs of {where} can be used: {why}.")
    if usable < total:
        warnings.warn(f"{total - usable:,} of the {total:,} pairs of {where} are left out: {why}.")
