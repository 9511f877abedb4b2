"""Aligned text files and WMT: what is read, how it is packed, and what is refused."""

import codecs
import gzip
import lzma
import tracemalloc

import jax
import numpy as np
import pytest
import sentencepiece

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.datasets.core.known_specs import stand_in
from benchharness.datasets.translation import pairs as module
from tests.datasets.written_data import load, read_all, write
from tests.datasets.written_pairs import pairs, write_aligned, write_pairs, write_wmt

SMALL = {"tokenizer": "unigram:48", "max_target_length": 24}
TRAIN, VALID = pairs(200), pairs(13, seed=1)


def aligned(folder, **hparams):
    return load("aligned_text", folder, **SMALL | hparams)


def texts(dataset, split):
    inputs = read_all(dataset.splits[split])["inputs"]
    return [
        tuple(
            dataset.to_text(inputs[side][row][inputs[f"{side}_segments"][row] == segment])
            for side in ("source", "target")
        )
        for row, segments in enumerate(inputs["source_segments"])
        for segment in range(1, segments.max() + 1)
    ]


def test_packed_rows_hold_every_pair_once_and_have_no_room_for_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_PAIRS_PER_CHUNK", 7)
    monkeypatch.setattr(module, "_TOKENS_PER_CHUNK", 5)
    dataset = aligned(write_aligned(tmp_path))
    assert sorted(texts(dataset, "train")) == sorted(TRAIN) != texts(dataset, "train")
    assert texts(dataset, "valid") == VALID and len(dataset.splits["valid"]) == len(VALID)
    batch = read_all(dataset.splits["train"])
    segments = np.stack([batch["inputs"][f"{side}_segments"] for side in ("source", "target")])
    with_next = (segments > 0).sum(-1)[:, :-1] + (segments == 1).sum(-1)[:, 1:]
    assert (with_next.max(0) > 24).all()
    assert (batch["targets"] == 2).sum() == len(TRAIN)
    np.testing.assert_array_equal(batch["weights"], batch["targets"] != 0)


def test_unpacked_rows_keep_their_order_in_either_direction(tmp_path):
    assert texts(aligned(write_aligned(tmp_path), pack_examples=False), "train") == TRAIN
    reverse = aligned(tmp_path, source_language="en", target_language="de")
    assert texts(reverse, "valid") == [(en, de) for de, en in VALID]


SAVED_AS = {
    "gzip": (lambda text: gzip.compress(text.encode()), ".gz"),
    "xz": (lambda text: lzma.compress(text.encode()), ".xz"),
    "Windows": (lambda text: text.replace("\n", "\r\n").encode("cp1252"), ".txt"),
    "UTF-16": (lambda text: text.encode("utf-16"), ""),
    "a mark and no last newline": (lambda text: codecs.BOM_UTF8 + text[:-1].encode(), ""),
    "blank lines in both": (lambda text: text.replace("\n", "\n\n").encode(), ""),
    "Unicode's line separator": (lambda text: text.replace(" ", "\u2028", 1).encode(), ""),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_form_of_the_files_does_not_matter(tmp_path, form):
    write_pairs(write_pairs(tmp_path, "train", TRAIN), "dev", VALID, *SAVED_AS[form])
    assert texts(aligned(tmp_path), "valid") == VALID


def test_several_files_are_joined_and_without_valid_every_tenth_pair_is_held_out(tmp_path):
    written = list(dict.fromkeys(TRAIN))
    written[9] = "Hund", "Ω"
    write_pairs(write_pairs(tmp_path, "europarl.de-en", written[:55]), "news", written[55:])
    dataset = aligned(tmp_path, pack_examples=False)
    assert texts(dataset, "train") == [pair for n, pair in enumerate(written) if n % 10 != 9]
    first, *others = texts(dataset, "valid")
    assert others == written[19::10]
    assert "⁇" in first[1]  # The tokenizer has not seen it.


def test_equal_pairs_are_held_out_together(tmp_path):
    distinct = list(dict.fromkeys(TRAIN))
    dataset = aligned(write_pairs(tmp_path, "train", distinct + distinct[::-1]))
    assert sorted(texts(dataset, "valid")) == sorted(2 * distinct[9::10])
    assert set(texts(dataset, "train")) == set(distinct) - set(distinct[9::10])


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n"])
def test_a_stray_carriage_return_ends_no_line(tmp_path, ending):
    write_aligned(tmp_path)
    for side, (language, start) in enumerate([("de", 3), ("en", 120)]):
        lines = [pair[side] for pair in TRAIN]
        stray = next(n for n in range(start, len(lines)) if " " in lines[n])
        lines[stray] = lines[stray].replace(" ", "\r", 1)
        write(tmp_path / f"train.{language}", "".join(line + ending for line in lines).encode())
    assert texts(aligned(tmp_path, pack_examples=False), "train") == TRAIN


def test_long_and_one_sided_pairs_are_left_out_and_counted(tmp_path):
    write_pairs(write_aligned(tmp_path), "test", [("Hund " * 24, "dog"), ("", "dog"), *VALID])
    with pytest.warns(UserWarning, match=r"2 of the 15 pairs of .*test\.de"):
        assert texts(aligned(tmp_path), "test") == VALID


def test_a_changed_file_is_read_again_and_a_trial_keeps_its_tokenizer(tmp_path):
    before = aligned(write_aligned(tmp_path))
    write(tmp_path / "train.en", "".join(f"{en.upper()}\n" for _, en in TRAIN).encode())
    after = aligned(tmp_path)
    assert sorted(texts(after, "train")) == sorted((de, en.upper()) for de, en in TRAIN)
    assert after.fingerprint != before.fingerprint and after.files != before.files
    location = Location(tmp_path, kept_files=before.files)
    assert bh.registry.datasets.get("aligned_text")(location, **SMALL).files == before.files


def test_a_given_tokenizer_needs_an_end_token_which_may_have_any_id(tmp_path):
    write_aligned(tmp_path)
    for name, end in (("own", 5), ("endless", -1)):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(map(" ".join, TRAIN)),
            **{"model_prefix": tmp_path / name, "vocab_size": 30, "eos_id": end, "minloglevel": 2},
        )
    dataset = aligned(tmp_path, tokenizer=tmp_path / "own.model", max_target_length=40)
    assert texts(dataset, "valid") == VALID
    assert set(read_all(dataset.splits["valid"])["inputs"]["end_token"]) == {5}
    with pytest.raises(bh.InputError, match=r"endless\.model has no end token"):
        aligned(tmp_path, tokenizer=tmp_path / "endless.model")


