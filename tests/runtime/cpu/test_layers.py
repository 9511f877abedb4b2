"""The CPU's faster products, against JAX's own and their derivatives."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from benchharness.runtime.cpu import convolution, layers
from tests.support import random_variables

LAYERS = {
    "same": {"kernel_size": (3, 3)},
    "even and valid": {"kernel_size": (2, 4), "padding": "VALID"},
    "uneven padding": {"kernel_size": (4, 1), "padding": [(3, 0), (1, 2)]},
    "circular": {"kernel_size": (3, 3), "padding": "CIRCULAR"},
    "wider than the image": {"kernel_size": (1, 7), "image": (9, 3)},
    "strided and larger than the image": {
        "kernel_size": (6, 7),
        "strides": (2, 3),
        "image": (5, 4),
    },
}
LEFT_TO_XLA = {
    "strided": {"kernel_size": (3, 3), "strides": 2},
    "pointwise": {"kernel_size": (1, 1)},
    "dilated": {"kernel_size": (3, 3), "kernel_dilation": 2},
    "grouped": {"kernel_size": (3, 3), "feature_group_count": 2},
    "no outputs": {"kernel_size": (3, 7), "padding": "VALID", "image": (9, 5)},
    "many taps": {"kernel_size": (1, 19)},
    "few outputs for its width": {"kernel_size": (3, 7), "padding": "VALID", "image": (9, 8)},
    "one axis": {"kernel_size": (3,)},
}


def problem(layer, batch=6):
    """Flat parameters, images, and the outputs as a function of both: the fast way or XLA's."""
    layer = dict(layer)
    image = layer.pop("image", (9, 12))
    model = nn.Sequential([nn.Conv(6, **layer), jnp.tanh, nn.Conv(2, **layer)])
    images = np.random.default_rng(0).normal(size=(batch, *image, 2))
    flat, unravel = ravel_pytree(random_variables(model, images, deviation=0.3))

    def outputs(fast, flat, images):
        with layers.intercepting() if fast else contextlib.nullcontext():
            return model.apply(unravel(flat), images)

    return flat, images, outputs


@pytest.fixture(autouse=True)
def several_groups_of_images(monkeypatch):
    monkeypatch.setattr(convolution.os, "cpu_count", lambda: 1)
    monkeypatch.setattr(convolution, "_NUMBERS_PER_CORE", 3000)


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
@pytest.mark.sampled("same")
def test_gradients_and_hessian_and_gauss_newton_products_are_xlas(layer):
    def derivatives(fast, flat, images):
        def loss(flat, images):
            return jnp.sin(outputs(fast, flat, images)).mean()

        vector = jnp.cos(jnp.arange(len(flat), dtype=flat.dtype))
        _, push = jax.linearize(lambda flat: outputs(fast, flat, images), flat)
        return {
            "gradient": jax.grad(loss, (0, 1))(flat, images),
            "for each example": jax.vmap(jax.grad(loss), (None, 0))(flat, images[:, None]),
            "hessian": jax.jvp(lambda flat: jax.grad(loss)(flat, images), (flat,), (vector,))[1],
            "reversed twice": jax.grad(lambda flat: jax.grad(loss)(flat, images) @ vector)(flat),
            "gauss-newton": jax.linear_transpose(push, flat)(push(vector)),
        }

    with jax.enable_x64():
        flat, images, outputs = problem(layer)
        flat = flat.astype(jnp.float64)
        compiled = jax.jit(derivatives, static_argnums=0)
        fast, plain = (compiled(way, flat, images) for way in (True, False))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-9, 1e-12), fast, plain)


@pytest.mark.parametrize("name", [*LAYERS, *LEFT_TO_XLA])
@pytest.mark.sampled("same", "strided", "grouped")
def test_only_plain_convolutions_become_matrix_products(name):
    flat, images, outputs = problem((LAYERS | LEFT_TO_XLA)[name], batch=7)
    gradient = jax.make_jaxpr(jax.grad(lambda flat: outputs(True, flat, images).sum()))(flat)
    assert ("dot_general" in str(gradient)) == (name in LAYERS)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled("0", "1", "2", "3", "4", "5")
def test_any_small_convolution_gives_xlas_outputs(seed):
    rng = np.random.default_rng(seed)
    image, extra, strides = rng.integers(1, 4, (3, 2)).tolist()
    size = [n + more for n, more in zip(image, extra, strict=True)]
    padding = [tuple(rng.integers(-1, 8, 2).tolist()) for _ in size]
    padding = [
        (before, max(after, n - before)) for (before, after), n in zip(padding, extra, strict=True)
    ]
    layer = nn.Conv(3, size, strides, padding)
    x = rng.normal(size=(2, *image, 2)).astype(np.float32)
    params = {"kernel": rng.normal(size=(*size, 2, 3)).astype(np.float32), "bias": np.zeros(3)}

    def outputs():
        return jax.jit(lambda x: layer.apply({"params": params}, x))(x)

    with layers.intercepting():
        fast = outputs()
    np.testing.assert_allclose(fast, outputs(), atol=1e-5, strict=True)


class ChannelsFirst(nn.Conv):
    def __call__(self, x):
        convolve = self.conv_general_dilated or jax.lax.conv_general_dilated
        return convolve(x, jnp.ones((2, 3, 3, 3)), (1, 1), "SAME")


@pytest.mark.parametrize(
    "layer",
    [
        ChannelsFirst(2, (3, 3)),
        nn.Dense(5),
        nn.DenseGeneral((2, 5)),
        nn.DenseGeneral(5, axis=(-2, -1)),
        nn.DenseGeneral(5, axis=1),
        nn.DenseGeneral(5, batch_dims=(0,)),
    ],
)
@pytest.mark.sampled("layer0", "layer4")
def test_a_layer_keeps_its_outputs_and_gradients(layer):
    x = jnp.cos(jnp.arange(54.0)).reshape(2, 3, 3, 3)
    params = random_variables(layer, x, deviation=0.3)

    def results():
        outputs, backward = jax.vjp(layer.apply, params, x)
        return outputs, backward(jnp.sin(outputs))

    with layers.intercepting():
        fast = results()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), fast, results())
