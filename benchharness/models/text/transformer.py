"""A causal language model."""

import functools
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, PositiveInt
from benchharness.models.parts.attention import (
    Block,
    TokenNormalizer,
    check_heads,
    normalize_tokens,
    sinusoids,
)
from benchharness.models.parts.dot_product import AttentionForm
from benchharness.registry import models


class Transformer(nn.Module):
    """The output at a position predicts the next token.

    It needs no padding mask: padding comes after the text, so the causal mask hides it.
    """

    vocab_size: int
    emb_dim: int
    num_layers: int
    block: Callable[..., Block]
    dropout_rate: float
    normalizer: TokenNormalizer
    add_positions: bool

    @nn.compact
    def __call__(self, tokens_BxL: jax.Array, train: bool) -> jax.Array:
        embed = nn.Embed(self.vocab_size, self.emb_dim, embedding_init=nn.initializers.normal(1.0))
        x = embed(tokens_BxL)
        if self.add_positions:
            waves = sinusoids(jnp.arange(x.shape[1]), (self.emb_dim + 1) // 2)
            x += jnp.concatenate(waves, axis=-1)[:, : self.emb_dim].astype(x.dtype)
        x = nn.Dropout(self.dropout_rate, deterministic=not train)(x)
        for _ in range(self.num_layers):
            x = self.block()(x, train)
        return nn.Dense(self.vocab_size, name="head")(normalize_tokens(self.normalizer, x))


@models.register("transformer", suggests={"optimizer": "adam", "lr_hparams.base_lr": 1e-3})
def transformer(
    data: DataSpec,
    *,
    emb_dim: PositiveInt = 128,
    num_heads: PositiveInt = 8,
    num_layers: PositiveInt = 6,
    qkv_dim: PositiveInt = 128,
    mlp_dim: PositiveInt = 512,
    dropout_rate: BelowOne = 0.0,
    attention_dropout_rate: BelowOne = 0.0,
    normalizer: TokenNormalizer = "layer_norm",
    positions: Literal["sinusoidal", "rotary"] = "sinusoidal",
    attention: AttentionForm = "dense",
) -> nn.Module:
    """A pre-norm causal transformer, whose output layer is not tied to the embedding."""
    data.require("transformer", "tokens")
    check_heads("qkv_dim", qkv_dim, num_heads)
    rotary = positions == "rotary"
    if rotary and qkv_dim // num_heads % 2:
        raise InputError("rotary positions need an even qkv_dim / num_heads.")
    if attention_dropout_rate and attention != "dense":
        raise InputError(f"attention_dropout_rate needs attention to be dense, not {attention}.")
    sizes = num_heads, qkv_dim, mlp_dim, dropout_rate, attention_dropout_rate
    block = functools.partial(
        Block, *sizes, normalizer, causal=True, rotary=rotary, attention_form=attention
    )
    return Transformer(
        data.num_outputs, emb_dim, num_layers, block, dropout_rate, normalizer, not rotary
    )
