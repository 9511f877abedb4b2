"""Roles and fans come from how a tensor is used, whatever it is called."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchharness.params.tracing.interpreter import trace_roles
from benchharness.training.workload.roles import find_roles
from tests.params.models import random_model, roles_of, summary


@pytest.mark.parametrize("seed", range(30))
def test_a_random_model_has_the_roles_and_fans_that_it_was_built_with(seed):
    model = random_model(seed)
    roles = roles_of(model, model.example())
    assert summary(roles) == model.expected()
    for role in roles.values():
        tensor = np.arange(np.prod(role.shape)).reshape(role.shape)
        np.testing.assert_array_equal(role.from_matrices(role.to_matrices(tensor)), tensor)
        np.testing.assert_array_equal(role.from_layers(role.to_layers(tensor)), tensor)


def traced(function, **shapes):
    """The roles in `function(x, **params)`, between a first and a last layer."""

    def forward(params, _, x):
        params = dict(params)
        first, last = params.pop("first"), params.pop("last")
        return function(x @ first, **params).reshape(len(x), -1)[:, :4] @ last

    shapes |= {"first": (6, 4), "last": (4, 2)}
    params = {name: jax.ShapeDtypeStruct(shape, "f") for name, shape in shapes.items()}
    return trace_roles(forward, params, {}, np.ones((3, 6), "f"))


def looped(x, w):
    for layer in range(len(w)):
        x = jnp.tanh((x @ w[layer, :, 0]) * (x @ w[layer, :, 1]))
    return x


def routed(x, w, router):
    return jnp.einsum("bd,bdf->bf", x, w[(x @ router).argmax(-1)])


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, None), lambda _, g: (g, g))

CASES = {
    "a Python loop over fused layers": (looped, {"w": (5, 4, 2, 4)}, ("hidden", 4, 8, 5)),
    "fori_loop": (
        lambda x, w: jax.lax.fori_loop(0, 5, lambda i, x: x @ w[i], x),
        {"w": (5, 4, 4)},
        ("hidden", 4, 4, 5),
    ),
    "while_loop": (
        lambda x, w: jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: x @ w, x),
        {"w": (4, 4)},
        ("hidden", 4, 4, 1),
    ),
    "cond": (
        lambda x, w: jax.lax.cond(x.sum() > 0, lambda: x, lambda: (x @ w)[:, :4]),
        {"w": (4, 8)},
        ("hidden", 4, 8, 1),
    ),
    "unstack": (
        lambda x, w: x @ jnp.unstack(w)[0] @ jnp.unstack(w)[1],
        {"w": (2, 4, 4)},
        ("hidden", 4, 4, 2),
    ),
    "custom_vjp": (custom, {"w": (4, 8)}, ("hidden", 4, 8, 1)),
    "the kernel on the left": (lambda x, w: (w @ x.T).T, {"w": (8, 4)}, ("hidden", 4, 8, 1)),
    "a router's experts": (routed, {"w": (5, 4, 8), "router": (4, 5)}, ("hidden", 4, 8, 5)),
    "ragged experts": (
        lambda x, w: jax.lax.ragged_dot(x, w, jnp.array([1, 2])),
        {"w": (2, 4, 8)},
        ("hidden", 4, 8, 2),
    ),
    "weight normalization": (
        lambda x, w, g: x @ (g * w / jnp.linalg.norm(w, axis=0)),
        {"w": (4, 8), "g": (8,)},
        ("hidden", 4, 8, 1),
    ),
    "a folded gain": (
        lambda x, w, v: x @ (w[:, None] * v),
        {"w": (4,), "v": (4, 8)},
        ("scale", 1, 4, 1),
    ),
    "a low-rank left": (
        lambda x, w, b: x @ (w @ b),
        {"w": (4, 2), "b": (2, 8)},
        ("hidden", 4, 2, 1),
    ),
    "a low-rank right": (
        lambda x, a, w: x @ (a @ w),
        {"a": (4, 2), "w": (2, 8)},
        ("hidden", 2, 8, 1),
    ),
    "the projection of a table": (
        lambda x, table, w: x + (table @ w)[x.argmax(-1)],
        {"table": (5, 3), "w": (3, 4)},
        ("hidden", 3, 4, 1),
    ),
    "joined kernels": (
        lambda x, w, v: x @ jnp.concatenate([v, w], 1),
        {"w": (4, 3), "v": (4, 5)},
        ("hidden", 4, 3, 1),
    ),
    "an einsum that only scales": (
        lambda x, w: jnp.einsum("bd,d->bd", x, w),
        {"w": (4,)},
        ("scale", 1, 4, 1),
    ),
    "a bias in heads": (lambda x, w: x.reshape(3, 2, 2) + w, {"w": (2, 2)}, ("bias", 1, 4, 1)),
    "relative positions": (
        lambda x, w: x[..., None] + w[np.array([0, 1, 1, 2])],
        {"w": (3, 2)},
        ("embedding", 3, 2, 1),
    ),
    "inputs mixed with outputs": (
        lambda x, w: x @ w.reshape(4, 6),
        {"w": (6, 4)},
        ("other", 1, 24, 1),
    ),
    "a threshold": (lambda x, w: jnp.maximum(x[:, None], w), {"w": (5, 4)}, ("other", 1, 20, 1)),
    "unused": (lambda x, w: x, {"w": (4, 4)}, ("other", 1, 16, 1)),
    "empty": (lambda x, w: x + w.reshape(-1).sum(), {"w": (0, 4)}, ("other", 1, 0, 1)),
}


@pytest.mark.parametrize("case", CASES)
def test_one_use(case):
    function, shapes, expected = CASES[case]
    rows = summary(traced(function, **shapes))
    assert rows["/w"] == expected
    assert (rows["/first"], rows["/last"]) == (("input", 6, 4, 1), ("head", 4, 2, 1))


def interpolation(old, new):
    return np.stack(
        [np.interp(np.linspace(0, old - 1, new), range(old), r) for r in np.eye(old)], 1
    )


@pytest.mark.parametrize(
    ("shape", "positions", "role"),
    [
        ((5, 4), lambda w: jax.image.resize(w, (6, 4), "linear"), "embedding"),
        ((9, 4), lambda w: jax.image.resize(w, (6, 4), "lanczos3"), "embedding"),
        ((4, 4, 4), lambda w: jax.image.resize(w, (2, 3, 4), "cubic").reshape(6, 4), "embedding"),
        (
            (5, 4),
            lambda w: jnp.vstack([w[:1], jax.image.resize(w[1:], (5, 4), "cubic")]),
            "embedding",
        ),
        ((3, 4), lambda w: jax.image.resize(w, (6, 4), "nearest"), "embedding"),
        ((3, 4), lambda w: interpolation(3, 6) @ w, "embedding"),
        ((9, 4), lambda w: jax.nn.one_hot(jnp.arange(6), 9) @ w, "embedding"),
        ((5, 4), lambda w: jnp.sin(jnp.arange(30.0).reshape(6, 5)) @ w, "hidden"),
    ],
)
def test_a_resized_table_is_an_embedding_and_a_kernel_of_sinusoids_is_not(shape, positions, role):
    rows = summary(traced(lambda x, w: x[:, None] + positions(w), w=shape))
    assert rows["/w"] == (role, np.prod(shape[:-1]), 4, 1)


def each(x, w):
    return nn.relu(jnp.einsum("bd,edf->bef", x, w))


def attend(x, w, v):
    return jnp.einsum(
        "bhs,shk->bhk", jnp.einsum("bhk,shk->bhs", each(x, w), each(x, v)), each(x, v)
    )


EXPERTS = {
    "two layers": lambda x, w, v, g: jnp.einsum("bef,efd,be->bed", each(x, w), v, g).sum(1),
    "gated between": lambda x, w, v, g: jnp.einsum("bef,efd->bd", each(x, w) * g[..., None], v),
    "one einsum": lambda x, w, v, g: jnp.einsum("bef,efd,be->bd", each(x, w), v, g),
    "vmap": lambda x, w, v, g: jax.vmap(lambda w, v: nn.relu(x @ w) @ v)(w, v).mean(0),
    "a weighted sum": lambda x, w, v, g: (each(x, w) * g[..., None]).sum(1),
    "a product with the gate": lambda x, w, v, g: jnp.einsum("be,bef->bf", g, each(x, w)),
    "the best output": lambda x, w, v, g: jnp.take_along_axis(
        each(x, w), g.argmax(1)[:, None, None], 1
    ),
    "mixed kernels": lambda x, w, v, g: jnp.einsum(
        "bd,bdf->bf", x, jnp.einsum("be,edf->bdf", g, w)
    ),
}


@pytest.mark.parametrize("case", EXPERTS)
def test_experts_that_all_get_one_input_are_a_stack(case):
    def layer(x, w, v, router):
        return EXPERTS[case](x, w, v, nn.softmax(x @ router))

    rows = summary(traced(layer, w=(2, 4, 8), v=(2, 8, 4), router=(4, 2)))
    assert (rows["/w"], rows["/router"]) == (("hidden", 4, 8, 2), ("hidden", 4, 2, 1))
    assert rows["/v"] in [("hidden", 8, 4, 2), ("other", 1, 64, 1)]


def test_heads_that_are_stored_like_experts_are_one_matrix_although_they_are_gated():
    def layer(x, w, v, gate, out):
        return jnp.einsum("bhk,hkd->bd", attend(x, w, v) * nn.sigmoid(x @ gate)[..., None], out)

    rows = summary(traced(layer, w=(2, 4, 8), v=(2, 4, 8), gate=(4, 2), out=(2, 8, 4)))
    assert rows["/w"] == rows["/v"] == ("hidden", 4, 16, 1)
    assert rows["/out"] == ("hidden", 16, 4, 1)


def test_a_router_picks_biases_and_scales_but_a_codebook_is_an_embedding():
    def layer(x, w, b, g, router, codes):
        top = jax.lax.top_k(x @ router, 2)[1]
        y = (jnp.einsum("bd,bkdf->bkf", x, w[top]) + b[top]) * jnp.take(g, top, axis=0)
        return y.sum(1) + codes[x.argmax(-1)]

    rows = summary(traced(layer, w=(5, 4, 8), b=(5, 8), g=(5, 8), router=(4, 5), codes=(4, 8)))
    assert [rows[path] for path in ("/b", "/g")] == [("bias", 1, 8, 5), ("scale", 1, 8, 5)]
    assert rows["/codes"] == ("embedding", 4, 8, 1)


def test_the_matrices_are_those_that_multiply_the_inputs():
    def product(x, w):
        return jnp.einsum("kfe,bek->bef", w, x.reshape(-1, 2, 2))

    role, rng = traced(product, w=(2, 5, 2))["/w"], np.random.default_rng(0)
    x, w = rng.normal(size=(3, 4)), rng.normal(size=(2, 5, 2))
    by_matrices = x.reshape(3, 2, 2).swapaxes(0, 1) @ role.to_matrices(w)
    np.testing.assert_allclose(by_matrices.swapaxes(0, 1), product(x, w), atol=1e-5)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.ConvTranspose(4, (3,), (2,), transpose_kernel=True, name="up")(x)
        x = nn.RNN(nn.OptimizedLSTMCell(5, name="cell"))(x)
        return nn.Dense(2, name="a")(x) + nn.Dense(2, name="b")(x)


def test_flax_s_recurrent_and_transposed_layers_and_two_heads():
    rows = summary(roles_of(Recurrent(), np.ones((1, 6, 7), "f")))
    assert rows["/up/kernel"] == ("input", 21, 4, 1)
    assert rows["/cell/if/kernel"] == ("hidden", 4, 5, 1)
    assert rows["/cell/hf/kernel"] == ("hidden", 5, 5, 1)
    assert rows["/cell/hf/bias"] == ("bias", 1, 5, 1)
    assert rows["/a/kernel"] == rows["/b/kernel"] == ("head", 5, 2, 1)


def test_an_nnx_model_with_scanned_layers_and_tied_embeddings():
    from flax import nnx

    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.wte = nnx.Embed(11, 8, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
            self.layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(
                jax.random.split(rngs.params(), 3)
            )

        def __call__(self, tokens, train):
            step = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return self.wte.attend(step(self.attention(self.wte(tokens)), self.layers))

    rows = summary(roles_of(nnx.bridge.to_linen(Tied), np.ones((1, 5), "i")))
    assert rows["/wte/embedding"] == ("embedding", 11, 8, 1)
    assert rows["/attention/query/kernel"] == rows["/attention/out/kernel"] == ("hidden", 8, 8, 1)
    assert rows["/attention/query/bias"] == ("bias", 1, 8, 1)
    assert rows["/layers/kernel"] == ("hidden", 8, 8, 3)
    assert rows["/layers/bias"] == ("bias", 1, 8, 3)


class Pooling(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        latents = self.param("latents", nn.initializers.ones, (3, 8))
        queries = nn.LayerNorm(name="norm")(jnp.broadcast_to(latents, (len(x), 3, 8)))
        x = nn.MultiHeadDotProductAttention(2, name="pool")(queries, nn.Dense(8)(x))
        return nn.Dense(2)(x)


def test_learned_queries_are_tokens_and_not_a_factor_of_a_kernel():
    rows = summary(roles_of(Pooling(), np.ones((1, 5, 7), "f")))
    assert rows["/latents"] == ("embedding", 3, 8, 1)
    assert rows["/pool/query/kernel"] == rows["/pool/key/kernel"] == ("hidden", 8, 8, 1)
    assert rows["/pool/query/bias"] == rows["/norm/bias"] == ("bias", 1, 8, 1)
    assert rows["/norm/scale"] == ("scale", 1, 8, 1)


class Auxiliary(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(8)(x)
        extra = self.param("extra", nn.initializers.ones, (8, 8))
        outputs = nn.Dense(3, name="last")(x + x @ extra if train else x)
        self.sow("intermediates", "probe", nn.Dense(2)(outputs))
        return outputs


def test_a_kernel_used_only_in_training_is_found_and_a_probe_does_not_hide_the_head():
    roles = find_roles(Auxiliary(), np.ones((1, 5), "f"), ())
    assert summary(roles.traced)["/extra"] == ("hidden", 8, 8, 1)
    assert roles.traced["/last/kernel"].role == "head"
    assert not roles.unclear
