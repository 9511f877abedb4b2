"""Tokenizes documents of any length in pieces, and gives the tokens of each whole document.

Cutting a text changes the tokens near the cut, in ways that depend on the tokenizer. So each piece
is encoded with the end of the one before, and the two are joined in the middle of that overlap if
they agree around it. If they do not, they are encoded again as one.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchharness.datasets.text.tokenizer import Tokenizer
from benchharness.errors import InputError

_OVERLAP = 2048
_MIN_AGREEING = 8
"""With fewer tokens than this, one of them could reach from the middle to a cut."""
_MAX_JOINED = 1_000_000
"""Each join encodes all of it again, so the time grows with the square of its length."""
_BATCH_CHARACTERS = 2**20
_MAX_SIZE = np.iinfo(np.uint16).max


@dataclasses.dataclass
class _Encoded:
    """`ends` has the byte of `text` at which each token ends."""

    text: str
    num_bytes: int
    ids: np.ndarray
    ends: np.ndarray

    def between(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and ends of the tokens that end after `start`, and not after `stop`."""
        first, last = np.searchsorted(self.ends, [start, stop], side="right")
        return self.ids[first:last], self.ends[first:last]


def record_dtype(tokenizer: Tokenizer) -> np.dtype:
    """A token, and the number of bytes of text that it stands for."""
    return np.dtype([("token", "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"), ("size", "<u2")])


def encode(tokenizer: Tokenizer, pieces: Iterable[str | None], source: str) -> Iterator[bytes]:
    """Records for `pieces`, in which None ends a document and becomes an end token of no bytes."""
    dtype = record_dtype(tokenizer)
    end = np.array([(tokenizer.end_id or 0, 0)], dtype).tobytes()
    held, written, counted = None, -1, 0  # Positions in the bytes of `held`.
    for window in _encoded_windows(tokenizer, pieces, source):
        if held is None:
            held, written, counted = window, -1, 0
        elif window is None:
            ids, ends = held.between(written, held.num_bytes)
            ends[-1:] = held.num_bytes  # A tokenizer may drop the last spaces.
            yield _records(ids, np.diff(ends, prepend=counted), dtype) + end
            held = None
        else:
            overlap = len(tail := held.text[-_OVERLAP:].encode())
            shift = held.num_bytes - overlap
            if _agree(held, window, shift, overlap):
                ids, ends = held.between(written, shift + overlap // 2)
                yield _records(ids, np.diff(ends, prepend=counted), dtype)
                held, written = window, overlap // 2
                counted = int(ends.max(initial=counted)) - shift
            else:
                joined = held.text + window.text[len(tail.decode()) :]
                if len(joined) > _MAX_JOINED:
                    raise InputError(
                        f"{source} has over {_MAX_JOINED:,} characters in a row whose tokens "
                        "change wherever they are cut, as in one endless word. Break that text up."
                    )
                (held,) = _encode_all(tokenizer, [joined], source)


def _agree(left: _Encoded, right: _Encoded, shift: int, overlap: int) -> bool:
    """Whether both have the same tokens in the middle half of their overlap."""
    start, stop = overlap // 4, overlap * 3 // 4
    left_ids, left_ends = left.between(shift + start, shift + stop)
    right_ids, right_ends = right.between(start, stop)
    equal = np.array_equal(left_ids, right_ids) and np.array_equal(left_ends - shift, right_ends)
    return equal and len(left_ids) >= _MIN_AGREEING


def _records(ids: np.ndarray, sizes: np.ndarray, dtype: np.dtype) -> bytes:
    records = np.empty(len(ids), dtype)
    records["token"], records["size"] = ids, np.minimum(sizes, _MAX_SIZE)
    return records.tobytes()


def _encoded_windows(
    tokenizer: Tokenizer, pieces: Iterable[str | None], source: str
) -> Iterator[_Encoded | None]:
    for batch in _batches(_windows(pieces)):
        encoded = _encode_all(tokenizer, [text for text in batch if text is not None], source)
        for text in batch:
            yield None if text is None else next(encoded)


def _windows(pieces: Iterable[str | None]) -> Iterator[str | None]:
    """Each piece, after the end of what precedes it in its document."""
    window = None
    for piece in pieces:
        window = None if piece is None else (window or "")[-_OVERLAP:] + piece
        yield window


def _batches(windows: Iterable[str | None]) -> Iterator[list[str | None]]:
    """The library encodes the texts of a batch on all cores."""
    batch, size = [], 0
    for window in windows:
        batch.append(window)
        size += len(window or "") + 64  # Each text has a cost of its own.
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _encode_all(tokenizer: Tokenizer, texts: list[str], source: str) -> Iterator[_Encoded]:
    try:
        encodings = tokenizer.model.encode_batch(texts, add_special_tokens=False)
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"the tokenizer cannot encode {source}: {error}.") from None
    return map(_with_byte_offsets, texts, encodings)


def _with_byte_offsets(text: str, encoding: Any) -> _Encoded:
    offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64)
    ends, content = np.maximum.accumulate(offsets[1::2]), text.encode()
    if len(content) > len(text):  # The library counts characters.
        starts = np.flatnonzero(np.frombuffer(content + b" ", np.uint8) & 0xC0 != 0x80)
        ends = starts[ends]
    return _Encoded(text, len(content), np.array(encoding.ids, np.int64), ends)
