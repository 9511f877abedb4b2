"""In 16 bits, long sums are as good as their inputs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.training.workload.network import Network

COUNT, WIDTH = 32_768, 4
IDS = np.random.default_rng(0).integers(0, 3, COUNT)
TERMS = np.random.default_rng(1).uniform(0, 1, (COUNT, WIDTH)).astype(np.float32)
ONE_HOT = np.eye(3)[IDS]


class Uses(nn.Module):
    function: object

    @nn.compact
    def __call__(self, inputs, train):
        return self.function(self.param("w", nn.initializers.ones, (3, WIDTH)), *inputs)


def network(function, dtype="bfloat16"):
    return Network(Uses(function), TrainingHparams(model_dtype=dtype))


def error(found, expected):
    return np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected)


def gradient(network):
    def total(params):
        return (network.apply(params, {}, (IDS, TERMS), 0)[0] * TERMS).sum()

    return jax.jit(jax.grad(total))({"w": jnp.ones((3, WIDTH))})["w"]


LOOKUPS = {
    "index": lambda w, ids, _: w[ids],
    "Embed": lambda w, ids, _: nn.Embed(3, WIDTH, parent=None).apply(
        {"params": {"embedding": w}}, ids
    ),
    "remat in a scan": lambda w, ids, _: jax.lax.map(
        jax.checkpoint(lambda part: w[part]), ids.reshape(2, -1)
    ).reshape(-1, WIDTH),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.sampled("index-float16", "Embed-bfloat16", "remat in a scan-bfloat16")
def test_the_gradient_of_an_embedding_is_summed_in_float32(lookup, dtype):
    assert error(gradient(network(LOOKUPS[lookup], dtype)), ONE_HOT.T @ TERMS) < 0.005


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w, _, x: x + w[0], TERMS),
        (lambda w, _, x: x * w[0], TERMS**2),
        (lambda w, _, x: jnp.broadcast_to(w[0], x.shape), TERMS),
        (lambda w, _, x: jnp.tile(w[:1], (COUNT, 1)), TERMS),
        (lambda w, _, x: jax.lax.map(lambda row: row * w[0], x), TERMS**2),
    ],
    ids=["bias", "scale", "broadcast", "tile", "scan"],
)
def test_the_gradient_of_what_all_tokens_share_is_as_good(function, expected):
    assert error(gradient(network(function))[0], np.float64(expected).sum(0)) < 0.005


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w, ids, x: jax.ops.segment_sum(x, ids, 3), ONE_HOT.T @ TERMS),
        (
            lambda w, _, x: jax.nn.softmax(x, axis=0),
            np.exp(TERMS) / np.exp(np.float64(TERMS)).sum(0),
        ),
    ],
    ids=["segment_sum", "softmax"],
)
def test_a_long_sum_in_the_model_is_accurate_and_the_model_stays_in_16_bits(function, expected):
    def checked(*arguments):
        result = function(*arguments)
        assert result.dtype == jnp.bfloat16
        return result

    outputs, _ = network(checked).apply({"w": jnp.ones((3, WIDTH))}, {}, (IDS, TERMS), 0)
    assert error(outputs, expected) < 0.005


@pytest.mark.exhaustive
def test_a_long_scan_keeps_its_carry_and_direction():
    def remaining(w, ids, _):
        def turn(count, i):
            return count + i, w[0] * (count % 7).astype(w.dtype)

        return jax.lax.scan(turn, 0, ids, reverse=True)[1]

    outputs, _ = network(remaining).apply({"w": jnp.ones((3, WIDTH))}, {}, (IDS, TERMS), 0)
    np.testing.assert_array_equal(outputs[:, 0], (IDS.sum() - IDS.cumsum()) % 7)


def test_a_model_with_shard_map_has_a_gradient():
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.sharding.PartitionSpec
    specs = {"in_specs": (spec("rows"), spec()), "out_specs": spec("rows")}
    add = jax.shard_map(jnp.add, mesh=mesh, **specs)
    found = gradient(network(lambda w, _, x: jnp.pad(add(x[:8], w[0]), [(0, COUNT - 8), (0, 0)])))
    assert error(found[0], TERMS[:8].sum(0)) < 0.02
