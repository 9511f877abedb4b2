"""The forms of attention agree, and the blockwise one needs memory in proportion to the length."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import benchharness as bh
from benchharness.models.parts import dot_product
from benchharness.models.parts.dot_product import attend, unfused
from benchharness.runtime import devices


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


def test_no_two_calls_of_cudnn_are_identical_but_all_have_one_scale(monkeypatch):
    scales = []
    monkeypatch.setattr(dot_product, "_can_fuse", lambda q: True)
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda q, *_, scale, **kw: scales.append(scale) or q
    )
    jax.eval_shape(
        lambda *qkv: [attend(*qkv, "auto", causal=True) for _ in range(50)], *operands(4)
    )
    assert len(set(scales)) == 50
    assert set(np.float32(scales)) == {np.float32(8**-0.5)}


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_several_fused_layers_have_a_deterministic_gradient_near_the_dense_one():
    def gradient(form):
        def loss(q, k, v):
            for _ in range(3):
                q = attend(q, k, v, form, causal=True)
            return jnp.sin(q.astype(jnp.float32)).sum()

        options = devices.compiler_options(deterministic=True, has_batch_norm=False)
        point = (x.astype(jnp.bfloat16) for x in operands(512))
        return np.float32(jax.jit(jax.grad(loss, 2), compiler_options=options)(*point))

    fused, dense = gradient("auto"), gradient("dense")
    np.testing.assert_array_equal(gradient("auto"), fused)
    assert 0 < np.linalg.norm(fused - dense) < 2e-2 * np.linalg.norm(dense)


@pytest.mark.parametrize("causal", [True, False])
def test_an_odd_length_is_padded_for_cudnn_without_changing_the_result(monkeypatch, causal):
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
