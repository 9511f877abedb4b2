import itertools
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.datasets.core.known_specs import stand_in
from benchharness.datasets.text import documents, encoding
from tests.datasets.text.test_documents import DOCUMENTS, json_lines
from tests.datasets.text.test_tokens import all_tokens
from tests.datasets.written_data import load, read_all, write

WORDS = ["the", "cat's", "naïve", "数字", "😀", "1234567", "\n\n", "    ", "</s>", "a", "Hello,"]
RUNS = ["1" * 700, "a" * 701, " " * 500, "ab" * 333, "😀" * 300]
_rng = random.Random(0)
TEXT = "".join(" ".join(_rng.choices(WORDS, k=150)) + run for run in RUNS * 2) + " end"


def trained(kind, end="</s>"):
    """Small tokenizers, built as the published ones of these names are."""
    tokenizer, options = Tokenizer(models.BPE()), {"vocab_size": 330, "show_progress": False}
    options["special_tokens"] = ["<s>", end, "<unk>"]
    trainer = trainers.BpeTrainer(**options, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    if kind == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    elif kind == "llama3":
        words = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    elif kind == "llama2":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def saved(tokenizer, folder):
    return write(folder / "model" / "tokenizer.json", tokenizer.to_str().encode())


def num_bytes(dataset, split):
    return read_all(dataset.splits[split])["amounts"]["bytes"].sum(dtype=float)


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "bert"])
@pytest.mark.parametrize("piece", [100, 397])
@pytest.mark.sampled("100-gpt2", "397-llama3", "397-llama2", "397-bert")
def test_pieces_give_the_ids_and_bytes_of_the_whole_text(tmp_path, monkeypatch, kind, piece):
    monkeypatch.setattr(documents, "_PIECE", piece)
    monkeypatch.setattr(encoding, "_OVERLAP", 256)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 3000)
    tokenizer = trained(kind)
    whole = tokenizer.encode(TEXT, add_special_tokens=False)
    for name in ("train.txt", "val.txt"):
        write(tmp_path / name, TEXT.encode())
    dataset = load("text", tmp_path, tokenizer=saved(tokenizer, tmp_path))
    assert all_tokens(dataset, "train") == whole.ids
    assert num_bytes(dataset, "valid") == len(TEXT[whole.offsets[0][1] :].encode())
    assert dataset.spec.vocab_sizes == (tokenizer.get_vocab_size(),)


def test_smollm2s_tokenizer_gives_the_librarys_ids(real_data):
    folder = os.environ.get("BENCHHARNESS_TEST_SMOLLM2")
    if not folder:
        pytest.skip("set BENCHHARNESS_TEST_SMOLLM2 to a folder with SmolLM2's tokenizer.json")
    path, file = real_data / "tiny_shakespeare.txt", str(Path(folder, "tokenizer.json"))
    expected = Tokenizer.from_file(file).encode(path.read_text()).ids
    assert all_tokens(load("text", path, tokenizer=file)) == expected


def test_a_files_truncation_padding_and_dropout_are_ignored(tmp_path):
    tokenizer = trained("gpt2")
    expected = tokenizer.encode(TEXT).ids
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=20_000)
    tokenizer.model.dropout = 0.5
    path = write(tmp_path / "a.txt", TEXT.encode())
    assert all_tokens(load("text", path, tokenizer=saved(tokenizer, tmp_path).parent)) == expected


@pytest.mark.parametrize(("end", "hparams"), [("</s>", {}), ("<stop>", {"end_token": "<stop>"})])
def test_the_end_token_goes_between_documents_and_files(tmp_path, end, hparams):
    tokenizer = trained("llama3", end)
    write(tmp_path / "a.jsonl", json_lines(DOCUMENTS[:-1]))
    write(tmp_path / "b.ndjson", json_lines(DOCUMENTS[-1:]))
    dataset = load("text", tmp_path, tokenizer=saved(tokenizer, tmp_path), **hparams)
    ended = itertools.chain(*([*tokenizer.encode(text).ids, 1] for text in DOCUMENTS))
    assert all_tokens(dataset) == list(ended)[:-1]


def test_an_unknown_end_token_is_needed_only_between_documents(tmp_path):
    tokenizer = trained("llama3", "<stop>")
    file, path = saved(tokenizer, tmp_path), write(tmp_path / "a.txt", TEXT.encode())
    assert all_tokens(load("text", path, tokenizer=file)) == tokenizer.encode(TEXT).ids
    write(tmp_path / "b.txt", TEXT.encode())
    with pytest.raises(bh.InputError, match="Set end_token"):
        load("text", tmp_path, tokenizer=file)
    with pytest.raises(bh.InputError, match="Did you mean <stop>"):
        load("text", tmp_path, tokenizer=file, end_token="stop")


