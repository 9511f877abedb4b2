"""The forms of attention agree, and the blockwise one needs memory in proportion to the length."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.models.parts import dot_product
from benchharness.models.parts.dot_product import attend, unfused
from benchharness.runtime import devices
from benchharness.training.workload.network import Network


def operands(length, seed=0):
    rng = np.random.default_rng(seed)
    return tuple(rng.normal(size=(1, length, heads, 8)).astype("f4") for heads in (4, 2, 2))


def derivatives(function):
    """A value, its gradient and a Hessian-vector product."""
    of_point = jax.value_and_grad(lambda point: jnp.sin(function(*point)).sum())
    return jax.jit(lambda point, vector: jax.jvp(of_point, (point,), (vector,)))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.sampled("True")
def test_blocks_of_uneven_size_give_the_derivatives_of_jaxs_own_attention(causal):
    arguments = operands(301), operands(301, seed=1)
    ours = derivatives(lambda *qkv: attend(*qkv, "blockwise", causal=causal))(*arguments)
    own = derivatives(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=causal))(*arguments)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, own)


def test_memory_grows_with_the_length_and_not_with_its_square():
    def temporaries(length, form):
        program = derivatives(lambda *qkv: attend(*qkv, form, causal=True))
        compiled = program.lower(operands(length), operands(length)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    long = temporaries(4096, "auto")
    assert long < 4.5 * temporaries(1024, "auto")
    assert long < temporaries(4096, "dense") / 8


@pytest.mark.parametrize(
    ("capability", "dtype", "form", "is_fused"),
    [
        ("9.0", "bfloat16", "auto", True),
        ("10.0", "float16", "auto", True),
        ("9.0", "float32", "auto", False),
        ("9.0", "bfloat16", "blockwise", False),
        ("7.5", "bfloat16", "auto", False),
        ("gfx942", "bfloat16", "auto", False),
    ],
)
def test_cudnn_is_asked_only_where_it_has_a_kernel(monkeypatch, capability, dtype, form, is_fused):
    gpu, asked = types.SimpleNamespace(compute_capability=capability), []
    monkeypatch.setattr(devices, "mesh", lambda: types.SimpleNamespace(devices=np.array([gpu])))
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda q, *_, **kw: asked.append(kw["implementation"]) or q
    )
    x = jax.ShapeDtypeStruct((1, 4, 2, 8), dtype)
    with unfused():
        jax.eval_shape(lambda x: attend(x, x, x, form, causal=True), x)
    assert asked == []
    jax.eval_shape(lambda x: attend(x, x, x, form, causal=True), x)
    assert asked == (["cudnn"] if is_fused else [])


@pytest.fixture
def cudnn(monkeypatch):
    """JAX traces its own cuDNN attention, with its checks, as it would on a GPU."""
    monkeypatch.setattr(dot_product, "_has_kernel", lambda device: True)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91900)


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize(
    ("overrides", "length", "is_fused"),
    [
        ({"model": "llama"}, 8, False),
        ({"model": "llama", "deterministic": False}, 8, True),
        ({"model": "llama", "deterministic": False}, 7, True),
        ({"model": "vit"}, 4, False),
        ({"model": "vit", "deterministic": False}, 4, True),
        ({"model": "vit", "deterministic": False}, 9, False),
    ],
)
def test_a_pack_traces_and_uses_cudnn_only_without_deterministic(overrides, length, is_fused):
    if overrides["model"] == "vit":
        side, sizes = int(length**0.5), {"variant": "Ti/1", "emb_dim": 16, "num_heads": 2}
        inputs, kind = np.zeros((2, side, side, 1), "f4"), "features"
    else:
        inputs, kind, sizes = np.zeros((2, length), "i4"), "tokens", {"width": 16, "head_dim": 8}
    sizes |= {"num_layers": 1, "attention": "auto", "model_dtype": "bfloat16"}
    config = read_config(bh.build_hparams(hparam_overrides=overrides | sizes))
    data = bh.DataSpec(input_shape=inputs.shape[1:], output_shape=(5,), input_kind=kind)
    network = Network(
        bh.registry.models.get(config.model.name)(data, **config.model.hparams), config.training
    )
    keys = jax.random.split(jax.random.key(0), 3)
    params, _ = jax.eval_shape(jax.vmap(lambda key: network.init(key, inputs)), keys)
    gradient = jax.grad(lambda params: network.apply(params, {}, inputs, 0)[0].sum())
    assert (
        "dot_product_attention_bwd" in str(jax.make_jaxpr(jax.vmap(gradient))(params))
    ) == is_fused


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_several_fused_layers_have_a_gradient_near_the_dense_one():
    def gradient(form):
        def loss(q, k, v):
            for _ in range(3):
                q = attend(q, k, v, form, causal=True)
            return jnp.sin(q.astype(jnp.float32)).sum()

        point = (x.astype(jnp.bfloat16) for x in operands(512))
        return np.float32(jax.jit(jax.grad(loss, 2))(*point))

    fused, dense = gradient("auto"), gradient("dense")
    assert 0 < np.linalg.norm(fused - dense) < 2e-2 * np.linalg.norm(dense)


@pytest.mark.parametrize("causal", [True, False])
def test_cudnn_never_gets_an_odd_length_and_the_result_is_the_same(monkeypatch, causal):
    own = jax.nn.dot_product_attention

    def only_even(q, k, v, implementation, **options):
        assert q.shape[1] == k.shape[1] == 6
        return own(q, k, v, **options)

    monkeypatch.setattr(dot_product, "_can_fuse", lambda q: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", only_even)
    ours = jax.jit(lambda *qkv: attend(*qkv, "auto", causal=causal))(*operands(5))
    expected = jax.jit(lambda *qkv: own(*qkv, is_causal=causal))(*operands(5))
    np.testing.assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize("model", ["transformer", "vit"])
def test_the_older_models_give_the_same_outputs_in_blocks(monkeypatch, model):
    monkeypatch.setattr(dot_product, "_QUERIES_PER_BLOCK", 3)
    rng, hparams = np.random.default_rng(0), {"emb_dim": 8, "num_heads": 2, "num_layers": 1}
    if model == "vit":
        inputs, kind = rng.normal(size=(2, 8, 8, 1)), "features"
        hparams |= {"variant": "Ti/2"}
    else:
        inputs, kind = rng.integers(0, 5, (2, 7)), "tokens"
        hparams |= {"qkv_dim": 8, "mlp_dim": 8, "positions": "rotary"}
    spec = bh.DataSpec(input_shape=inputs.shape[1:], output_shape=(5,), input_kind=kind)
    build = bh.registry.models.get(model)
    dense, blockwise = build(spec, **hparams), build(spec, **hparams, attention="blockwise")
    shapes = jax.eval_shape(lambda: dense.init(jax.random.key(0), inputs, False))
    variables = jax.tree.map(lambda tensor: rng.normal(0, 0.5, tensor.shape), shapes)
    outputs = jax.jit(lambda v: [m.apply(v, inputs, False) for m in (dense, blockwise)])(variables)
    np.testing.assert_allclose(*outputs, atol=1e-5)


def test_dropout_of_the_scores_needs_all_of_them():
    spec = bh.DataSpec(input_shape=(4,), output_shape=(4, 5), input_kind="tokens")
    with pytest.raises(bh.InputError, match="attention_dropout_rate needs attention to be dense"):
        bh.registry.models.get("transformer")(spec, attention="auto", attention_dropout_rate=0.1)
