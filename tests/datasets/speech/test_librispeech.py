import random
import re
import shutil
import sys

import jax
import numpy as np
import pytest
import sentencepiece
import soundfile

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from tests.datasets.written_data import load, read_all, write
from tests.datasets.written_recordings import TEXTS, spoken, write_chapter, write_librispeech
from tests.fuzzing.damage import damaged_bytes

SMALL = {"tokenizer": "characters", "max_clip_seconds": 1.0, "max_transcript_length": 16}


def speech(root, **hparams):
    return load("librispeech", root, **SMALL | hparams)


def transcripts(dataset, split="train"):
    targets = read_all(dataset.splits[split])["targets"]
    pairs = zip(targets["tokens"], targets["lengths"], strict=True)
    return [dataset.to_text(tokens[:length]) for tokens, length in pairs]


@pytest.fixture
def chapter(tmp_path):
    return write_chapter(tmp_path, "train-clean-100")


@pytest.mark.parametrize("tokenizer", ["characters", "unigram:16"])
def test_clips_keep_their_samples_and_words(tmp_path, chapter, tokenizer):
    dataset = speech(tmp_path, tokenizer=tokenizer)
    batch = read_all(dataset.splits["train"])
    assert transcripts(dataset) == TEXTS
    for row, samples in enumerate(map(spoken, TEXTS)):
        assert batch["inputs"]["lengths"][row] == len(samples)
        padded = np.pad(samples, (0, 16_000 - len(samples)))
        np.testing.assert_array_equal(batch["inputs"]["audio"][row], padded)
    np.testing.assert_array_equal(batch["weights"], (batch["targets"]["tokens"] != 0).sum(1))
    assert dataset.spec.output_shape == (25, 7 if tokenizer == "characters" else 16)


def test_the_folders_of_the_unpacked_archives_become_splits(tmp_path):
    names = ["train-clean-100", "train-other-500", "dev-clean", "dev-other", "test-clean"]
    for name, text in zip([*names, "test-other"], TEXTS, strict=True):
        folder = write_chapter(tmp_path / "LibriSpeech", name, [text])
        write(folder / "._19-7-0000.flac", b"macOS")
    dataset = speech(tmp_path, skipped_folders=("test-other",))
    found = {split: transcripts(dataset, split) for split in dataset.splits}
    assert found == {"train": TEXTS[:2], "valid": TEXTS[2:4], "test": TEXTS[4:5]}


def test_a_split_without_flac_files_is_refused_unless_it_is_skipped(tmp_path):
    for path in list(write_librispeech(tmp_path).glob("dev-clean/*/*/*.flac")):
        path.rename(path.with_suffix(".wav"))
    with pytest.raises(bh.InputError, match="dev-clean has text but no FLAC files"):
        speech(tmp_path)
    assert list(speech(tmp_path, skipped_folders=("dev-clean",)).splits) == ["train"]


def test_a_misspelt_folder_to_skip_is_refused_and_a_published_one_may_be_absent(tmp_path):
    with pytest.raises(bh.InputError, match=r"'dev_clean', .* Did you mean dev-clean\?"):
        speech(write_librispeech(tmp_path), skipped_folders=("dev_clean",))
    assert list(speech(tmp_path, skipped_folders=("test-other",)).splits) == ["train", "valid"]


def test_a_folder_below_the_splits_is_refused(chapter):
    with pytest.raises(bh.InputError, match="train-clean-100 has no split with FLAC files"):
        speech(chapter.parent.parent)


def test_training_features_are_standardized_by_bin(tmp_path, chapter):
    dataset = speech(tmp_path)
    inputs = jax.jit(dataset.prepare)(read_all(dataset.splits["train"]))["inputs"]
    assert inputs["lengths"].tolist() == [6 * len(text) for text in TEXTS]
    is_real = np.arange(100) < np.asarray(inputs["lengths"])[:, None]
    features = np.asarray(inputs["features"])
    np.testing.assert_allclose(features[is_real].mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(features[is_real].std(0), 1, atol=1e-3)
    assert not features[~is_real].any()


@pytest.mark.parametrize("tokenizer", ["characters", "unigram:16"])
def test_a_stored_trial_keeps_its_tokens_and_statistics(tmp_path, tokenizer):
    first = speech(write_librispeech(tmp_path), tokenizer=tokenizer)
    shutil.rmtree(tmp_path / "train-clean-100")
    with pytest.raises(bh.InputError, match="has no training folder"):
        speech(tmp_path)
    location = Location(tmp_path, kept_files=first.files)
    later = bh.registry.datasets.get("librispeech")(location, **SMALL | {"tokenizer": tokenizer})
    assert later.files == first.files
    assert later.splits["valid"].fingerprint() == first.splits["valid"].fingerprint()


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    first = speech(write_librispeech(tmp_path / "a")).fingerprint
    assert speech(write_librispeech(tmp_path / "b")).fingerprint == first
    write_chapter(tmp_path / "b", "dev-clean", [*TEXTS[:2], "ADD A DAB"])
    assert speech(tmp_path / "b").fingerprint != first


def test_clips_over_the_limits_are_left_out_with_a_warning(tmp_path, chapter):
    for limit in ({"max_clip_seconds": 0.42}, {"max_transcript_length": 7}):
        with pytest.warns(UserWarning, match=r"2 of the 6 train clips, such as .*19-7-0000.flac"):
            assert transcripts(speech(tmp_path, **limit)) == [t for t in TEXTS if len(t) <= 7]
    with pytest.raises(bh.InputError, match="6 of the 6 train clips"):
        speech(tmp_path, max_clip_seconds=0.1)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(" ", "\t").encode("utf-16"),
        lambda text: text.replace(" ", " \xa0").replace("\n", " \n\n").encode("cp1252"),
        lambda text: b"\n".join(line.encode("utf-8-sig") for line in text.splitlines()[::-1]),
    ],
)
def test_transcripts_are_read_as_people_save_them(tmp_path, chapter, save):
    path = chapter / "19-7.trans.txt"
    path.write_bytes(save(path.read_text()))
    assert transcripts(speech(tmp_path)) == TEXTS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", r"19-7-0001.flac has no transcript. Add a line to .*19-7.trans.txt"),
        ("19-7-0001", r"line 2 of .*19-7.trans.txt has no words"),
        ("19-7-0009 DAD", r"line 2 of .*19-7.trans.txt starts with '19-7-0009'"),
        ("19-7-0000 DAD", r"line 2 of .*19-7.trans.txt is a second transcript"),
        ("19-7-0001 DAD DA", r"19-7-0001.flac is too long for its 0.18 s: it needs 6 .* has 5"),
        ("19-7-0001 ADDDA", r"19-7-0001.flac is too long .* it needs 7 outputs"),
    ],
)
def test_a_wrong_transcript_is_refused_with_its_file(tmp_path, chapter, line, message):
    path = chapter / "19-7.trans.txt"
    path.write_text(path.read_text().replace("19-7-0001 DAD", line))
    with pytest.raises(bh.InputError, match=message):
        speech(tmp_path)


