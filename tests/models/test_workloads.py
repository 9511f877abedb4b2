import jax
import numpy as np
import pytest

import benchharness as bh
from tests.support import hparams, random_variables, run


def images(side, classes):
    return bh.DataSpec(input_shape=(side, side, 3), output_shape=(classes,))


TOKENS = bh.DataSpec(input_shape=(9,), output_shape=(9, 7), input_kind="tokens", vocab_sizes=(7,))
PIXELS = bh.DataSpec(input_shape=(28, 28, 1), output_shape=(784,), target_kind="binary")
ORIGINAL_VIT = {"pool_type": "tok", "posemb": "learn"}
AUTOENCODER_WIDTHS = np.array([784, 1000, 500, 250, 30, 250, 500, 1000, 784])


@pytest.mark.parametrize(
    ("name", "data", "sizes", "count"),
    [
        (
            "wide_resnet",
            images(32, 10),
            {"blocks_per_group": 4, "channel_multiplier": 10},
            36_479_194,
        ),
        ("vit", images(224, 1000), {"variant": "S/16"} | ORIGINAL_VIT, 22_050_664),
        ("vit", images(224, 1000), {"variant": "B/16"} | ORIGINAL_VIT, 86_567_656),
        ("autoencoder", PIXELS, {}, (AUTOENCODER_WIDTHS[:-1] + 1) @ AUTOENCODER_WIDTHS[1:]),
    ],
    ids=["wide_resnet", "vit_s", "vit_b", "autoencoder"],
)
@pytest.mark.sampled("wide_resnet", "vit_s", "autoencoder")
def test_parameter_counts(name, data, sizes, count):
    model = bh.registry.models.get(name)(data, **sizes)
    inputs = np.zeros((1, *data.input_shape))
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), inputs, train=False))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count


@pytest.mark.parametrize("positions", ["sinusoidal", "rotary"])
@pytest.mark.sampled("rotary")
def test_a_token_changes_only_the_predictions_of_later_ones(positions):
    sizes = {"emb_dim": 8, "qkv_dim": 8, "num_heads": 2, "num_layers": 2, "mlp_dim": 8}
    rates = {"dropout_rate": 0.1, "attention_dropout_rate": 0.1}
    model = bh.registry.models.get("transformer")(TOKENS, positions=positions, **sizes, **rates)
    text, key = np.array([[3, 1, 4, 1, 5, 2, 6, 5, 3, 5]]), jax.random.key(0)
    variables = random_variables(model, text[:, :-1], False)

    @jax.jit
    def predictions(text):
        """Row i is for token i + 1; in evaluation, then in training."""
        modes = (model.apply(variables, text[:, :-1], t, rngs={"dropout": key}) for t in (0, 1))
        return [outputs[0] for outputs in modes]

    for position in range(9):
        changed = np.where(np.arange(10) == position, 0, text)  # 0 is also the padding.
        for before, after in zip(predictions(text), predictions(changed), strict=True):
            np.testing.assert_array_equal(after[:position], before[:position])
            assert (after[position:] != before[position:]).any(1).all()


def test_dlrm_equals_a_numpy_version():
    shapes = {"input_shape": (4,), "output_shape": (1,), "vocab_sizes": (3, 5)}
    sizes = {"embed_dim": 2, "mlp_bottom_dims": (4,), "mlp_top_dims": (1,)}
    model = bh.registry.models.get("dlrm")(bh.DataSpec(input_kind="clicks", **shapes), **sizes)
    inputs = {"counts": np.array([[0.5, 2]], np.float32), "categories": np.array([[2, 1]])}
    outputs, variables = jax.jit(lambda: model.init_with_output(jax.random.key(1), inputs, False))()
    p = jax.device_get(variables["params"])
    bottom = np.maximum(inputs["counts"][0] @ p["bottom_0"]["kernel"], 0)
    vectors = [bottom[:2], bottom[2:], *p["Embed_0"]["embedding"][[2, 3 + 1]]]
    products = [a @ b for i, a in enumerate(vectors) for b in vectors[i:]]
    np.testing.assert_allclose(outputs[0], np.r_[bottom, products] @ p["head"]["kernel"], rtol=1e-5)


@pytest.mark.exhaustive
def test_the_noisy_quadratic_follows_its_closed_form(tmp_path):
    rate, batch_size, steps, h = 0.8, 2, np.array([0, 5, 50, 500]), 1 / np.arange(1, 101)
    losses = []
    for seed in range(36):
        settings = {"batch_size": batch_size, "rng_seed": seed, "lr_hparams.base_lr": rate}
        hps = hparams(model="nqm", dataset="nqm_noise", **settings)
        reports = run(hps, tmp_path / str(seed), num_train_steps=500, eval_steps=steps.tolist())
        losses.append([report["valid/mean_squared_error"] for report in reports])
    left = (1 - rate * h) ** (2 * steps[:, None])
    expected = 0.5 * (left + (1 - left) * rate / (batch_size * (2 - rate * h))) @ h
    error = np.std(losses, axis=0, ddof=1) / 6
    assert (abs(np.mean(losses, axis=0) - expected) <= 3 * error + 1e-5).all()
    assert (error < 0.1 * expected).all()


@pytest.mark.parametrize(
    ("name", "sizes", "side", "message"),
    [
        ("fully_connected", {}, 48, "Leave out eval_image_size"),
        ("simple_cnn", {}, 48, "Leave out eval_image_size"),
        ("vit", {"posemb": "learn"}, 48, "Leave out eval_image_size"),
        ("vit", {}, 40, "patches of 16 do not tile"),
        ("densenet", {}, 28, "at least 29x29"),
    ],
)
def test_an_evaluation_size_that_the_model_cannot_take_is_refused(name, sizes, side, message):
    model = bh.registry.models.get(name)(images(32, 10), **sizes)
    inputs = np.zeros((1, side, side, 3))
    with pytest.raises(bh.InputError, match=message):
        jax.eval_shape(lambda: model.init(jax.random.key(0), inputs, train=False))
