"""A Llama-style language model (Touvron et al. 2023), with the variations in common use."""

import dataclasses
import math
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Positive, PositiveInt
from benchharness.models.parts.dot_product import AttentionForm, attend
from benchharness.models.parts.token_model import TokenModel
from benchharness.registry import models

Mlp = Literal["swiglu", "sigmoid_glu", "squared_relu"]
QkNorm = Literal["none", "rms", "l2"]
RopePairs = Literal["halves", "neighbours"]
OutputInit = Literal["normal", "depth_scaled", "zeros"]

_L2_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The hparams of `llama`, with those that follow the width or the data filled in."""

    vocab_size: int
    train_length: int
    width: int
    num_layers: int
    head_dim: int
    num_kv_heads: int
    mlp_dim: int
    mlp: Mlp
    qk_norm: QkNorm
    tie_embeddings: bool
    logit_soft_cap: float | None
    rope_base: float
    rope_pairs: RopePairs
    norm_epsilon: float
    init_std: float
    output_init: OutputInit
    attention: AttentionForm

    def dense(self, name: str, features: int, std_factor: float = 1.0) -> nn.Dense:
        std = self.init_std * std_factor
        init = nn.initializers.normal(std) if std else nn.initializers.zeros
        return nn.Dense(features, use_bias=False, kernel_init=init, name=name)

    def into_residual(self, name: str) -> nn.Dense:
        factors = {"normal": 1.0, "depth_scaled": (2 * self.num_layers) ** -0.5, "zeros": 0.0}
        return self.dense(name, self.width, factors[self.output_init])

    def norm(self, name: str) -> nn.RMSNorm:
        return nn.RMSNorm(self.norm_epsilon, name=name)


class SelfAttention(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x_BxLxD: jax.Array) -> jax.Array:
        arch, scale = self.arch, None

        def heads(name: str, features: int) -> jax.Array:
            return arch.dense(name, features)(x_BxLxD).reshape(
                *x_BxLxD.shape[:2], -1, arch.head_dim
            )

        kv_width = arch.num_kv_heads * arch.head_dim
        q, k, v = heads("q_proj", arch.width), heads("k_proj", kv_width), heads("v_proj", kv_width)
        if arch.qk_norm == "rms":
            q, k = arch.norm("q_norm")(q), arch.norm("k_norm")(k)
        q, k = _rotated(q, arch), _rotated(k, arch)
        if arch.qk_norm == "l2":  # Henry et al. 2020.
            start = math.log2(max(arch.train_length**2 - arch.train_length, 2))
            learned = self.param("scale", nn.initializers.constant(start), ())
            q, k, scale = _unit(q) * learned, _unit(k), 1.0
        q, k = q.astype(v.dtype), k.astype(v.dtype)
        mixed = attend(q, k, v, arch.attention, causal=True, scale=scale)
        return arch.into_residual("o_proj")(mixed.reshape(x_BxLxD.shape))


class FeedForward(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x_BxLxD: jax.Array) -> jax.Array:
        arch = self.arch
        if arch.mlp == "sigmoid_glu":
            # One matrix for both halves, as in AlgoPerf: Muon and Shampoo can tell the difference.
            hidden = nn.glu(arch.dense("up_gate_proj", 2 * arch.mlp_dim)(x_BxLxD))
        elif arch.mlp == "swiglu":
            gate = nn.silu(arch.dense("gate_proj", arch.mlp_dim)(x_BxLxD))
            hidden = gate * arch.dense("up_proj", arch.mlp_dim)(x_BxLxD)
        else:
            hidden = jnp.square(nn.relu(arch.dense("up_proj", arch.mlp_dim)(x_BxLxD)))
        return arch.into_residual("down_proj")(hidden)


class Layer(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x_BxLxD: jax.Array) -> jax.Array:
        arch = self.arch
        x_BxLxD += SelfAttention(arch, name="attention")(arch.norm("attention_norm")(x_BxLxD))
        return x_BxLxD + FeedForward(arch, name="mlp")(arch.norm("mlp_norm")(x_BxLxD))


class Llama(TokenModel):
    """It needs no padding mask: padding comes after the text, so the causal mask hides it."""

    arch: Architecture

    def setup(self) -> None:
        arch = self.arch
        init = nn.initializers.normal(arch.init_std)
        self.embed = nn.Embed(arch.vocab_size, arch.width, embedding_init=init)
        self.layers = [Layer(arch) for _ in range(arch.num_layers)]
        self.final_norm = arch.norm("final_norm")
        if not arch.tie_embeddings:
            self.head = arch.dense("head", arch.vocab_size, float(arch.output_init != "zeros"))

    def features(self, tokens_BxL: jax.Array, train: bool) -> jax.Array:
        x_BxLxD = self.embed(tokens_BxL)
        for layer in self.layers:
            x_BxLxD = layer(x_BxLxD)
        return self.final_norm(x_BxLxD)

    def logits(self, x_BxLxD: jax.Array) -> jax.Array:
        head = self.embed.attend if self.arch.tie_embeddings else self.head
        logits = head(x_BxLxD.reshape(-1, self.arch.width)).reshape(*x_BxLxD.shape[:2], -1)
        cap = self.arch.logit_soft_cap
        return logits if cap is None else cap * jnp.tanh(_widened(logits) / cap)


@models.register(
    "llama",
    suggests={
        "loss": "token_cross_entropy",
        "optimizer": "adam",
        "lr_hparams.base_lr": 1e-3,
        "base_hparams": {"width": 256, "num_layers": 4, "num_kv_heads": None, "mlp_dim": None},
    },
)
def llama(
    data: DataSpec,
    *,
    width: PositiveInt = 256,
    num_layers: PositiveInt = 4,
    head_dim: PositiveInt = 64,
    num_kv_heads: PositiveInt | None = None,
    mlp_dim: PositiveInt | None = None,
    mlp: Mlp = "swiglu",
    qk_norm: QkNorm = "none",
    tie_embeddings: bool = False,
    logit_soft_cap: Positive | None = None,
    rope_base: Positive = 10_000.0,
    rope_pairs: RopePairs = "halves",
    norm_epsilon: Positive = 1e-5,
    init_std: Positive = 0.02,
    output_init: OutputInit = "normal",
    attention: AttentionForm = "auto",
) -> nn.Module:
    """A causal language model with RMSNorm, rotary positions, a gated MLP and no biases.

    Args:
        width: The size of the residual stream. There are `width / head_dim` query heads.
        num_layers: The number of blocks.
        head_dim: The size of each attention head.
        num_kv_heads: The number of key and value heads; one for each query head unless set.
        mlp_dim: The MLP's hidden size. Unless set, it is 8/3 of the width, rounded up to a multiple
            of 64, or four times the width without a gate.
        mlp: A SiLU gate, a sigmoid gate, or a squared ReLU without a gate.
        qk_norm: `rms` applies an RMSNorm to each head's queries and keys. `l2` gives them unit
            length, and learns one scale of the scores in each layer.
        tie_embeddings: Whether the embedding is also the output layer.
        logit_soft_cap: With a cap c, the logits become c tanh(logits / c).
        rope_base: The base of the rotary wavelengths.
        rope_pairs: Whether feature i of a head rotates with i + head_dim / 2, or with i + 1.
        norm_epsilon: Added to the mean square in each RMSNorm.
        init_std: The standard deviation of the initial embedding and kernels.
        output_init: `depth_scaled` divides that of the projections into the residual stream by
            sqrt(2 num_layers). `zeros` starts them, and an untied output layer, at zero.
        attention: `blockwise` needs memory in proportion to the length, and `dense` to its square.
            `auto` is `blockwise`, or without `deterministic` cuDNN's fused kernel if it applies.
    """
    data.require("llama", "tokens")
    if head_dim % 2:
        raise InputError(f"head_dim must be even for rotary positions, not {head_dim}.")
    if width % head_dim:
        raise InputError(f"width ({width}) must be a multiple of head_dim ({head_dim}).")
    num_heads = width // head_dim
    if num_heads % (num_kv_heads or 1):
        raise InputError(
            f"num_kv_heads ({num_kv_heads}) must divide the number of query heads, which is "
            f"width / head_dim = {num_heads}."
        )
    usual_mlp_dim = 4 * width if mlp == "squared_relu" else 64 * math.ceil(8 * width / (3 * 64))
    return Llama(
        data.num_outputs,
        Architecture(
            vocab_size=data.num_outputs,
            train_length=data.input_shape[0],
            width=width,
            num_layers=num_layers,
            head_dim=head_dim,
            num_kv_heads=num_kv_heads or num_heads,
            mlp_dim=mlp_dim or usual_mlp_dim,
            mlp=mlp,
            qk_norm=qk_norm,
            tie_embeddings=tie_embeddings,
            logit_soft_cap=logit_soft_cap,
            rope_base=rope_base,
            rope_pairs=rope_pairs,
            norm_epsilon=norm_epsilon,
            init_std=init_std,
            output_init=output_init,
            attention=attention,
        ),
    )


def _rotated(x_BxLxHxK: jax.Array, arch: Architecture) -> jax.Array:
    """Rotary position embedding (Su et al. 2021), in at least float32."""
    x, half = _widened(x_BxLxHxK), arch.head_dim // 2
    # Constants from float64, or XLA would compute the sines again for every example and head.
    angles = np.arange(x.shape[1])[:, None, None] * arch.rope_base ** -(np.arange(half) / half)
    sin, cos = np.sin(angles).astype(x.dtype), np.cos(angles).astype(x.dtype)
    if arch.rope_pairs == "neighbours":
        first, second = jnp.unstack(x.reshape(*x.shape[:-1], half, 2), axis=-1)
    else:
        first, second = jnp.split(x, 2, axis=-1)
    # Scores do not depend on the order of a head's features, so pairs are not interleaved again.
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _L2_EPSILON**2)


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
