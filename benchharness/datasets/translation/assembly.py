"""Makes a dataset of corpora of sentence pairs, with one tokenizer for both languages."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.known_specs import constant_dataset
from benchharness.datasets.text.pieces import load_pieces, unigram_size
from benchharness.datasets.translation.pairs import Corpus, PairRows, as_batch
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Check

SUGGESTIONS = {"loss": "token_cross_entropy", "metrics": "translation_metrics"}

Language = Annotated[
    str, Check("a code such as de or pt_BR", lambda code: bool(re.fullmatch(r"[\w-]{1,40}", code)))
]


def check_languages(source: str, target: str) -> None:
    if source.lower() == target.lower():
        raise InputError(f"source_language and target_language are both {source}. Set both.")


def pair_dataset(
    corpora: Mapping[str, Corpus],
    location: Location,
    tokenizer: str | Path,
    length: int,
    pack_examples: bool,
    origin: str,
) -> Dataset:
    train = corpora["train"]
    pieces = load_pieces(tokenizer, location, train.paths, train.sentences, train.key)
    if pieces.end_id is None:
        raise InputError(f"the tokenizer {tokenizer} has no end token. Train it with an eos_id.")
    splits = {
        split: PairRows(corpus, pieces, length, packed=pack_examples and split == "train")
        for split, corpus in corpora.items()
    }
    origin += f"; {splits['train'].num_pairs:,} training pairs in {len(splits['train']):,} rows"
    spec = _spec(length, pieces.vocab_size)
    return Dataset(spec, splits, origin=origin, files=pieces.files, to_text=pieces.to_text)


def without_files(tokenizer: str | Path, max_target_length: int, **others: Any) -> Dataset | None:
    """For `KNOWN_SPECS`."""
    if not (size := unigram_size(str(tokenizer))):
        return None
    sentence = np.ones(1, np.int32)
    example = as_batch([[(sentence, sentence)]], max_target_length, end=2)
    return constant_dataset(_spec(max_target_length, size), example, to_text=str)


def _spec(length: int, vocab_size: int) -> DataSpec:
    return DataSpec(
        input_shape=(length,),
        output_shape=(length, vocab_size),
        input_kind="token_pairs",
        vocab_sizes=(vocab_size,),
    )