def test_a_transcript_that_needs_every_output_is_accepted(tmp_path, chapter):
    path = chapter / "19-7.trans.txt"
    path.write_text(path.read_text().replace("0001 DAD", "0001 ADDA"))
    assert transcripts(speech(tmp_path))[1] == "ADDA"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: soundfile.write(path, spoken("DAD"), 8000), r"1 channel\(s\) at 8,000 Hz"),
        (lambda path: soundfile.write(path, np.zeros((9000, 2)), 16_000), r"2 channel\(s\)"),
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), "damaged|shorter"),
        (lambda path: path.write_bytes(b"<html>Not found</html>"), "is not FLAC"),
        (lambda path: path.write_bytes(b""), "is not FLAC"),
        (lambda path: soundfile.write(path, np.zeros(9000), 16_000, format="WAV"), "but WAV"),
    ],
)
def test_wrong_audio_is_refused_at_the_start_even_after_caching(tmp_path, spoil, message):
    speech(write_librispeech(tmp_path))
    spoil(path := tmp_path / "dev-clean/19/7/19-7-0000.flac")
    with pytest.raises(bh.InputError, match=f"{re.escape(str(path))} .*({message})"):
        speech(tmp_path)


def test_24_bit_audio_has_the_same_scale(tmp_path, chapter):
    soundfile.write(chapter / "19-7-0001.flac", spoken("DAD"), 16_000, "PCM_24")
    audio = read_all(speech(tmp_path).splits["train"])["inputs"]["audio"]
    np.testing.assert_array_equal(audio[1, :2880], spoken("DAD"))


@pytest.mark.exhaustive  # `make test` has the fuzz target flac.
def test_damaged_audio_is_refused_by_name_or_read_rightly(tmp_path):
    path = write_chapter(tmp_path, "train", TEXTS[:1]) / "19-7-0000.flac"
    good, samples, refused = path.read_bytes(), spoken(TEXTS[0]), 0
    for seed in range(150):
        path.write_bytes(damaged_bytes(good, random.Random(seed)))
        try:
            inputs = read_all(speech(tmp_path).splits["train"])["inputs"]
        except bh.InputError as error:
            assert path.name in str(error)
            refused += 1
        else:
            np.testing.assert_array_equal(inputs["audio"][0, : inputs["lengths"][0]], samples)
    assert 0 < refused < 150


@pytest.mark.parametrize("tokenizer", ["characters", "unigram:16"])
def test_a_reference_keeps_characters_that_training_lacks(tmp_path, chapter, tokenizer):
    write_chapter(tmp_path, "dev-clean", ["CAB", "A CAFÉ"])
    with pytest.warns(UserWarning, match=r"1 of 2 transcripts, .*dev-clean/19/7/19-7-0001.flac"):
        valid = speech(tmp_path, tokenizer=tokenizer).splits["valid"]
    assert read_all(valid)["targets"]["text"].view("U16").ravel().tolist() == ["CAB", "A CAFÉ"]


def test_an_unknown_piece_is_never_taken_for_the_blank(tmp_path, chapter):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=tmp_path / "own", vocab_size=9, minloglevel=2
    )
    assert transcripts(speech(tmp_path, tokenizer=tmp_path / "own.model")) == TEXTS
    write_chapter(tmp_path, "dev-clean", ["A FAB CAB"])
    with pytest.raises(bh.InputError, match=r"cannot spell .*dev-clean/19/7/19-7-0000.flac"):
        speech(tmp_path, tokenizer=tmp_path / "own.model")


def test_a_missing_library_names_the_extra(tmp_path, chapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(bh.InputError, match="install the extra `speech`"):
        speech(tmp_path)


@pytest.mark.exhaustive
def test_the_real_clips_are_all_read(real_data):
    dataset = speech(real_data / "an4", max_clip_seconds=6.4, max_transcript_length=64)
    assert [len(split) for split in dataset.splits.values()] == [869, 79, 130]
    lines = [path.read_text() for path in sorted(real_data.glob("an4/dev-clean/*/*/*.txt"))]
    assert transcripts(dataset, "valid") == re.findall(r"^\S+ (.*)", "".join(lines), re.MULTILINE)
