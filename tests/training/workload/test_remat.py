"""`remat: layer` saves memory, and changes no name, random number or result."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.training.workload.network import Network
from benchharness.training.workload.remat import find_blocks
from tests.support import hparams, run


def residual(x, train, activation):
    hidden = nn.BatchNorm(use_running_average=not train)(nn.Dense(64)(x))
    hidden = nn.Dropout(0.5, deterministic=not train)(getattr(nn, activation)(hidden))
    return x + nn.Dense(4)(hidden)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train, activation="gelu"):
        return residual(x, train, activation)


class Turn(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x, _):
        return Block()(x, self.train), None


class Encoder(nn.Module):
    style: str

    @nn.compact
    def __call__(self, x, train):
        if self.style == "scan":
            axes, split = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
            return nn.scan(Turn, variable_axes=axes, split_rngs=split, length=3)(train)(x, None)[0]
        shared = Block() if self.style == "shared" else None
        for _ in range(3):
            block = self.block if self.style == "method" else shared or Block()
            x = block(x, train, activation="tanh")
        return x

    def block(self, x, train, activation):
        return residual(x, train, activation)


class Model(nn.Module):
    style: str

    def setup(self):
        self.encoder, self.head = Encoder(self.style), nn.Dense(2)

    def __call__(self, x, train):
        return self.head(self.encoder(x, train))


@pytest.mark.parametrize("style", ["loop", "shared", "scan", "method"])
@pytest.mark.sampled("scan", "method")
def test_a_users_blocks_keep_little_and_give_the_same_gradient_and_state(style):
    x, key = np.random.default_rng(0).normal(size=(256, 4)).astype("f4"), jax.random.key(0)
    params, state = jax.jit(Network(Model(style), TrainingHparams()).init)(key, x)
    results, kept = {}, {}
    for remat in ("none", "layer"):
        network = Network(Model(style), TrainingHparams(remat=remat))

        def cost(params, network=network):
            outputs, new_state = network.apply(params, state, x, 0, key)
            return jnp.square(outputs).mean(), new_state

        results[remat] = jax.jit(jax.value_and_grad(cost, has_aux=True))(params)
        backward = jax.eval_shape(lambda p: jax.vjp(cost, p, has_aux=True)[1], params)
        kept[remat] = sum(array.size for array in jax.tree.leaves(backward))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *results.values())
    assert kept["layer"] < kept["none"] / 10


@pytest.mark.parametrize(
    ("model", "options", "blocks"),
    [
        ("llama", {"num_layers": 2}, "layers_0 layers_1"),
        ("llama", {"num_layers": 1}, "layers_0"),
        ("transformer", {"num_layers": 2}, "Block_0 Block_1"),
        ("vit", {"num_layers": 2}, "Block_0 Block_1"),
        ("resnet", {"stage_depths": [1, 1]}, "stage1_block1 stage2_block1"),
        ("nfnet", {"stage_depths": [1, 1]}, "stage1_block1 stage2_block1"),
        ("densenet", {"stage_depths": [2]}, "block1_layer1 block1_layer2"),
        ("wide_resnet", {"blocks_per_group": 1}, "_block"),
    ],
)
@pytest.mark.sampled(
    "llama-options1-layers_0",
    "resnet-options4-stage1_block1 stage2_block1",
    "wide_resnet-options7-_block",
)
def test_the_blocks_of_built_in_models_are_found(model, options, blocks):
    is_text = model in ("llama", "transformer")
    inputs = np.zeros((1, 4), int) if is_text else np.zeros((1, 32, 32, 3), "f4")
    kind = "tokens" if is_text else "features"
    spec = bh.DataSpec(input_shape=inputs.shape[1:], output_shape=(5,), input_kind=kind)
    network = Network(read_config(hparams(model=model, **options)).model(spec), TrainingHparams())
    found = find_blocks(lambda: network.init(jax.random.key(0), inputs)[0])
    assert {"/".join(block.path) or block.method for block in found} == set(blocks.split())


def test_a_model_without_blocks_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(bh.InputError, match="remat is layer, but the model has no blocks"):
        run(hparams(remat="layer"), tmp_path / "trial", num_train_steps=1)
    assert not (tmp_path / "trial").exists()
