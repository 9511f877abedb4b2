"""SentencePiece models: trained, given, cached and kept."""

import sys

import numpy as np
import pytest
import sentencepiece

from benchharness import InputError
from benchharness.datasets.core.dataset import Location
from benchharness.datasets.text import pieces as module
from benchharness.datasets.text.pieces import load_pieces

TEXT = "der die das Hund Katze läuft springt über Zaun a dog cat runs jumps over the fence"
SENTENCES = [" ".join(row) for row in np.random.default_rng(0).choice(TEXT.split(), (200, 6))]


def load(folder, tokenizer="unigram:40", sentences=SENTENCES, name="train", **location):
    if not (folder / name).exists():
        (folder / name).write_text("\n".join(sentences))
    return load_pieces(tokenizer, Location(**location), [folder / name], lambda: iter(sentences))


def test_training_is_deterministic_and_text_comes_back(tmp_path):
    pieces = load(tmp_path)
    assert load(tmp_path, name="copy").content == pieces.content
    encoded = pieces.encode(SENTENCES)
    assert [pieces.to_text(np.array([*ids, 2, 0, 0])) for ids in encoded] == SENTENCES
    assert min(map(min, encoded)) > 2 and (pieces.unknown_id, pieces.end_id) == (1, 2)


def test_a_model_is_cached_until_its_files_change(tmp_path):
    first = load(tmp_path)
    assert load(tmp_path, sentences=["other words"]).content == first.content
    (tmp_path / "train").write_text("other words")
    assert load(tmp_path, sentences=["other words"]).content != first.content
    assert load(tmp_path, kept_files=first.files).content == first.content


def test_a_small_corpus_leaves_ids_unused(tmp_path):
    pieces = load(tmp_path, "unigram:1024")
    assert len(pieces.model) < pieces.vocab_size == 1024
    assert pieces.to_text(np.array([1023, *pieces.encode(["a dog"])[0]])) == "a dog"


def test_a_large_corpus_is_sampled_evenly_and_on_both_sides(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_SAMPLED_CHARACTERS", 100)
    pieces = load(tmp_path, sentences=["aaaa", "bbbb"] * 25 + ["cccc", "dddd"] * 25)
    assert pieces.unknown_id not in pieces.encode(["abcd"])[0]


def test_a_given_model_is_used_as_it_is(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES), model_prefix=tmp_path / "m", vocab_size=35, minloglevel=2
    )
    pieces, path = load(tmp_path, tmp_path / "m.model"), str(tmp_path / "m.model")
    assert pieces.encode(SENTENCES) == sentencepiece.SentencePieceProcessor(path).encode(SENTENCES)
    assert (pieces.vocab_size, pieces.unknown_id, pieces.end_id) == (35, 0, 2)


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        ("unigram", "needs a size"),
        ("unigram:8", "a piece for each character"),
        ("missing.model", "missing.model is no file"),
        ("train", "train is not a SentencePiece model"),
        ("empty", "empty is not a SentencePiece model"),
    ],
)
def test_a_wrong_tokenizer_is_refused(tmp_path, monkeypatch, tokenizer, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    with pytest.raises(InputError, match=message):
        load(tmp_path, tokenizer)


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(InputError, match="install the extra `text`"):
        load(tmp_path)