@pytest.mark.parametrize(
    ("files", "hparams", "message"),
    [
        ({"train.en": b"dog\n" * 199}, {}, r"train\.de has 200 lines, but \S+train\.en has 199"),
        ({"val.en": b"dog\n" * 14}, {}, r"val\.de has 13 lines, but \S+val\.en has 14"),
        ({"test.de": b"Hund\n"}, {}, r"test\.de has no translation: test\.en is missing"),
        ({"test.en": b"dog\n"}, {}, r"test\.en has no translation: test\.de is missing"),
        ({"val.de": b"", "val.en": b""}, {}, r"val\.de .* too few sentence pairs"),
        ({"val.de": gzip.compress(b"Hund\n" * 13)[:-9]}, {}, r"val\.de is damaged"),
        ({"val.de": b"\0\1\2"}, {}, r"val\.de is not text"),
        ({"test.de.bz2": b"BZh", "test.en.bz2": b"BZh"}, {}, r"test\.de\.bz2\. Unpack it"),
        ({}, {"max_target_length": 1}, "none of the 200 pairs .* max_target_length"),
        ({}, {"source_language": "en"}, "are both en"),
        ({}, {"source_language": "fr", "target_language": "cs"}, r"such as train\.fr"),
    ],
    ids=range(11),
)
def test_a_fault_is_named_with_its_file(tmp_path, files, hparams, message):
    write_aligned(tmp_path)
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(bh.InputError, match=message):
        aligned(tmp_path, **hparams)


def test_memory_is_flat_at_ten_times_the_pairs(tmp_path):
    write(tmp_path / "model", *aligned(write_aligned(tmp_path / "first")).files.values())
    peaks = []
    for repeats in (30, 300):
        folder = write_pairs(write_aligned(tmp_path / str(repeats)), "train", TRAIN * repeats)
        tracemalloc.start()
        split = aligned(folder, tokenizer=tmp_path / "model").splits["train"]
        split.read(np.arange(0, len(split), len(split) // 8), None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert split.num_pairs == len(TRAIN) * repeats
    assert peaks[1] < 1.2 * peaks[0]


def test_the_stand_in_has_the_shapes_of_real_data(tmp_path):
    hparams = bh.registry.datasets.hparams("aligned_text") | SMALL
    real, constant = (
        jax.tree.map(lambda x: (x.shape, x.dtype), data.splits["train"].read(np.arange(3), None))
        for data in (aligned(write_aligned(tmp_path)), stand_in("aligned_text", hparams))
    )
    assert real == constant


def test_wmt_is_not_fetched_unasked(tmp_path):
    with pytest.raises(bh.InputError, match=r"does not hold wmt17_translate/de-en.*--download"):
        load("translate_wmt", tmp_path)
    with pytest.raises(bh.InputError, match="must be en"):
        load("translate_wmt", tmp_path, target_language="fr")


@pytest.mark.slow
def test_wmt_trains_on_2017_and_evaluates_on_2014(tmp_path):
    dataset = load("translate_wmt", write_wmt(tmp_path), **SMALL)
    for split, seed in (("train", 60), ("valid", 21), ("test", 22)):
        assert sorted(texts(dataset, split)) == sorted(pairs(seed, seed))
    reverse = load("translate_wmt", tmp_path, source_language="en", target_language="de", **SMALL)
    assert sorted(texts(reverse, "test")) == sorted((en, de) for de, en in pairs(22, 22))
