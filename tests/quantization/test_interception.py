import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchharness.errors import InputError
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.hyperparameters.values import build
from benchharness.models.vision.normalizer_free import StandardizedConv
from benchharness.training.workload.network import Network

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(20, 5, 5, 4)).astype(np.float32) * [1, 2, 4, 8]
X = X.astype(np.float32)


class Holder(nn.Module):
    make: object

    @nn.compact
    def __call__(self, x, train):
        return self.make(name="layer")(x)


def network(make, **quantization):
    quantization.setdefault("activation_bound_start_step", 0)
    return Network(Holder(make), build(TrainingHparams, {"quantization": quantization}, "hparams"))


def dense(**options):
    return nn.Dense(3, **options)


def signed(x, bound, bits):
    top = 2 ** (bits - 1) - 1
    return np.floor(np.clip(x / (bound + 2**-23) * top, -top, top) + 0.5) * bound / top


@pytest.mark.parametrize(
    ("make", "input_channels", "fan_in"),
    [
        (dense, (3,), (0,)),
        (lambda **o: nn.DenseGeneral((2, 3), axis=(-2, -1), **o), (2, 3), (0, 1)),
        (lambda **o: nn.Conv(6, (3, 3), 2, feature_group_count=2, **o), (3,), (0, 1, 2)),
        (lambda **o: nn.remat(nn.Dense)(3, **o), (3,), (0,)),
    ],
)
@pytest.mark.sampled("dense-input_channels0-fan_in0")
def test_a_layer_equals_the_float_one_on_rounded_inputs_and_kernel(make, input_channels, fan_in):
    plain, quantized = network(make), network(make, weight_bits=3, activation_bits=4)
    params, state = quantized.init(KEY, X)
    np.testing.assert_equal(jax.device_get(params), jax.device_get(plain.init(KEY, X)[0]))
    kernel, bias = np.asarray(params["layer"]["kernel"]), np.full_like(params["layer"]["bias"], 0.3)
    actual, _ = quantized.apply({"layer": {"kernel": kernel, "bias": bias}}, state, X, 0, KEY)

    others = tuple(set(range(4)) - set(input_channels))
    inputs = signed(X, np.abs(X).max(others, keepdims=True), 4)
    kernel = signed(kernel, np.abs(kernel).max(fan_in, keepdims=True), 3)
    expected, _ = plain.apply({"layer": {"kernel": kernel, "bias": bias}}, {}, inputs, 0)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def spied(kind, field, seen, *arguments):
    """A layer that adds the operands of its product to `seen`."""

    def product(x, kernel, *args, **kwargs):
        seen[:] = np.asarray(x), np.asarray(kernel)
        return getattr(jax.lax, field)(x, kernel, *args, **kwargs)

    return lambda **options: kind(*arguments, **{field: product}, **options)


def levels(array):
    return [len(np.unique(channel)) for channel in array.reshape(-1, array.shape[-1]).T]


@pytest.mark.parametrize(("unsigned", "count"), [([], 15), (["/layer"], 16)])
def test_a_4_bit_layer_sees_at_most_16_values_a_channel(unsigned, count):
    seen = []
    make = spied(StandardizedConv, "conv_general_dilated", seen, 2, (5, 5))
    model = network(make, weight_bits=4, activation_bits=4, unsigned=unsigned)
    params, state = model.init(KEY, X)
    _, state = model.apply(params, state, X, 0, KEY)
    model.apply(params, state, 3 * X, 1)
    assert levels(seen[0]) == [count] * 4
    assert max(levels(seen[1])) <= 15  # Standardized first, rounded last.


@pytest.mark.parametrize(("period", "updates"), [(10, [5, 15, 25]), (-1, [5])])
def test_the_moving_average_becomes_the_bound_at_the_stated_steps(period, updates):
    schedule = {"activation_bound_start_step": 5, "activation_bound_update_freq": period}
    model, plain = network(dense, activation_bits=4, **schedule), network(dense)
    params, state = model.init(KEY, X)
    apply, average, bound = jax.jit(model.apply), None, None
    for step in range(28):
        batch = X * np.float32(1 + step / 7)
        largest = np.abs(batch).max((0, 1, 2))
        average = largest if step == 0 else 0.9 * average + 0.1 * largest
        bound = average if step in updates else bound
        outputs, state = apply(params, state, batch, step, KEY)
        inputs = batch if bound is None else signed(batch, bound, 4)
        np.testing.assert_allclose(outputs, plain.apply(params, {}, inputs, 0)[0], atol=1e-4)
        np.testing.assert_equal(*jax.device_get((apply(params, state, 9 * X, step)[1], state)))


def test_weights_are_rounded_from_their_start_step_and_a_fixed_bound_needs_no_state():
    seen = []
    settings = {"weight_quant_start_step": 3, "activation_bits": 2, "activation_bound": 0.5}
    model = network(spied(nn.Dense, "dot_general", seen, 3), weight_bits=2, **settings)
    params, state = model.init(KEY, X)
    assert state == {}
    model.apply(params, state, X, 2)
    np.testing.assert_equal(seen[1], np.asarray(params["layer"]["kernel"]))
    np.testing.assert_allclose(np.unique(seen[0]), [-0.5, 0, 0.5], atol=1e-6)
    model.apply(params, state, X, 3)
    assert max(levels(seen[1])) <= 3


def nnx_layer(**options):
    from flax import nnx

    return nnx.bridge.to_linen(nnx.Linear, 4, 2, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda **o: nn.ConvTranspose(2, (1, 1), **o),
        lambda **o: nn.Einsum((4, 2), "...a,ab->...b", use_bias=False, **o),
        nnx_layer,
    ],
)
def test_a_kernel_out_of_reach_is_an_error_unless_it_is_excepted(make):
    with pytest.raises(InputError, match="cannot reach the kernel of /layer"):
        network(make, weight_bits=8).init(KEY, X)
    off = {"layers": "/layer", "weight_bits": None, "activation_bits": None}
    params, _ = network(make, weight_bits=8, exceptions=[off]).init(KEY, X)
    assert "kernel" in params["layer"]


class Turn(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(4)(x), None


def scanned(*collections):
    axes = dict.fromkeys(collections, 0)
    repeated = nn.scan(Turn, variable_axes=axes, split_rngs={"params": True}, length=3)
    return lambda **options: lambda x: repeated(**options)(x, None)[0]


def test_scanned_layers_keep_bounds_for_each_turn_or_say_how_to():
    with pytest.raises(InputError, match="variable_axes"):
        network(scanned("params"), activation_bits=4).init(KEY, X)
    model = network(scanned("params", "quantization"), activation_bits=4)
    _, state = model.apply(*model.init(KEY, X), X, jnp.int32(0), KEY)
    bounds = state["quantization"]["layer"]["Dense_0"]["inputs"]["bound"]
    assert bounds.shape == (3, 4)
    np.testing.assert_allclose(bounds[0], np.abs(X).max((0, 1, 2)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight_bits": 1}, "from 2 to 8"),
        ({"activation_bits": 16}, "null for off"),
        ({"activation_bound_update_freq": 0}, "-1 for once"),
        ({"weight_bits": 4, "unsigned": ["/lyer"]}, "matches no layer. Did you mean /layer"),
        ({"exceptions": [{"layers": "/layer", "weight_bits": 4}]}, "activation_bits"),
        ({"exceptions": [{"layers": "/x", "weight_bits": 4, "activation_bits": 4}]}, "no layer"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        network(dense, **settings).init(KEY, X)
