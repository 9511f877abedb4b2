"""`llama` against a float64 NumPy version, and its recipes against the published sizes."""

import json

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

import benchharness as bh
from benchharness.cli import app
from benchharness.params.paths import by_path

LENGTH, VOCABULARY = 6, 11
SIZES = {"width": 16, "head_dim": 4, "num_layers": 2, "mlp_dim": 12}
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (2, LENGTH))


def build(**hparams):
    spec = bh.DataSpec(
        input_shape=(LENGTH,), output_shape=(LENGTH, VOCABULARY), input_kind="tokens"
    )
    return bh.registry.models.get("llama")(spec, **SIZES | hparams)


def initial(module):
    return jax.jit(lambda: module.init(jax.random.key(0), TOKENS, False)["params"])()


def numpy_logits(params, tokens, options):
    """One sequence, one head at a time, with the rotations as complex products."""
    o = bh.registry.models.hparams("llama") | SIZES | options
    size = o["head_dim"]

    def norm(x, layer):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + o["norm_epsilon"]) * layer["scale"]

    def head(x, layer, name, number):
        x = x @ layer[f"{name}_proj"]["kernel"][:, number * size : (number + 1) * size]
        if name == "v":
            return x
        x = norm(x, layer[f"{name}_norm"]) if o["qk_norm"] == "rms" else x
        parts = np.split(x, 2, 1) if o["rope_pairs"] == "halves" else (x[:, ::2], x[:, 1::2])
        angles = np.outer(range(len(x)), o["rope_base"] ** -(np.arange(0, size, 2) / size))
        z = (parts[0] + 1j * parts[1]) * np.exp(1j * angles)
        return z / np.linalg.norm(z, axis=1, keepdims=True) if o["qk_norm"] == "l2" else z

    def attention(x, layer):
        count, mixed = o["width"] // size, []
        for number in range(count):
            shared = number * (o["num_kv_heads"] or count) // count
            scores = (head(x, layer, "q", number) @ head(x, layer, "k", shared).conj().T).real
            scores *= layer["scale"] if o["qk_norm"] == "l2" else size**-0.5
            scores[np.triu_indices(len(x), 1)] = -np.inf
            mixed.append(softmax(scores, axis=1) @ head(x, layer, "v", shared))
        return np.hstack(mixed) @ layer["o_proj"]["kernel"]

    def mlp(x, layer):
        of = {name: x @ layer[name]["kernel"] for name in layer.keys() - {"down_proj"}}
        if o["mlp"] == "swiglu":
            hidden = of["gate_proj"] * expit(of["gate_proj"]) * of["up_proj"]
        elif o["mlp"] == "sigmoid_glu":
            up, gate = np.split(of["up_gate_proj"], 2, 1)
            hidden = up * expit(gate)
        else:
            hidden = np.maximum(of["up_proj"], 0) ** 2
        return hidden @ layer["down_proj"]["kernel"]

    table = params["embed"]["embedding"]
    x = table[tokens]
    for layer in (params[f"layers_{number}"] for number in range(o["num_layers"])):
        x = x + attention(norm(x, layer["attention_norm"]), layer["attention"])
        x = x + mlp(norm(x, layer["mlp_norm"]), layer["mlp"])
    kernel = table.T if o["tie_embeddings"] else params["head"]["kernel"]
    logits, cap = norm(x, params["final_norm"]) @ kernel, o["logit_soft_cap"]
    return cap * np.tanh(logits / cap) if cap else logits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_kv_heads": 2, "qk_norm": "rms", "mlp": "squared_relu", "logit_soft_cap": 1.5},
        {"qk_norm": "l2", "mlp": "sigmoid_glu", "rope_pairs": "neighbours", "rope_base": 7.0},
        {"num_kv_heads": 1, "tie_embeddings": True, "norm_epsilon": 0.1},
    ],
    ids=str,
)
def test_the_logits_are_those_of_a_float64_version(options):
    module, rng = build(**options), np.random.default_rng(1)
    shapes = jax.eval_shape(lambda: initial(module))
    params = jax.tree.map(lambda tensor: rng.normal(0.1, 0.5, tensor.shape), shapes)
    logits = jax.jit(lambda p: module.apply({"params": p}, TOKENS, False))(params)
    expected = [numpy_logits(params, tokens, options) for tokens in TOKENS]
    np.testing.assert_allclose(logits, expected, atol=3e-5)


@pytest.mark.parametrize(("start", "factor"), [("depth_scaled", 0.5), ("zeros", 0)])
@pytest.mark.sampled("depth_scaled-0.5")
def test_the_output_projections_start_smaller(start, factor):
    sizes = {"width": 64, "mlp_dim": 64, "init_std": 0.1}
    for path, tensor in by_path(initial(build(output_init=start, qk_norm="l2", **sizes))).items():
        if path.endswith("attention/scale"):
            assert tensor == pytest.approx(np.log2(LENGTH**2 - LENGTH))
        elif tensor.ndim == 2:
            is_scaled = "o_proj" in path or "down_proj" in path or (not factor and "head" in path)
            assert np.std(tensor) == pytest.approx(0.1 * (factor if is_scaled else 1), rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 18}, r"width \(18\) must be a multiple of head_dim \(4\)"),
        ({"head_dim": 1}, "head_dim must be even"),
        ({"num_kv_heads": 3}, r"num_kv_heads \(3\) must divide .* = 4"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(options, message):
    with pytest.raises(bh.InputError, match=message):
        build(**options)


@pytest.mark.parametrize(
    ("recipe", "count"),
    [
        ("llama_tiny", 688_768),
        ("smollm2_135m", 134_515_008),
        ("algoperf_lm", 252_815_372),
        ("llama_130m", 134_105_856),
        ("llama_1b", 1_235_814_400),
        ("llama_7b", 6_738_415_616),
    ],
)
@pytest.mark.sampled("llama_tiny-688768")
def test_a_recipe_has_the_published_size_without_data(capsys, recipe, count):
    assert app.run(["cost", f"--hparam_file={recipe}"]) == 0
    assert json.loads(capsys.readouterr().out)["num_params"] == count


@pytest.mark.parametrize("tied", [False, True])
def test_muon_gets_the_kernels_of_the_blocks_and_nothing_else(capsys, tied):
    hparams = SIZES | {"model": "llama", "dataset": "text", "vocab_size": 256, "optimizer": "muon"}
    hparams |= {"tie_embeddings": tied, "qk_norm": "l2" if tied else "rms", "logit_soft_cap": 9}
    assert app.run(["params", f"--hparam_overrides={json.dumps(hparams)}"]) == 0
    rows = {line.split(",")[0]: line for line in capsys.readouterr().out.splitlines()[1:]}
    assert rows.pop("/embed/embedding").endswith("embedding,256,16,1,adam")
    assert tied or rows.pop("/head/kernel").endswith("head,16,256,1,adam")
    assert rows["/layers_1/mlp/down_proj/kernel"].endswith("hidden,12,16,1,muon")
    for path, row in rows.items():
        assert row.endswith(",1,muon") if path.endswith("kernel") else ",scale," in row, path
