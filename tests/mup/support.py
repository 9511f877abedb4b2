"""Small models as a user would write them, and set-ups of trials on them."""

import flax.linen as nn
import jax.numpy as jnp

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.training.options import read_options
from benchharness.training.setup import TrialSetup
from tests.support import hparams


class Branch(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.gelu(nn.Dense(x.shape[-1])(x))


class Turn(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + Branch()(x), None


class Net(nn.Module):
    width: int
    depth: int
    style: str

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(self.width, name="first")(x.reshape(len(x), -1))
        if self.style == "scan":
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Turn, length=self.depth, **axes)(name="turns")(x, None)
        for _ in range(0 if self.style == "scan" else self.depth):
            if self.style == "plain":
                x = nn.Dense(self.width)(nn.relu(x))
            elif self.style == "bare":
                x = x + jnp.tanh(nn.Dense(self.width)(x))
            elif self.style == "parallel":
                x = x + (Branch()(x) + Branch()(x)) + Branch()(x)
            else:
                x = x + (nn.remat(Branch) if self.style == "remat" else Branch)()(x)
        if self.style == "damped_features":
            x = x * self.width**-0.5
        x = nn.Dense(10, name="last")(x)
        return x / jnp.sqrt(self.width) if self.style == "damped_logits" else x


@bh.registry.models.register("mup_net")
def mup_net(data, *, width: int = 16, depth: int = 1, style: str = "plain"):
    return Net(width, depth, style)


NET = {"model": "mup_net", "parameterization": "mup", "base_hparams": {"width": 16}}
LLAMA = {
    "model": "llama",
    "dataset": "text",
    "max_target_length": 8,
    "batch_size": 8,
    "head_dim": 8,
    "mlp": "squared_relu",
    "parameterization": "completep",
    "base_hparams": {"width": 16, "num_layers": 1},
}


def setup_of(data_dir=None, **overrides):
    options = read_options({"data_dir": data_dir, "num_train_steps": 4})
    return TrialSetup.for_training(read_config(hparams(**overrides)), options)
