"""The pre-norm block that the text and image transformers share."""

import functools
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.errors import InputError
from benchharness.models.parts.dot_product import AttentionForm, attend

TokenNormalizer = Literal["layer_norm", "rms_norm", "none"]
"""No BatchNorm: its statistics would let a position see later ones."""


def normalize_tokens(name: TokenNormalizer, x: jax.Array) -> jax.Array:
    return x if name == "none" else (nn.RMSNorm if name == "rms_norm" else nn.LayerNorm)()(x)


def sinusoids(positions: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Sines and cosines of `positions` at `width` wavelengths, from 2 pi to 10,000 times that."""
    angles = positions[:, None] * 10_000.0 ** -(jnp.arange(width) / width)
    return jnp.sin(angles), jnp.cos(angles)


def check_heads(key: str, width: int, num_heads: int) -> None:
    if width % num_heads:
        raise InputError(f"{key} ({width}) must be a multiple of num_heads ({num_heads}).")


class Block(nn.Module):
    num_heads: int
    qkv_dim: int
    mlp_dim: int
    dropout_rate: float = 0.0
    attention_dropout_rate: float = 0.0
    normalizer: TokenNormalizer = "layer_norm"
    causal: bool = False
    rotary: bool = False
    attention_form: AttentionForm = "dense"

    @nn.compact
    def __call__(self, x_BxLxD: jax.Array, train: bool) -> jax.Array:
        dropout = nn.Dropout(self.dropout_rate, deterministic=not train)
        function: Any = _rotary_attention if self.rotary else nn.dot_product_attention
        is_dense = self.attention_form == "dense"
        attention = nn.MultiHeadDotProductAttention(
            self.num_heads,
            qkv_features=self.qkv_dim,
            dropout_rate=self.attention_dropout_rate,
            broadcast_dropout=False,
            deterministic=not train,
            attention_fn=function if is_dense else self._attend,
            name="attention",
        )
        mask = jnp.tri(x_BxLxD.shape[1], dtype=bool) if self.causal and is_dense else None
        x_BxLxD += dropout(attention(normalize_tokens(self.normalizer, x_BxLxD), mask=mask))
        hidden = nn.gelu(nn.Dense(self.mlp_dim)(normalize_tokens(self.normalizer, x_BxLxD)))
        return x_BxLxD + dropout(nn.Dense(x_BxLxD.shape[-1])(hidden))

    @nn.nowrap
    def _attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        if self.rotary:
            query, key = _rotated(query), _rotated(key)
        return attend(query, key, value, self.attention_form, causal=self.causal)


# Flax passes only the keywords that the signature names, and the mask must be among them.
@functools.wraps(nn.dot_product_attention)
def _rotary_attention(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> Any:
    return nn.dot_product_attention(_rotated(query), _rotated(key), value, **options)


def _rotated(x_BxLxHxK: jax.Array) -> jax.Array:
    """Rotary position embedding (Su et al. 2021)."""
    first, second = jnp.split(x_BxLxHxK, 2, axis=-1)
    waves = sinusoids(jnp.arange(first.shape[1]), first.shape[-1])
    sin, cos = (wave[:, None].astype(first.dtype) for wave in waves)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
