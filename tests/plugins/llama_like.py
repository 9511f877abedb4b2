"""A model with the names and habits of a user's own Llama, and an optimizer that asks for roles."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

import benchharness as bh
from benchharness.datasets.core.splits import Arrays


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Dense(32, use_bias=False, name="mlp")(x)), None


class LlamaLike(nn.Module):
    tied: bool
    odd: bool

    @nn.compact
    def __call__(self, tokens, train):
        table = self.param("wte", nn.initializers.normal(1.0), (20, 256))
        x = nn.DenseGeneral((8, 32), use_bias=False, name="q_proj")(table[tokens]).mean(-2)
        x = nn.DenseGeneral((3, 32), use_bias=False, name="qkv")(x).sum(-2)
        layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=8)
        x, _ = layers(name="layers")(x, None)
        if self.odd:
            x = jnp.maximum(x[..., None], self.param("odd", nn.initializers.zeros, (32, 2))).sum(-1)
        if self.tied:
            return nn.Dense(256)(x) @ table.T / 16
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        return nn.Dense(20, kernel_init=boxed, name="lm_head")(x)


@bh.registry.models.register("llama_like", suggests={"dataset": "counting", "batch_size": 4})
def llama_like(data, *, tied: bool = False, odd: bool = False):
    return LlamaLike(tied, odd)


@bh.registry.datasets.register("counting")
def counting(location):
    tokens = (np.arange(20)[:, None] + np.arange(5)).astype(np.int32) % 20
    spec = bh.DataSpec(
        input_shape=(4,), output_shape=(4, 20), input_kind="tokens", vocab_sizes=(20,)
    )
    split = Arrays(tokens[:, :-1], tokens[:, 1:], np.ones((20, 4), np.float32))
    return bh.Dataset(spec, {"train": split, "valid": split})


@bh.registry.optimizers.register("only_the_head")
def only_the_head(learning_rate, roles):
    def labels(params):
        return roles.map(lambda role, _: role.role == "head", params)

    return optax.partition({True: optax.sgd(learning_rate), False: optax.set_to_zero()}, labels)


@bh.registry.optimizers.register("wrapped_muon")
def wrapped_muon(learning_rate):
    return optax.chain(optax.identity(), bh.registry.optimizers.get("muon")(learning_rate))


@bh.registry.initializers.register("fill_with_fan_in")
def fill_with_fan_in(params, context):
    return context.roles.map(lambda role, tensor: jnp.full_like(tensor, role.fan_in), params)