@pytest.mark.parametrize("has_valid_file", [False, True])
def test_bpe_is_lossless_and_never_sees_held_out_text(tmp_path, has_valid_file):
    train, valid = ("the cat sat on the mat " * 50)[:900], " zzzz" * 20
    write(tmp_path / "train.txt", (train if has_valid_file else train + valid).encode())
    if has_valid_file:
        write(tmp_path / "val.txt", valid.encode())
    dataset = load("text", tmp_path, tokenizer="bpe:300")
    tokenizer = Tokenizer.from_buffer(dataset.files["tokenizer.json"])
    assert [tokenizer.decode(all_tokens(dataset, s)) for s in ("train", "valid")] == [train, valid]
    assert "Ġcat" in tokenizer.get_vocab()
    assert [token for token in tokenizer.get_vocab() if "z" in token] == ["z"]
    assert dataset.spec.vocab_sizes == (300,)


def test_bpe_is_the_same_without_the_cache_and_in_any_format(tmp_path, monkeypatch):
    found = []
    for name, content in {"a.txt": TEXT.encode(), "a.jsonl": json_lines([TEXT])}.items():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache of {name}"))
        dataset = load("text", write(tmp_path / name, content), tokenizer="bpe:290")
        found.append((dataset.files, dataset.fingerprint))
    assert found[0] == found[1]
    assert len(json.loads(found[0][0]["tokenizer.json"])["model"]["vocab"]) == 290


@pytest.mark.parametrize("name", ["bpe:400", "gone/tokenizer.json"])
def test_a_stored_trial_gets_the_tokenizer_that_it_kept(tmp_path, name):
    tokenizer, path = trained("gpt2"), write(tmp_path / "a.txt", TEXT.encode())
    location = Location(path, kept_files={"tokenizer.json": tokenizer.to_str().encode()})
    dataset = bh.registry.datasets.get("text")(location, tokenizer=name)
    assert all_tokens(dataset) == tokenizer.encode(TEXT).ids


def test_shards_take_their_vocabulary_from_a_tokenizer_file(tmp_path):
    tokenizer = trained("gpt2")
    file, size = saved(tokenizer, tmp_path), tokenizer.get_vocab_size()
    np.save(tmp_path / "a.npy", np.arange(99))
    assert load("text", tmp_path, tokenizer=file).spec.vocab_sizes == (size,)
    np.save(tmp_path / "b.npy", np.array([0, size]))
    with pytest.raises(bh.InputError, match=rf"b\.npy has the token {size}"):
        load("text", tmp_path, tokenizer=file)
    with pytest.raises(bh.InputError, match="holds tokens already"):
        load("text", tmp_path, tokenizer="bpe:300")


@pytest.mark.parametrize(
    ("hparams", "message"),
    [
        ({"tokenizer": "bpe:256"}, "a size from 257"),
        ({"tokenizer": "bpe"}, "as in bpe:8192"),
        ({"tokenizer": "gpt2"}, "gpt2 does not exist. Nothing is downloaded"),
        ({"tokenizer": "a.txt"}, r"a\.txt is not a tokenizer\.json"),
        ({"tokenizer": "bpe:300", "vocab_size": 299}, "needs at least 300"),
        ({"vocab_size": 255}, "needs at least 256"),
        ({"end_token": "</s>"}, "bytes has its own"),
    ],
)
def test_a_wrong_hparam_is_named(tmp_path, monkeypatch, hparams, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bh.InputError, match=message):
        load("text", write(tmp_path / "a.txt", TEXT.encode()), **hparams)


def test_only_a_tokenizer_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    path = write(tmp_path / "a.jsonl", json_lines([TEXT]))
    assert all_tokens(load("text", path)) == list(TEXT.encode())
    with pytest.raises(bh.InputError, match="install the extra `text`"):
        load("text", path, tokenizer="bpe:300")


@pytest.mark.parametrize("given", [{"tokenizer": "bpe:300"}, {"vocab_size": 512}])
def test_the_stand_in_has_the_shapes_of_the_real_data(tmp_path, given):
    hparams = {"max_target_length": 16, "vocab_size": None, "tokenizer": "bytes"}
    real = load("text", write(tmp_path / "a.txt", TEXT.encode()), **hparams | given)
    described = [
        (
            (d.spec.input_shape, d.spec.output_shape, d.spec.input_kind, d.spec.vocab_sizes),
            {k: (v.shape[1:], v.dtype) for k, v in read_all(d.splits["train"], seed=0).items()},
        )
        for d in (real, stand_in("text", hparams | given))
    ]
    assert described[0] == described[1]
    assert stand_in("text", hparams) is None
