"""Language modelling on text, or on files of tokens."""

from pathlib import Path
from typing import Any

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS
from benchharness.datasets.core.split_names import describe_origin
from benchharness.datasets.text import documents, folders
from benchharness.datasets.text import tokenizer as tokenizers
from benchharness.datasets.text.corpus import Corpus
from benchharness.datasets.text.shards import Shards
from benchharness.datasets.text.token_files import TokenDtype
from benchharness.datasets.text.tokenizer import Tokenizer, bpe_size
from benchharness.datasets.text.windows import Span, Windows
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.hyperparameters.schema import TOKENIZER_FILE
from benchharness.registry import datasets


@datasets.register("text")
def text(
    location: Location,
    *,
    max_target_length: PositiveInt = 128,
    max_eval_target_length: PositiveInt | None = None,
    vocab_size: PositiveInt | None = None,
    token_dtype: TokenDtype | None = None,
    tokenizer: str | Path = "bytes",
    end_token: str | None = None,
    text_column: str = "text",
) -> Dataset:
    """Next-token prediction. Without a validation file, the last tenth is held out.

    Args:
        max_target_length: The tokens in an example.
        max_eval_target_length: The same for `valid` and `test`, if it differs.
        vocab_size: By default the tokenizer's, or the largest token plus one for token files.
        token_dtype: The type of tokens without a header. In a `.bin`, uint16 by default.
        tokenizer: `bytes`; the path of a `tokenizer.json`; or `bpe:N`, which is trained on the
            training split and has N tokens.
        end_token: The token of a `tokenizer.json` that goes between documents, if it has no
            usual name such as `<|endoftext|>`.
        text_column: Where JSON Lines and Parquet have their text.
    """
    name, root = str(tokenizer), location.existing("text", folders.EXPECTED)
    corpus = Corpus(folders.files_in(root), text_column)
    first = corpus.paths["train"][0]
    has_shards = folders.holds_tokens(first)
    if token_dtype and not has_shards:
        raise InputError(f"token_dtype is set, but {first} is text. Token files end in .bin.")
    if has_shards and bpe_size(name):
        raise InputError(
            f"tokenizer is {name}, but {first} holds tokens already. Set tokenizer to bytes, "
            "which leaves them as they are."
        )
    chosen = _tokenizer(name, end_token, vocab_size, corpus, location)
    if chosen:
        vocab_size = vocab_size or bpe_size(name) or chosen.vocab_size
    if has_shards:
        spans, vocab_size = _from_shards(corpus, token_dtype, vocab_size)
    elif chosen or _has_documents(corpus, root):
        spans = corpus.as_tokens(chosen)
    else:
        spans = corpus.as_plain_bytes()
    for split, span in spans.items():
        if len(span.positions) < 2:
            raise InputError(f"{root} is too short: its {split} part has under two tokens.")
    eval_length = max_eval_target_length or max_target_length
    lengths = {"train": max_target_length, "valid": eval_length, "test": eval_length}
    return Dataset(
        token_spec(max_target_length, vocab_size or 256),
        {split: Windows(span, lengths[split]) for split, span in spans.items()},
        origin=describe_origin(corpus.paths, tenths=["valid"]),
        files={TOKENIZER_FILE: chosen.content} if chosen else {},
    )


def token_spec(length: int, vocab_size: int) -> DataSpec:
    return DataSpec(
        input_shape=(length,),
        output_shape=(length, vocab_size),
        input_kind="tokens",
        vocab_sizes=(vocab_size,),
    )


def _known_spec(
    max_target_length: int, vocab_size: int | None, tokenizer: str | Path, **others: Any
) -> DataSpec | None:
    size = vocab_size or bpe_size(str(tokenizer))
    return token_spec(max_target_length, size) if size else None


KNOWN_SPECS["text"] = _known_spec


def _tokenizer(
    name: str, end_token: str | None, vocab_size: int | None, corpus: Corpus, location: Location
) -> Tokenizer | None:
    """None for `bytes`. A stored trial gets the tokenizer that it began with."""

    def check_fits(needed: int) -> None:
        if vocab_size is not None and vocab_size < needed:
            raise InputError(
                f"vocab_size is {vocab_size}, but the tokenizer {name} needs at least {needed}."
            )

    size = bpe_size(name)
    if end_token is not None and (size or name == "bytes"):
        raise InputError(f"end_token is set, but the tokenizer {name} has its own. Remove it.")
    if name == "bytes":
        if not folders.holds_tokens(corpus.paths["train"][0]):
            check_fits(256)
        return None
    tokenizers.import_library()
    check_fits(size or 0)
    if (content := location.kept_files.get(TOKENIZER_FILE)) is None:
        content = corpus.trained_bpe(size) if size else tokenizers.read_file(name)
    chosen = Tokenizer.parse(content, name, end_token)
    check_fits(chosen.vocab_size)
    return chosen


def _from_shards(
    corpus: Corpus, token_dtype: TokenDtype | None, vocab_size: int | None
) -> tuple[dict[str, Span], int]:
    """The tokens of each split, and the size of their vocabulary."""
    splits = Shards.open_all(corpus.paths, token_dtype)
    top = max((s for shards in splits.values() for s in shards.files), key=lambda s: s.largest)
    if vocab_size is not None and vocab_size <= top.largest:
        raise InputError(
            f"vocab_size is {vocab_size}, but {top.path} has the token {top.largest}, so it needs "
            f"at least {top.largest + 1}. Were these tokens made by another tokenizer?"
        )
    spans = {split: Span(shards, range(len(shards))) for split, shards in splits.items()}
    if "valid" not in spans:
        spans |= spans["train"].with_last_tenth_held_out()
    return spans, vocab_size or top.largest + 1


def _has_documents(corpus: Corpus, root: Path) -> bool:
    if root.suffix.lower() == ".json" and root.is_file():
        raise InputError(
            f"{root} would be read with its JSON syntax. Name it .jsonl if it is JSON Lines, or "
            ".txt to train on it as it is."
        )
    return any(documents.has_records(path) for paths in corpus.paths.values() for path in paths)
