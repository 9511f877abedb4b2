import gzip
import lzma

import numpy as np
import pytest

import benchharness as bh
from tests.datasets.written_data import load, read_all, write
from tests.datasets.written_workloads import contents

TEXT = "".join(f"Line {i}: naïve façade\n" for i in range(40))


def targets(split):
    batch = read_all(split)
    np.testing.assert_array_equal(batch["inputs"][:, 1:], batch["targets"][:, :-1])
    return batch["targets"][batch["weights"] > 0].tolist()


def all_tokens(dataset, *names):
    """Those of the named splits, or of all, with the first of each."""
    splits = [dataset.splits[name] for name in names or dataset.splits]
    return [t for split in splits for t in (int(read_all(split)["inputs"][0, 0]), *targets(split))]


def test_the_last_tenth_is_held_out_and_each_byte_is_a_target_once(tmp_path):
    content = TEXT.encode()
    path = write(tmp_path / "a.txt", content)
    dataset = load("text", path, max_target_length=16, max_eval_target_length=7)
    edge = len(content) * 9 // 10
    assert targets(dataset.splits["train"]) == list(content[1:edge])
    assert targets(dataset.splits["valid"]) == list(content[edge + 1 :])
    assert read_all(dataset.splits["valid"])["inputs"].shape[1] == 7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    saved = write(tmp_path / "b.txt", TEXT.replace("\n", "\r\n").encode(encoding))
    clean = write(tmp_path / "a.txt", TEXT.encode())
    np.testing.assert_equal(contents(load("text", saved)), contents(load("text", clean)))


def test_token_files_give_their_tokens_and_vocabulary(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 50_000, (2, 500)).astype("<u2")
    for name, part in zip(("train.bin", "val.bin"), tokens, strict=True):
        part.tofile(tmp_path / name)
    dataset = load("text", tmp_path)
    assert [targets(split) for split in dataset.splits.values()] == tokens[:, 1:].tolist()
    assert dataset.spec.vocab_sizes == (tokens.max() + 1,)
    with pytest.raises(bh.InputError, match="vocab_size is 100, but"):
        load("text", tmp_path, vocab_size=100)
    write(tmp_path / "val.bin", b"abc")
    with pytest.raises(bh.InputError, match=r"val\.bin has an odd number of bytes"):
        load("text", tmp_path)


@pytest.mark.parametrize(("dtype", "vocabulary"), [("<u4", 65), ("<u4", 200_000), ("<i8", 50_000)])
def test_wider_tokens_are_not_read_as_uint16(tmp_path, dtype, vocabulary):
    tokens = np.random.default_rng(0).integers(vocabulary, size=500).astype(dtype)
    with pytest.raises(bh.InputError, match="tokens of 32 or 64 bits"):
        load("text", write(tmp_path / "train.bin", tokens.tobytes()))


def test_tokens_inside_another_format_are_not_read_as_bare_ones(tmp_path):
    tokens = np.arange(500, dtype="<u2")
    with (tmp_path / "train.bin").open("wb") as file:
        np.save(file, tokens)
    with pytest.raises(bh.InputError, match=r"is a \.npy file"):
        load("text", tmp_path)
    with pytest.raises(bh.InputError, match="is gzipped"):
        load("text", write(tmp_path / "train.bin", gzip.compress(tokens.tobytes()).ljust(2000)))


def test_a_changed_file_or_a_damaged_cache_is_converted_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = load("text", write(tmp_path / "a.txt", TEXT.encode()))
    after = load("text", write(tmp_path / "a.txt", TEXT.encode() + b"!"))
    assert before.fingerprint != after.fingerprint
    (cached,) = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
    cached.write_bytes(cached.read_bytes()[:50])
    assert targets(load("text", tmp_path / "a.txt").splits["valid"])[-1] == ord("!")


@pytest.mark.parametrize(
    "saved",
    [
        ["train_a.txt", "train_a.txt.gz", "train_b.txt", "val.txt"],
        ["train_a.txt.gz", "train_a.txt.xz", "train_b.txt", "val.txt", "val.txt.gz"],
        ["train_a.txt", "train_b.txt.xz", "val.txt.xz"],
    ],
)
def test_each_text_of_a_folder_is_read_once_however_it_is_packed(tmp_path, saved):
    texts = {"train_a": b"first text", "train_b": b"second text", "val": b"held out"}
    packers = {"txt": bytes, "gz": gzip.compress, "xz": lzma.compress}
    for name in saved:
        stem, *_, suffix = name.split(".")
        write(tmp_path / name, packers[suffix](texts[stem]))
    dataset = load("text", tmp_path)
    assert bytes(all_tokens(dataset, "train")) == b"first textsecond text"
    assert bytes(all_tokens(dataset, "valid")) == b"held out"
