import dataclasses

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.initializers.context import InitContext
from benchharness.initializers.meta_init import gradient_quotient
from benchharness.params.paths import by_path, map_with_path

DIGITS = bh.registry.datasets.get("digits")(Location())
BATCH = DIGITS.splits["train"].read(np.arange(256), None) | {"weights": np.ones(256, "f")}


def started(model="fully_connected", **hparams):
    """A model's own parameters, the context, and the list that receives the recorded rows."""
    if isinstance(model, str):
        model = bh.registry.models.get(model)(DIGITS.spec, **hparams)

    def apply(params, inputs):
        return model.apply({"params": params}, inputs, train=True)

    def objective(params, batch):
        logits = apply(params, batch["inputs"])
        losses = bh.registry.losses.get("cross_entropy")(logits, batch["targets"])
        return (losses * batch["weights"]).mean()

    rows = []
    context = InitContext(
        key=jax.random.key(1),
        model=model,
        data=DIGITS.spec,
        apply=apply,
        objective=objective,
        batch=lambda step: BATCH,
        record=lambda **row: rows.append(row),
    )
    variables = jax.jit(lambda key: model.init(key, BATCH["inputs"], train=False))
    return variables(jax.random.key(0))["params"], context, rows


def initialize(name, params, context, **hparams):
    return jax.device_get(bh.registry.initializers.get(name)(params, context, **hparams))


def zeros(**shapes):
    return {layer: {"kernel": np.zeros(shape, "f")} for layer, shape in shapes.items()}


@pytest.fixture(scope="module")
def context():
    return started()[1]


def test_noop_keeps_the_parameters():
    params, context, _ = started()
    assert bh.registry.initializers.get("noop")(params, context) is params


@pytest.mark.parametrize(
    ("scale", "mode", "distribution", "fans"),
    [
        (2.0, "fan_in", "truncated_normal", {"conv": 9 * 100, "query": 300}),
        (1.0, "fan_avg", "uniform", {"conv": 9 * 200, "query": 600}),
        (0.5, "fan_out", "normal", {"conv": 9 * 300, "query": 900}),
    ],
)
@pytest.mark.sampled("1.0-fan_avg-uniform-fans1", "2.0-fan_in-truncated_normal-fans0")
def test_variance_scaling_has_the_stated_variance(context, scale, mode, distribution, fans):
    params = zeros(conv=(3, 3, 100, 300), query=(300, 9, 100))
    hparams = {"init_scale": scale, "init_mode": mode, "init_distribution": distribution}
    drawn = initialize("variance_scaling", params, context, **hparams)
    for layer, fan in fans.items():
        assert drawn[layer]["kernel"].var() == pytest.approx(scale / fan, rel=0.01)


def test_kernels_get_their_own_keys_and_other_tensors_stay(context):
    others = {"embedding": np.ones((4, 4), "f"), "bias": np.ones((4, 4), "f")}
    drawn = initialize("variance_scaling", zeros(a=(4, 4), b=(4, 4)) | others, context)
    assert not np.allclose(drawn["a"]["kernel"], drawn["b"]["kernel"])
    assert all((drawn[name] == 1).all() for name in others)


def test_orthogonal_kernels_have_equal_singular_values_and_convolutions_one_tap(context):
    params = zeros(wide=(5, 8), tall=(8, 5), conv=(3, 3, 8, 5), query=(5, 2, 4))
    drawn = initialize("orthogonal", params, context, init_gain=2.0)
    conv, query = drawn["conv"]["kernel"], drawn["query"]["kernel"]
    for matrix in (
        drawn["wide"]["kernel"],
        drawn["tall"]["kernel"],
        conv[1, 1],
        query.reshape(5, 8),
    ):
        np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)
    assert np.count_nonzero(conv) == 8 * 5


@pytest.mark.parametrize(("activation", "hidden_bias"), [("tanh", 0.5), ("relu", 0.0)])
@pytest.mark.sampled("tanh-0.5")
def test_sparse_init_keeps_a_few_entries_in_each_row_and_column(activation, hidden_bias):
    params, context, _ = started(hid_sizes=(200,), activation_function=activation)
    sparse = initialize("sparse_init", params, context, non_zero_connection_weights=3)
    kernel = sparse["Dense_0"]["kernel"]
    kept = kernel != 0
    assert kept.sum(0).min() == 3
    assert kept.sum(1).min() >= 3
    assert kept.mean() == pytest.approx(1 - (1 - 3 / 64) * (1 - 3 / 200), rel=0.02)
    np.testing.assert_array_equal(kernel[kept], np.asarray(params["Dense_0"]["kernel"])[kept])
    assert (sparse["Dense_0"]["bias"] == hidden_bias).all()
    assert (sparse["Dense_1"]["bias"] == 0).all()


