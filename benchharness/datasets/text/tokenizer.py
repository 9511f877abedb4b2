"""Loads or trains a tokenizer of the `tokenizers` library."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchharness.datasets.text.plausibility import MAX_VOCABULARY
from benchharness.errors import InputError, import_extra, suggestion
from benchharness.formats.text import read_text
from benchharness.hyperparameters.schema import TOKENIZER_FILE
from benchharness.hyperparameters.values import convert

_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<\N{FULLWIDTH VERTICAL LINE}end\u2581of\u2581sentence\N{FULLWIDTH VERTICAL LINE}>",
    "[EOS]",
    "[SEP]",
)
"""Those of GPT-2, Llama 3, Llama 2, Gemma, DeepSeek and others. The first that exists is used."""
_BPE_SIZES = range(257, 1_000_001)
_MAX_FILE_BYTES = 500_000_000


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """`content` is its `tokenizer.json`, and `model` the library's object."""

    content: bytes
    model: Any
    vocab_size: int
    end_id: int | None

    @classmethod
    def parse(cls, content: bytes, name: str, end_token: str | None) -> "Tokenizer":
        library = import_library()
        try:
            model = library.Tokenizer.from_buffer(content)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # Rust's panics are no `Exception`.
            raise InputError(f"{name} is not a tokenizer.json: {error}.") from None
        # These settings are for batches of prompts, and would cut, pad or randomize a corpus.
        model.no_truncation()
        model.no_padding()
        if isinstance(model.model, library.models.BPE):
            model.model.dropout = None
        ids = model.get_vocab()
        if not ids:
            raise InputError(f"{name} has no tokens. Train it first.")
        if max(ids.values()) >= MAX_VOCABULARY:
            raise InputError(f"{name} has the token {max(ids.values()):,}, which is too large.")
        if end_token is not None and end_token not in ids:
            special = [token.content for token in model.get_added_tokens_decoder().values()]
            raise InputError(
                f"end_token is {end_token!r}, which {name} lacks.{suggestion(end_token, special)}"
            )
        candidates = _END_TOKENS if end_token is None else [end_token]
        end_id = next((ids[token] for token in candidates if token in ids), None)
        return cls(content, model, max(ids.values()) + 1, end_id)

    @property
    def identity(self) -> str:
        """Equal for tokenizers that give the same tokens."""
        return f"{hashlib.sha256(self.content).hexdigest()[:32]}-{self.end_id}"


def import_library() -> Any:
    tokenizers = import_extra("tokenizers", "a tokenizer other than bytes", "text")
    if not tokenizers.__version__.startswith("0."):
        raise InputError(
            f"tokenizers {tokenizers.__version__} can neither train nor give tokens' offsets. "
            "Install the version of the extra `text`: pip install 'tokenizers<1'."
        )
    return tokenizers


def bpe_size(name: str) -> int | None:
    """The N of `bpe:N`, or None for any other kind of tokenizer."""
    if not re.match(r"bpe(:|$)", name, re.IGNORECASE):
        return None
    if not re.fullmatch(r"\s*[0-9]{1,9}", name[4:]) or int(name[4:]) not in _BPE_SIZES:
        raise InputError(
            f"tokenizer is {name!r:.60}, but bpe needs a size from {_BPE_SIZES[0]} (the bytes and "
            f"an end token) to {_BPE_SIZES[-1]:,}, as in bpe:8192."
        )
    return int(name[4:])


def read_file(name: str) -> bytes:
    """`name` is the path of a `tokenizer.json`, or of its folder."""
    path = convert(name, Path, "tokenizer")
    if path.is_dir():
        path /= TOKENIZER_FILE
    if not path.is_file():
        raise InputError(
            f"tokenizer must be bytes, bpe:N or the path of a {TOKENIZER_FILE}, and {path} does "
            "not exist. Nothing is downloaded."
        )
    return read_text(path, _MAX_FILE_BYTES).encode()


def train_bpe(size: int, texts: Iterable[str]) -> bytes:
    """The `tokenizer.json` of a byte-level BPE like GPT-2's, with at most `size` tokens."""
    library = import_library()
    model = library.Tokenizer(library.models.BPE())
    model.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[_END_TOKENS[0]],
        initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator(texts, trainer)
    return model.to_str().encode()
