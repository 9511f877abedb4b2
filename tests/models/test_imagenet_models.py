import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchharness import registry
from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.models.parts.layers import BatchNorm
from benchharness.models.vision import normalizer_free, resnet
from benchharness.models.vision.residual_parts import stochastic_depth
from benchharness.params.paths import map_with_path

KEY = jax.random.key(0)


def build(name, size=224, classes=1000, **hparams):
    spec = DataSpec(input_shape=(size, size, 3), output_shape=(classes,))
    return registry.models.get(name)(spec, **hparams)


def shapes(model, size=224):
    return jax.eval_shape(lambda: model.init(KEY, jnp.ones((1, size, size, 3)), train=False))


def num_params(name, **hparams):
    return sum(leaf.size for leaf in jax.tree.leaves(shapes(build(name, **hparams))["params"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hparams", "published"),
    [
        ("resnet", {"num_layers": 18}, 11_689_512),
        ("resnet", {"num_layers": 34}, 21_797_672),
        ("resnet", {}, 25_557_032),
        ("resnet", {"block_type": "pre_activation"}, 25_549_352),
        ("resnet", {"num_layers": 101}, 44_549_160),
        ("resnet", {"num_layers": 152}, 60_192_808),
        ("resnet", {"se_ratio": 1 / 16}, 28_088_024),
        ("resnet", {"num_layers": 18, "stem": "small", "classes": 10}, 11_173_962),
        ("densenet", {}, 7_978_856),
        ("densenet", {"num_layers": 161}, 28_681_000),
        ("densenet", {"num_layers": 169}, 14_149_480),
    ],
)
@pytest.mark.sampled("resnet-hparams0-11689512")
def test_parameter_counts_are_the_published_ones(name, hparams, published):
    assert num_params(name, **hparams) == published


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hparams", "millions"),
    [("nf_resnet", {}, 25.56), ("nfnet", {}, 71.49), ("nfnet", {"variant": "F1"}, 132.63)],
)
@pytest.mark.sampled("nf_resnet-hparams0-25.56")
def test_normalizer_free_counts_are_the_published_ones(name, hparams, millions):
    assert round(num_params(name, **hparams) / 1e6, 2) == millions


@pytest.mark.parametrize(
    ("name", "hparams"),
    [
        ("resnet", {"num_layers": 18, "se_ratio": 0.25, "stochastic_depth_rate": 0.1}),
        ("resnet", {"num_layers": 18, "block_type": "pre_activation", "stem": "small"}),
        ("densenet", {"stage_depths": (1, 1, 1, 1)}),
        ("nf_resnet", {"num_layers": 18}),
        ("nfnet", {"stage_depths": (1, 1, 1, 1), "stochastic_depth_rate": 0.1}),
    ],
)
@pytest.mark.sampled("resnet-hparams0", "densenet-hparams2", "nfnet-hparams4")
def test_half_precision_stays_so_on_images_of_an_odd_size(name, hparams):
    model = build(name, 29, dropout_rate=0.1, **hparams)

    def outputs(variables):
        variables["params"] = jax.tree.map(jnp.bfloat16, variables["params"])
        images = jnp.ones((2, 29, 29, 3), jnp.bfloat16)
        return model.apply(variables, images, train=True, rngs=KEY, mutable="batch_stats")[0]

    result = jax.eval_shape(outputs, shapes(model, 29))
    assert (result.shape, result.dtype) == ((2, 1000), jnp.bfloat16)


def test_densenet_refuses_images_that_would_vanish():
    with pytest.raises(InputError, match="at least 29x29"):
        build("densenet", 28)


def test_a_post_activation_block_starts_as_the_identity():
    norm = functools.partial(BatchNorm, False)
    block = resnet.Block(((2, 3, 1), (2, 3, 1)), False, norm, nn.relu, None, 0.0)
    x = np.random.default_rng(0).random((1, 4, 4, 2), np.float32)
    np.testing.assert_array_equal(jax.jit(lambda: block.init_with_output(KEY, x, False)[0])(), x)


@pytest.mark.parametrize(("rescale", "kept_value"), [(True, 4 / 3), (False, 1)])
def test_stochastic_depth_drops_whole_examples_only_in_training(rescale, kept_value):
    class Branch(nn.Module):
        @nn.compact
        def __call__(self, train):
            return stochastic_depth(jnp.ones((4000, 2, 2, 2)), 0.25, train, rescale)

    rows = np.asarray(Branch().apply({}, True, rngs={"dropout": KEY})).reshape(4000, -1)
    assert (rows == rows[:, :1]).all()
    np.testing.assert_allclose(np.unique(rows), [0, kept_value], rtol=1e-6)
    assert (rows == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (Branch().apply({}, False) == 1).all()


@pytest.mark.parametrize("spread", [1.0, 1e-4])
def test_a_standardized_kernel_follows_its_formula(spread):
    rng = np.random.default_rng(0)
    w, gain, bias = 0.01 + spread * rng.normal(size=(1, 1, 6, 4)), rng.normal(size=4), np.ones(4)
    x = rng.normal(size=(2, 3, 3, 6))
    layer = normalizer_free.standardized_conv(4, 1, name="conv")
    actual = layer.apply({"params": {"kernel": np.float32(w), "gain": gain, "bias": bias}}, x)
    w = w[0, 0]
    expected = x @ (gain * (w - w.mean(0)) / np.sqrt(np.maximum(6 * w.var(0), 1e-4))) + bias
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("function", [normalizer_free.scaled_relu, normalizer_free.scaled_gelu])
def test_scaled_activations_keep_unit_variance(function):
    assert function(jax.random.normal(KEY, (10**6,))).var() == pytest.approx(1, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "activation", "options"),
    [
        (((64, 1), (64, 3), (128, 1)), normalizer_free.scaled_relu, {}),
        (
            ((64, 1), (64, 3, 1, 2), (64, 3, 1, 2), (128, 1)),
            normalizer_free.scaled_gelu,
            {"se_ratio": 0.5},
        ),
    ],
)
@pytest.mark.exhaustive
def test_variance_at_initialization_follows_sigma(layers, activation, options):
    """With skip_gain at 1, a stage's variance starts at 1.04 and grows by 0.04 a block."""
    x = np.random.default_rng(0).normal(size=(2, 32, 32, 128)).astype(np.float32)
    sigmas, variances = [], []
    for number, at in enumerate(normalizer_free.positions((6, 3), 0.0)):
        block = normalizer_free.Block(at._replace(stride=1), layers, activation, **options)
        variables = block.init(jax.random.key(number), x, False)
        assert variables["params"]["skip_gain"] == 0
        variables = map_with_path(lambda path, v: v + path.endswith("skip_gain"), variables)
        x = block.apply(variables, x, False)
        sigmas.append(at.sigma)
        variances.append(x.var((0, 1, 2)).mean())
    expected = [1.04, 1.08, 1.12, 1.16, 1.2, 1.24, 1.04, 1.08, 1.12]
    np.testing.assert_allclose(np.square(sigmas), [1, *expected[:-1]])
    np.testing.assert_allclose(variances, expected, atol=0.05)