class Unsorted(nn.Module):
    """Its layers run in another order than their names', and one ignores its kernel's scale."""

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.Conv(4, (3, 3), name="z")(x)).reshape(len(x), -1)
        x = nn.relu(Standardized(name="y")(x))
        return nn.Dense(10, name="a", bias_init=nn.initializers.normal(0.5))(x)


class Standardized(nn.Module):
    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", nn.initializers.normal(), (x.shape[-1], 16))
        return x @ (kernel / kernel.std())


def test_lsuv_gives_each_layer_unit_variance_in_the_order_of_their_calls():
    params, context, rows = started(Unsorted())
    params = initialize("lsuv", params, context)
    _, seen = context.model.apply(
        {"params": params}, BATCH["inputs"], train=True, capture_intermediates=True
    )
    for layer in "za":
        assert seen["intermediates"][layer]["__call__"][0].var() == pytest.approx(1, abs=0.01)
    assert [row["path"] for row in rows] == ["/z/kernel", "/y/kernel", "/a/kernel"]
    for layer, size in (("y", 16), ("a", 10)):
        gram = params[layer]["kernel"].T @ params[layer]["kernel"]
        scale = 1 if layer == "y" else gram[0, 0]
        np.testing.assert_allclose(gram / scale, np.eye(size), atol=1e-5)


class CustomGradient(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        def call(layer, x):
            return layer(x)

        custom = nn.custom_vjp(call, lambda layer, x: nn.vjp(call, layer, x), lambda vjp, g: vjp(g))
        return custom(nn.Dense(10), x.reshape(len(x), -1))


def test_lsuv_scales_a_layer_inside_a_custom_derivative():
    params, context, _ = started(CustomGradient())
    outputs = context.apply(initialize("lsuv", params, context), BATCH["inputs"])
    assert outputs.var() == pytest.approx(1, abs=0.01)


def test_gradient_quotient_matches_a_dense_hessian():
    rng = np.random.default_rng(0)
    hessian = np.cov(rng.normal(size=(5, 20))).astype("f")
    params = {"a": rng.normal(size=2).astype("f"), "b": rng.normal(size=3).astype("f")}

    def loss(params):
        w, _ = ravel_pytree(params)
        return w @ hessian @ w / 2

    g = np.float64(hessian) @ np.concatenate([params["a"], params["b"]])
    expected = np.mean(abs((g - hessian @ g) / (g + 0.1 * np.sign(g)) - 1))
    assert gradient_quotient(params, loss, 0.1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_meta_init_repairs_a_network_that_starts_100_times_too_large():
    params, context, rows = started()
    large = map_with_path(lambda path, w: 100 * w if path == "/Dense_1/kernel" else w, params)
    repaired = initialize("meta_init", large, context, meta_steps=4000, meta_learning_rate=0.3)

    losses = [row["loss"] for row in rows]
    assert np.median(losses[-20:]) < np.median(losses[:20]) / 10
    assert context.objective(large, BATCH) > 20
    assert context.objective(repaired, BATCH) < 3  # Guessing gives 2.3.
    for path, after in by_path(repaired).items():
        before = by_path(large)[path]
        factor = np.linalg.norm(after) / np.linalg.norm(before) if after.ndim > 1 else 1
        np.testing.assert_allclose(after, factor * before, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_meta_init_takes_no_notice_of_l2():
    params, context, _ = started(hid_sizes=(10,))

    def with_l2(params, batch):
        return context.objective(params, batch) + 0.01 * optax.tree.norm(params, squared=True)

    plain, penalized = (
        initialize("meta_init", params, own, meta_steps=10)["Dense_0"]["kernel"]
        for own in (context, dataclasses.replace(context, objective=with_l2))
    )
    np.testing.assert_allclose(penalized, plain, rtol=1e-5)


@pytest.mark.parametrize("name", ["variance_scaling", "orthogonal", "sparse_init", "lsuv"])
def test_a_model_without_kernels_is_refused(context, name):
    with pytest.raises(bh.InputError, match="has none"):
        initialize(name, {"w": np.ones(3, "f")}, context)


def test_meta_init_refuses_data_that_it_cannot_draw(context):
    graphs = dataclasses.replace(context.data, input_kind="graphs")
    with pytest.raises(bh.InputError, match="this dataset has graphs"):
        initialize("meta_init", {}, dataclasses.replace(context, data=graphs))
