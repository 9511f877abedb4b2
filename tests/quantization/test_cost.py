import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.quantization.cost import products_in


def cost(capsys, *flags, **overrides):
    assert app.run(["cost", *flags, f"--hparam_overrides={json.dumps(overrides)}"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight_bits", "activation_bits", "compute", "linear_bits", "memory"),
    [
        (None, None, 1_046_831_169_536, 16, 408_046_592),
        (8, None, 523_415_584_768, 16, 204_023_296),
        (8, 8, 261_707_792_384, 8, 204_023_296),
        (4, 4, 65_426_948_096, 4, 102_011_648),
        (4, 2, 32_713_474_048, 4, 102_011_648),
    ],
)
@pytest.mark.sampled("8-8-261707792384-8-204023296")
def test_resnet_50_costs_what_aqt_published_with_no_data_on_disk(
    capsys, weight_bits, activation_bits, compute, linear_bits, memory
):
    bits = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    assert cost(capsys, "--model=resnet", "--dataset=imagenet", quantization=bits) == {
        "num_params": 25_557_032,
        "multiplications": 4_089_184_256,
        "compute_cost": compute,
        "compute_cost_ratio": compute / 1_046_831_169_536,
        "compute_cost_linear": 4_089_184_256 * linear_bits,
        "compute_cost_linear_ratio": linear_bits / 16,
        "memory_cost": memory,
        "memory_cost_ratio": memory / 408_046_592,
    }


def test_exceptions_and_odd_widths_are_costed_layer_by_layer(capsys):
    last = {"layers": "/Dense_1", "weight_bits": 5, "activation_bits": None}
    bits = {"weight_bits": 3, "activation_bits": 2, "exceptions": [last]}
    result = cost(capsys, hid_sizes=[7], quantization=bits)
    assert result["compute_cost"] == 64 * 7 * 3 * 2 + 70 * 5 * 16
    assert result["compute_cost_linear"] == 64 * 7 * 4 + 70 * 16
    assert result["memory_cost"] == 64 * 7 * 3 + 70 * 5


@pytest.mark.parametrize("transform", [lambda module: module, nn.jit], ids=["plain", "jit"])
def test_convolutions_are_counted_as_the_model_defines_them(capsys, transform):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Conv(5, (7, 7))(nn.Conv(3, (3, 3), padding="VALID")(x))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(10)(transform(Block)()(x).mean((1, 2)))

    name = f"counted_{transform is nn.jit}".lower()
    bh.registry.models.register(name)(lambda data: Model())
    result = cost(capsys, f"--model={name}")
    assert result["multiplications"] == 6 * 6 * (3 * 3 * 3 + 7 * 7 * 3 * 5) + 5 * 10


def test_groups_batch_axes_scans_and_choices_are_counted():
    def forward(image, kernel, a):
        jax.lax.conv_general_dilated(image, kernel, (2, 2), "SAME", feature_group_count=2)
        jax.jit(lambda: jnp.einsum("hqd,hkd->hqk", a, a))()
        jax.lax.scan(lambda x, _: (x @ jnp.eye(5), None), a, length=7)
        jax.lax.cond(a.sum() > 0, lambda: a, lambda: a @ jnp.eye(5))

    traced = jax.make_jaxpr(forward)(*map(jnp.ones, [(1, 4, 8, 8), (6, 2, 3, 3), (2, 3, 5)]))
    counts = [product.multiplications for product in products_in(traced.jaxpr)]
    assert counts == [4 * 4 * 6 * 2 * 9, 2 * 3 * 3 * 5, 7 * 30 * 5, 30 * 5]
