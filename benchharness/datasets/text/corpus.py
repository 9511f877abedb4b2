"""Turns the text files of each split into tokens, once, in the cache."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchharness.datasets.core.data_files import FlatFile, cached_bytes, converted
from benchharness.datasets.text import documents, encoding
from benchharness.datasets.text.tokenizer import Tokenizer, train_bpe
from benchharness.datasets.text.windows import Span
from benchharness.errors import InputError

_END_BYTE = 0xFF
"""The end token among bytes. UTF-8 never has it, so the vocabulary stays at 256."""
_MAX_TRAINING_BYTES = 2**30
_CHUNK = 2**20


@dataclasses.dataclass(frozen=True)
class _Converted:
    """The `Tokens` of a file in the cache: bytes, or the records of `encoding`."""

    file: FlatFile

    @property
    def content_hash(self) -> str:
        return self.file.content_hash

    def read(self, span: range) -> tuple[np.ndarray, np.ndarray]:
        records = self.file.read([span.start], len(span))
        if records.dtype.names:
            return records["token"], records["size"]
        return records, records != _END_BYTE


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Files of text by split. Without `valid`, that is the last tenth of the training text."""

    paths: Mapping[str, Sequence[Path]]
    column: str

    def as_plain_bytes(self) -> dict[str, Span]:
        """Each file is one text, and they are joined with nothing between them."""
        spans = {}
        for split, paths in self.paths.items():
            file = converted("text-1", paths, np.dtype("u1"), _plain_bytes)
            spans[split] = Span(_Converted(file), range(len(file)))
        return spans if "valid" in spans else spans | spans["train"].with_last_tenth_held_out()

    def as_tokens(self, tokenizer: Tokenizer | None) -> dict[str, Span]:
        """Documents with an end token between them. Without a tokenizer, tokens are bytes."""
        if tokenizer is None:
            kind, dtype, convert = "documents-1/bytes", np.dtype("u1"), self._bytes
        else:
            self._check_has_end_token(tokenizer)
            kind, dtype = f"documents-1/{tokenizer.identity}", encoding.record_dtype(tokenizer)
            convert = functools.partial(self._tokens, tokenizer)
        kind += f"-{self._column_key}"
        spans = {}
        for split, paths in self.paths.items():
            file = converted(kind, paths, dtype, convert)
            spans[split] = Span(_Converted(file), range(len(file) - 1))  # Not the last end token.
        if "valid" in spans:
            return spans
        train = spans["train"]
        kind += f"/edge-{train.tokens.content_hash[:32]}"
        edge = cached_bytes(kind, self.paths["train"], lambda: b"%d" % _start_of_last_tenth(train))
        return spans | train.held_out_from(int(edge))

    def trained_bpe(self, size: int) -> bytes:
        """A `tokenizer.json` that has seen no held-out text."""
        part = "all" if "valid" in self.paths else "nine-tenths"
        kind = f"bpe-1/{size}-{part}-{self._column_key}"
        return cached_bytes(kind, self.paths["train"], lambda: train_bpe(size, self._for_bpe()))

    @property
    def _column_key(self) -> str:
        return hashlib.sha256(ascii(self.column).encode()).hexdigest()[:16]

    def _bytes(self, path: Path) -> Iterator[bytes]:
        for piece in documents.read_pieces(path, self.column):
            yield bytes([_END_BYTE]) if piece is None else piece.encode()

    def _tokens(self, tokenizer: Tokenizer, path: Path) -> Iterator[bytes]:
        return encoding.encode(tokenizer, documents.read_pieces(path, self.column), str(path))

    def _check_has_end_token(self, tokenizer: Tokenizer) -> None:
        has_many = any(len(p) > 1 or documents.has_records(p[0]) for p in self.paths.values())
        if has_many and tokenizer.end_id is None:
            raise InputError(
                "the tokenizer has no end token of a usual name, such as <|endoftext|> or </s>. "
                "Set end_token to the token that goes between documents."
            )

    def _for_bpe(self) -> Iterator[str]:
        """The training text, up to a limit, since the trainer keeps every distinct word."""
        left = _MAX_TRAINING_BYTES
        if "valid" not in self.paths:
            total = 0
            for piece in self._training_bytes():
                if (total := total + len(piece)) > 2 * left:
                    break
            left = min(left, total * 9 // 10)
        for piece in self._training_bytes():
            yield piece[:left].decode(errors="ignore")  # The cut may be inside a character.
            if (left := left - len(piece)) <= 0:
                return

    def _training_bytes(self) -> Iterator[bytes]:
        for path in self.paths["train"]:
            yield from (p.encode() for p in documents.read_pieces(path, self.column) if p)


def _plain_bytes(path: Path) -> Iterator[bytes]:
    return (piece.encode() for piece in documents.read_plain(path))


def _start_of_last_tenth(span: Span) -> int:
    """By bytes, so that all tokenizers hold out the same text, and none was trained on it."""
    chunks = [span.positions[i : i + _CHUNK] for i in range(0, len(span.positions), _CHUNK)]
    totals = [int(span.tokens.read(chunk)[1].sum(dtype=np.int64)) for chunk in chunks]
    left = sum(totals) * 9 // 10
    for chunk, total in zip(chunks, totals, strict=True):
        if total >= left:
            ends = span.tokens.read(chunk)[1].cumsum(dtype=np.int64)
            return chunk.start + int(np.searchsorted(ends, left)) + 1
        left -= total
    return 0
