"""Targets for shards, sentence pairs, recordings, and tables of typed columns."""

import functools
import io
import lzma
import struct
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece

from benchharness import registry
from benchharness.datasets.core.dataset import Location
from benchharness.datasets.text.pieces import load_pieces
from tests.datasets.text.test_tokens import all_tokens
from tests.datasets.written_data import load, read_all, write
from tests.datasets.written_pairs import pairs
from tests.datasets.written_recordings import TEXTS, phantom, spoken, write_chapter, write_volume
from tests.fuzzing.damage import damage, damaged_bytes, damaged_file
from tests.fuzzing.targets import unpacked

PAIRS = list(dict.fromkeys(pairs(30)))[:12]


def headed_shard(folder, rng):
    """llm.c's form, beside a good shard. Damage among the tokens cannot be seen."""
    magic, version, dtype = rng.choice([(20240520, 1, "<u2"), (20240801, 7, "<u4")])
    header = struct.pack("<3i", magic, version, 300).ljust(1024, b"\0")
    good = header + np.arange(300, dtype=dtype).tobytes()
    write(folder / "train.bin", good)
    content = write(folder / "val.bin", damaged_bytes(good, rng)).read_bytes()
    assert (
        all_tokens(load("text", folder), "valid") == np.frombuffer(content[1024:], dtype).tolist()
    )


@functools.cache
def _piece_model():
    with tempfile.NamedTemporaryFile() as source:
        sentences = [sentence for pair in PAIRS for sentence in pair]
        return load_pieces("unigram:48", Location(), [Path(source.name)], lambda: sentences).content


def piece_model(folder, rng):
    good = _piece_model()
    # The pieces come first. Most of the file is the normalizer's table.
    cut = rng.choice([1000, len(good)])
    file = write(folder / "my.model", damaged_bytes(good[:cut], rng) + good[cut:])
    for language, lines in zip(("de", "en"), zip(*PAIRS, strict=True), strict=True):
        write(folder / f"train.{language}", "\n".join(lines).encode())
    dataset = load("aligned_text", folder, tokenizer=file)
    model = sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes())
    batch = read_all(dataset.splits["valid"])
    tokens = batch["targets"][batch["weights"] > 0]
    assert tokens.tolist() == [*model.encode(PAIRS[9][1]), model.eos_id()]
    assert isinstance(dataset.to_text(np.arange(dataset.spec.num_outputs)), str)


def aligned_text(folder, rng):
    """No sentence is ever paired with the translation of another."""
    sides = ["".join(f"{line}\n" for line in side).encode() for side in zip(*PAIRS, strict=True)]
    for stem in ("train", "val"):
        write(folder / f"{stem}.de", sides[0])
    write(folder / "train.en", sides[1])
    if rng.random() < 0.3:
        content = sides[1]
        write(folder / "val.en.xz", damaged_bytes(lzma.compress(content, preset=0), rng))
    else:
        content = write(folder / "val.en", damaged_file(sides[1], rng)).read_bytes()
    model = write(folder / "my.model", _piece_model())
    dataset = load("aligned_text", folder, tokenizer=model)
    inputs = read_all(dataset.splits["valid"])["inputs"]
    texts = (map(dataset.to_text, inputs[side]) for side in ("source", "target"))
    found = set(zip(*texts, strict=True))
    for pair, line in zip(PAIRS, unpacked(content).splitlines(), strict=False):
        assert line != pair[1].encode() or pair in found


def _clips(folder):
    """Each clip's samples and transcript."""
    dataset = load("librispeech", folder, tokenizer="characters", max_clip_seconds=1.0)
    batch = read_all(dataset.splits["train"])
    inputs, codes = batch["inputs"], batch["targets"]["text"]
    return [
        (audio[:length].tolist(), "".join(map(chr, text[text > 0])))
        for audio, length, text in zip(inputs["audio"], inputs["lengths"], codes, strict=True)
    ]


def flac(folder, rng):
    """FLAC's frames have checksums, so a clip is refused or has exactly the written samples."""
    damage(write_chapter(folder, "train", TEXTS[:1]) / "19-7-0000.flac", rng)
    assert _clips(folder) == [(spoken(TEXTS[0]).tolist(), TEXTS[0])]


def transcripts(folder, rng):
    file = write_chapter(folder, "train", TEXTS[:3]) / "19-7.trans.txt"
    good = file.read_bytes().splitlines()
    lines = damage(file, rng).splitlines()
    found = _clips(folder)  # Without a clip whose transcript has become too long.
    for line, text in zip(good, TEXTS[:3], strict=True):
        assert line not in lines or (spoken(text).tolist(), text) in found


def kept_files(folder, rng):
    """What a speech trial keeps. A change that is not refused must show in the fingerprint."""
    write_chapter(folder, "train", TEXTS[:2])
    build = functools.partial(registry.datasets.get("librispeech"), tokenizer="characters")
    good = build(Location(folder), max_clip_seconds=1.0)
    name = rng.choice(sorted(good.files))
    kept = good.files | {name: damage(write(folder / name, good.files[name]), rng)}
    found = build(Location(folder, kept_files=kept), max_clip_seconds=1.0)
    assert (found.fingerprint == good.fingerprint) == (found.files == good.files)


def mri_volume(folder, rng):
    """HDF5 has no checksums on its values, so only their shapes and range can be held to."""
    damage(write_volume(folder / "train" / "a.h5", phantom(shape=(2, 12, 12))), rng)
    batch = read_all(load("fastmri", folder, image_size=8).splits["train"])
    assert batch["inputs"].shape[1:] == batch["targets"]["image"].shape[1:] == (8, 8, 1)
    assert all(np.isfinite(array).all() for array in (batch["inputs"], *batch["targets"].values()))


def typed_table(folder, rng):
    """Both formats have checksums on their values."""
    columns = {"x": np.arange(20) / 4, "y": np.arange(20) % 2}
    file = io.BytesIO()
    if rng.random() < 0.5:
        pq.write_table(pa.table(columns), file, write_page_checksum=True)
    else:
        rng.choice([np.savez, np.savez_compressed])(file, **columns)
    path = write(folder / "table", damaged_bytes(file.getvalue(), rng))
    splits = load("table", path, target_column="y", standardize=False).splits.values()
    found = np.vstack([np.c_[split.arrays["inputs"], split.arrays["targets"]] for split in splits])
    assert sorted(found.tolist()) == np.c_[columns["x"], columns["y"]].tolist()


TARGETS = [headed_shard, piece_model, aligned_text, flac, transcripts, mri_volume, typed_table]
TARGETS += [kept_files]
