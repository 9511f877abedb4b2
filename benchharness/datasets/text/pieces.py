"""Loads or trains a SentencePiece model, for datasets of sentences."""

import dataclasses
import hashlib
import io
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchharness.datasets.core.data_files import cached_bytes
from benchharness.datasets.core.dataset import Location
from benchharness.errors import InputError, import_extra
from benchharness.formats.files import read_bytes
from benchharness.hyperparameters.values import convert

FILE_NAME = "sentencepiece.model"

_SIZES = range(4, 1_000_001)
_MAX_FILE_BYTES = 100_000_000
_SAMPLED_CHARACTERS = 10_000_000
"""The trainer holds its text, and a suffix array of it, in memory."""
_TRAINING_THREADS = 4
"""Not the number of cores: the order of the trainer's sums, and so its result, depends on it."""


@dataclasses.dataclass(frozen=True)
class Pieces:
    """`content` is the model's file, and `model` the library's processor.

    In a model that is trained here, 0 is free for padding or CTC's blank, 1 is the unknown piece
    and 2 ends a sentence.
    """

    content: bytes
    model: Any
    vocab_size: int

    @property
    def end_id(self) -> int | None:
        return self.model.eos_id() if self.model.eos_id() >= 0 else None

    @property
    def unknown_id(self) -> int:
        return self.model.unk_id()

    @property
    def identity(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:32]

    @property
    def files(self) -> dict[str, bytes]:
        """For `Dataset.files`, so that the trial keeps it."""
        return {FILE_NAME: self.content}

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Without end tokens."""
        return self.model.encode(list(sentences))

    def to_text(self, ids: np.ndarray) -> str:
        """Control pieces give no text, and nor do the ids that a small corpus left unused."""
        ids = np.asarray(ids)
        return self.model.decode(ids[ids < len(self.model)].tolist())


def load_pieces(
    tokenizer: str | Path,
    location: Location,
    sources: Sequence[Path],
    sentences: Callable[[], Iterable[str]],
    key: str = "all",
) -> Pieces:
    """`tokenizer` is `unigram:N` or a path. A stored trial gets the model that it began with.

    A model is trained on `sentences()`, and cached until the files `sources` change. `key` tells
    apart the ways to read the same files.
    """
    library = import_extra("sentencepiece", "this tokenizer", "text")
    size = unigram_size(name := str(tokenizer))
    if (content := location.kept_files.get(FILE_NAME)) is not None:
        name = f"the trial's {FILE_NAME}"
    elif size:
        kind = f"unigram-1/{size}-{key}"
        content = cached_bytes(kind, sources, lambda: _train(library, size, sentences))
    else:
        content = _read_file(name)
    try:
        model = library.SentencePieceProcessor(model_proto=content)
        model.encode("")  # An empty file loads without complaint.
        model.decode(list(range(len(model))))  # So does a piece that is not UTF-8.
    except (RuntimeError, ValueError, OSError):
        raise InputError(
            f"{name} is not a SentencePiece model. Give the .model file that spm_train wrote."
        ) from None
    return Pieces(content, model, max(size or 0, len(model)))


def unigram_size(name: str) -> int | None:
    """The N of `unigram:N`, or None for any other kind of tokenizer."""
    if not re.match(r"unigram(:|$)", name, re.IGNORECASE):
        return None
    digits = name.partition(":")[2]
    if not re.fullmatch(r"\s*[0-9]{1,9}", digits) or int(digits) not in _SIZES:
        raise InputError(
            f"tokenizer is {name!r:.60}, but unigram needs a size from {_SIZES[0]} to "
            f"{_SIZES[-1]:,}, as in unigram:8000."
        )
    return int(digits)


def _read_file(name: str) -> bytes:
    path = convert(name, Path, "tokenizer")
    if not path.is_file():
        raise InputError(
            f"tokenizer must be unigram:N or the path of a SentencePiece model, and {path} is no "
            "file. Nothing is downloaded."
        )
    return read_bytes(path, _MAX_FILE_BYTES)


def _train(library: Any, size: int, sentences: Callable[[], Iterable[str]]) -> bytes:
    # An odd stride, so that both sides of alternating sentence pairs are sampled.
    stride = -(-sum(map(len, sentences())) // _SAMPLED_CHARACTERS) | 1
    sample = [text for text in itertools.islice(sentences(), 0, None, stride) if text.strip()]
    if not sample:
        raise InputError(f"the tokenizer unigram:{size} has no training text.")
    model = io.BytesIO()
    try:
        library.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type="unigram",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            pad_id=0,
            unk_id=1,
            eos_id=2,
            bos_id=-1,
            num_threads=_TRAINING_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"cannot train the tokenizer unigram:{size}, which needs a piece for each character "
            f"and three more. SentencePiece says: {str(error).rpartition('] ')[2]}"
        ) from None
    return model.getvalue()
