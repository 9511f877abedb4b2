import json
import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import Tokenizer

import benchharness as bh
from benchharness.models.parts.token_model import TokenModel
from benchharness.training.workload import network
from tests.datasets.text.test_documents import DOCUMENTS, json_lines
from tests.datasets.written_data import write

TABLE = np.random.default_rng(0).normal(size=(300, 300)).astype(np.float32)


class Bigram(TokenModel):
    def features(self, tokens, train):
        return tokens

    @nn.compact
    def logits(self, tokens):
        table = TABLE[: self.vocab_size, : self.vocab_size]
        return self.param("table", lambda key: jnp.asarray(table))[tokens]


@pytest.fixture
def evaluated(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "_LOGITS_PER_SLICE", 2000)
    monkeypatch.setattr(bh.registry.models, "_components", dict(_loaded_models()))
    bh.registry.models.register("fixed_bigram")(lambda spec: Bigram(spec.num_outputs))

    def evaluate(**hparams):
        hparams |= {"model": "fixed_bigram", "dataset": "text", "max_target_length": 11}
        hparams |= {"metrics": "language_model_metrics", "batch_size": 5}
        hps, data = bh.build_hparams(hparam_overrides=hparams), tmp_path / "data"
        (report,) = bh.train(hps, tmp_path / "trial", data_dir=data, num_train_steps=0)
        return {key[6:]: value for key, value in report.items() if key.startswith("valid/")}

    return evaluate


def _loaded_models():
    bh.registry.models.get("transformer")
    return bh.registry.models._components


def in_float64(tokens, vocab_size, num_bytes=None):
    inputs, targets = np.array(tokens[:-1]), np.array(tokens[1:])
    logits = TABLE[inputs, :vocab_size].astype(float)
    nats = -log_softmax(logits, axis=1)[np.arange(len(targets)), targets]
    metrics = {"error_rate": (logits.argmax(1) != targets).mean(), "ce_loss": nats.mean()}
    metrics |= {"perplexity": math.exp(nats.mean()), "num_examples": len(targets)}
    if num_bytes:
        metrics["bits_per_byte"] = nats.sum() / math.log(2) / num_bytes
    return pytest.approx(metrics, rel=1e-5)


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300"])
def test_the_metrics_of_text_equal_those_of_float64(tmp_path, evaluated, tokenizer):
    write(tmp_path / "data" / "train.jsonl", json_lines(DOCUMENTS[:20]))
    write(tmp_path / "data" / "val.jsonl", json_lines(DOCUMENTS[20:]))
    found = evaluated(tokenizer=tokenizer)
    num_bytes = len("".join(DOCUMENTS[20:]).encode())
    if tokenizer == "bytes":
        tokens = list(b"\xff".join(text.encode() for text in DOCUMENTS[20:]))
        assert found == in_float64(tokens, 256, num_bytes - 1)
        assert "dataset_files" not in json.loads((tmp_path / "trial/meta_data.json").read_text())
    else:
        kept = Tokenizer.from_file(str(tmp_path / "trial" / "tokenizer.json"))
        tokens = kept.encode("<|endoftext|>".join(DOCUMENTS[20:])).ids
        assert found == in_float64(tokens, 300, num_bytes - len(kept.decode(tokens[:1])))


def test_shards_have_no_bits_per_byte(tmp_path, evaluated):
    tokens = TABLE.argmax(1)[np.arange(400) % 7].tolist() + TABLE.argmax(1).tolist()
    (tmp_path / "data").mkdir()
    for name in ("train", "val"):
        np.save(tmp_path / "data" / name, tokens)
    assert evaluated(vocab_size=300) == in_float64(tokens, 300)


def test_errors_count_ties_and_nan_as_classification_metrics_do():
    outputs, targets = np.array([[0, 0], [0, 0], [1, 2], [np.nan, 0.0]]), np.array([0, 1, 1, 0])
    bundle = bh.registry.metrics.get("language_model_metrics")
    assert bundle(outputs, targets)["error_rate"].tolist() == [False, True, False, True]
    with pytest.raises(bh.InputError, match="needs tokens or classes"):
        bundle(outputs, outputs)
