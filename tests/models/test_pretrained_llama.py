"""Importing the weights of a Llama from `transformers`."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import benchharness as bh
from tests import support

CONFIG = {
    "model_type": "llama",
    "hidden_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "rope_theta": 500,
    "rope_scaling": None,
}
HPARAMS = {"width": 8, "head_dim": 4, "num_kv_heads": 1, "num_layers": 1, "mlp_dim": 6}
SHAPES = {
    "lm_head": (256, 8),
    "model.embed_tokens": (256, 8),
    "model.norm": 8,
    "model.layers.0.input_layernorm": 8,
    "model.layers.0.post_attention_layernorm": 8,
    "model.layers.0.self_attn.q_proj": (8, 8),
    "model.layers.0.self_attn.k_proj": (4, 8),
    "model.layers.0.self_attn.v_proj": (4, 8),
    "model.layers.0.self_attn.o_proj": (8, 8),
    "model.layers.0.mlp.gate_proj": (6, 8),
    "model.layers.0.mlp.up_proj": (6, 8),
    "model.layers.0.mlp.down_proj": (8, 6),
}
rng = np.random.default_rng(0)
TENSORS = {f"{name}.weight": rng.random(n).astype(ml_dtypes.bfloat16) for name, n in SHAPES.items()}


def imported(folder, tensors=TENSORS, config=CONFIG, **overrides):
    save_file(tensors, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    (folder / "text.txt").write_text("to be or not to be, " * 20)
    hparams = HPARAMS | {"rope_base": 500, "max_target_length": 4, "batch_size": 2} | overrides
    support.run(
        support.hparams(model="llama", dataset="text", **hparams),
        folder / "1",
        data_dir=folder / "text.txt",
        external_checkpoint_path=folder / "model.safetensors",
        num_train_steps=0,
        eval_num_batches=0,
    )
    return bh.load_checkpoint(folder / "1")["params"]


def test_tensors_land_in_their_layers(tmp_path):
    params = imported(tmp_path)
    layer = params["layers_0"]
    for ours, name in [
        (params["embed"]["embedding"], "model.embed_tokens"),
        (params["head"]["kernel"].T, "lm_head"),
        (layer["attention"]["q_proj"]["kernel"].T, "model.layers.0.self_attn.q_proj"),
        (layer["mlp_norm"]["scale"], "model.layers.0.post_attention_layernorm"),
    ]:
        np.testing.assert_array_equal(ours, TENSORS[f"{name}.weight"].astype("f4"))


def test_a_tied_head_may_be_stored_twice_and_a_missing_config_is_pointed_out(tmp_path):
    tensors = TENSORS | {"lm_head.weight": TENSORS["model.embed_tokens.weight"]}
    with pytest.warns(UserWarning, match="no config.json beside .* rope_base"):
        assert "head" not in imported(tmp_path, tensors, config=None, tie_embeddings=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_base": 100}, r'hparams {"rope_base": 500}, but this one has {"rope_base": 100.0}'),
        ({"head_dim": 2, "num_kv_heads": 2}, r'hparams {"head_dim": 4, "num_kv_heads": 1}, but'),
        ({"rope_pairs": "neighbours"}, r'hparams {"rope_pairs": "halves"}'),
        ({"config": CONFIG | {"rope_parameters": {"rope_theta": 9}}}, r'{"rope_base": 9}, but'),
        ({"config": CONFIG | {"rope_scaling": {"rope_type": "llama3"}}}, "the rope_type 'llama3'"),
        ({"config": CONFIG | {"model_type": "gemma"}}, "the model_type 'gemma'"),
        ({"config": CONFIG | {"rope_scaling": {"factor": 8}}}, "the rope_type 'scaled'"),
        ({"config": CONFIG | {"rope_scaling": "linear"}}, "rope_scaling in .* must be a mapping"),
        ({"config": CONFIG | {"rope_theta": 10**400}}, "is for a model with the hparams"),
        ({"tensors": TENSORS | {"norm.weight": np.ones(8)}}, "two tensors for norm.weight"),
        ({"tensors": TENSORS | {"model.norm.weight": np.ones(8, "i1")}}, "int8, and not floating"),
        ({"config": [1]}, "config.json must hold a JSON object"),
        ({"mlp_dim": 7}, r"down_proj.weight of .* \(8, 6\), but the model needs \(8, 7\)"),
        ({"tie_embeddings": True}, "a tensor lm_head.weight, which the model lacks"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_weights_for_other_hparams_are_refused_and_nothing_is_written(tmp_path, changes, message):
    with pytest.raises(bh.InputError, match=message):
        imported(tmp_path, **changes)
    assert not (tmp_path / "1").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smollm2_has_the_loss_that_transformers_gives_and_fine_tunes(real_data, tmp_path):
    if not (folder := os.environ.get("BENCHHARNESS_TEST_SMOLLM2")):
        pytest.skip("set BENCHHARNESS_TEST_SMOLLM2 to the folder of SmolLM2-135M-Instruct")
    overrides = {"tokenizer": f"{folder}/tokenizer.json"}
    overrides |= {"lr_hparams": {"schedule": "constant", "base_lr": 3e-5}}
    text = (real_data / "tiny_shakespeare.txt").read_text()[:9000]
    tokens = pytest.importorskip("tokenizers").Tokenizer.from_file(overrides["tokenizer"])
    _, end = tokens.encode(text).offsets[1024]  # Only to cut the text after 1,025 tokens.
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "train.txt").write_text(text[:end])
    (tmp_path / "text" / "val.txt").write_text(text[end:])
    before, after = support.run(
        bh.build_hparams(hparam_file="smollm2_135m", hparam_overrides=overrides),
        tmp_path / "trial",
        data_dir=tmp_path / "text",
        external_checkpoint_path=Path(folder, "model.safetensors"),
        num_train_steps=1,
        eval_steps=[0],
        eval_num_batches=1,
    )
    assert before["train/num_examples"] == 1024
    assert before["train/ce_loss"] == pytest.approx(3.7623, abs=0.002)
    assert after["train/ce_loss"] < before["train/ce_loss"] - 0.1
    assert after["valid/ce_loss"] < before["valid/ce_loss"]
