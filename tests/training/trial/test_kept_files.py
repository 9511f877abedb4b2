"""A stored trial goes on with the tokens that it began with."""

import json
import shutil

import pytest

import benchharness as bh
from benchharness.training.saved_trial import evaluate_checkpoint
from tests.datasets.text.test_documents import DOCUMENTS, json_lines
from tests.datasets.text.test_tokenizer import TEXT, saved, trained
from tests.datasets.written_data import write

TINY = {"model": "transformer", "dataset": "text", "max_target_length": 8, "num_layers": 1}
TINY |= {"emb_dim": 8, "num_heads": 1, "qkv_dim": 8, "mlp_dim": 8, "batch_size": 64}


def train(trial, data, steps, **hparams):
    hps = bh.build_hparams(hparam_overrides=TINY | {"rng_seed": 0} | hparams)
    return list(bh.train(hps, trial, data_dir=data, num_train_steps=steps))[-1]["valid/ce_loss"]


def test_a_trial_needs_neither_the_cache_nor_the_tokenizers_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data, file = write(tmp_path / "a.txt", TEXT.encode()), saved(trained("gpt2"), tmp_path)
    unbroken = train(tmp_path / "unbroken", data, 4, tokenizer=file)
    halfway = train(tmp_path / "trial", data, 2, tokenizer=file)
    shutil.rmtree(tmp_path / "cache")
    file.unlink()
    assert evaluate_checkpoint(tmp_path / "trial")["valid/ce_loss"] == halfway
    assert train(tmp_path / "trial", data, 4, tokenizer=file) == unbroken


def test_a_trial_from_before_json_lines_is_refused_by_the_faults_name(tmp_path):
    data, trial = write(tmp_path / "a.txt", json_lines(DOCUMENTS)), tmp_path / "trial"
    train(trial, data, 2)
    hparams = json.loads((trial / "hparams.json").read_text())
    for key in ("tokenizer", "end_token", "text_column"):
        del hparams[key]
    write(trial / "hparams.json", json.dumps(hparams).encode())
    metadata = json.loads((trial / "meta_data.json").read_text())
    write(trial / "meta_data.json", json.dumps(metadata | {"format_version": 1}).encode())
    with pytest.raises(bh.InputError, match="JSON syntax were read as tokens"):
        train(trial, data.rename(tmp_path / "a.jsonl"), 4)
