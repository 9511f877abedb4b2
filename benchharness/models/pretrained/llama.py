"""Reads the weights of a `LlamaForCausalLM` of Hugging Face's `transformers`."""

import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchharness.errors import InputError
from benchharness.formats.documents import load_document
from benchharness.hyperparameters.values import convert
from benchharness.models.pretrained.weights_file import WeightsFile
from benchharness.models.text.llama import Architecture, Llama
from benchharness.params.paths import Tree, map_with_path

_LAYER_NAMES = {
    "embed": "embed_tokens",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "final_norm": "norm",
    "head": "lm_head",
}
_HPARAMS = {
    "vocab_size": "vocab_size",
    "hidden_size": "width",
    "num_hidden_layers": "num_layers",
    "head_dim": "head_dim",
    "num_key_value_heads": "num_kv_heads",
    "intermediate_size": "mlp_dim",
    "tie_word_embeddings": "tie_embeddings",
    "rope_theta": "rope_base",
    "rms_norm_eps": "norm_epsilon",
}
"""By the key in `config.json`."""
_ALWAYS = {"mlp": "swiglu", "qk_norm": "none", "rope_pairs": "halves", "logit_soft_cap": None}
_SUPPORTED = {"model_type": "llama", "hidden_act": "silu", "rope_type": "default"}


def hugging_face_name(path: str) -> str:
    """That of a parameter of `llama`, in the `named_parameters` of a `LlamaForCausalLM`."""
    *layers, kind = path[1:].replace("layers_", "layers.").split("/")
    own = kind if layers[-1] == "attention" else "weight"  # The scale of `qk_norm: l2`.
    name = ".".join([*(_LAYER_NAMES.get(layer, layer) for layer in layers), own])
    return name if layers == ["head"] else f"model.{name}"


def import_llama(file: WeightsFile, module: Llama, template: Mapping[str, Tree]) -> dict[str, Tree]:
    _check_hparams(module.arch, file.path)
    head, table = file.tensors.get("lm_head.weight"), file.tensors.get("embed_tokens.weight", 0)
    if module.arch.tie_embeddings and head is not None and np.array_equal(head, table):
        del file.tensors["lm_head.weight"]

    def take(our_path: str, wanted: Any) -> np.ndarray:
        name = hugging_face_name(our_path).removeprefix("model.")
        if not our_path.endswith("/kernel"):
            return file.take(name, wanted.shape, wanted.dtype)
        return np.ascontiguousarray(file.take(name, wanted.shape[::-1], wanted.dtype).T)

    params = map_with_path(take, template["params"])
    file.check_all_taken(ignored_suffix="rotary_emb.inv_freq")
    return {"params": params}


def _check_hparams(arch: Architecture, weights: Path) -> None:
    """Shapes do not show the rotary base or the size of a head, and wrong ones spoil the model."""
    needed, path = dict(_ALWAYS), weights.with_name("config.json")
    if path.is_file():
        needed |= _described_hparams(path)
    else:
        warnings.warn(
            f"there is no config.json beside {weights}, so head_dim, rope_base and norm_epsilon "
            "are not checked against the weights."
        )
    wrong = {key: value for key, value in needed.items() if not _agree(getattr(arch, key), value)}
    if wrong:
        given = {key: getattr(arch, key) for key in wrong}
        raise InputError(
            f"{weights} is for a model with the hparams {json.dumps(wrong)}, but this one has "
            f"{json.dumps(given)}."
        )


def _described_hparams(path: Path) -> dict[str, Any]:
    config = load_document(path)
    if not isinstance(config, Mapping):
        raise InputError(f"{path} must hold a JSON object.")
    # Version 5 of `transformers` moved both the base and the scaling into rope_parameters.
    for key in ("rope_parameters", "rope_scaling"):
        if rope := convert(config.get(key), dict | None, f"{key} in {path}"):
            unnamed = "scaled" if rope.get("factor", 1) != 1 else None
            config = {**config, "rope_type": rope.get("type", unnamed), **rope}
    config = {key: value for key, value in config.items() if value is not None}
    for key, supported in _SUPPORTED.items():
        if config.get(key, supported) != supported:
            raise InputError(
                f"{path} has the {key} {config[key]!r}, but the model llama has only {supported!r}."
            )
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads > 0:
        config = {"head_dim": width // heads, "num_key_value_heads": heads} | config
    config = {"rope_theta": 10_000.0} | config  # Early files leave it out.
    return {ours: config[theirs] for theirs, ours in _HPARAMS.items() if theirs in config}


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, int | float) and abs(theirs) < 1e300:
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return bool(ours == theirs)
