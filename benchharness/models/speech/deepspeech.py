"""Deep Speech 2 (Amodei et al. 2016), in AlgoPerf's form."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, Count, PositiveInt
from benchharness.models.speech.layers import LayerNorm, Subsample, batch_norm, dense, real_frames
from benchharness.registry import models


class RecurrentBlock(nn.Module):
    batch_norm_momentum: float

    @nn.compact
    def __call__(self, x_BxTxD: jax.Array, lengths: jax.Array, train: bool) -> jax.Array:
        _, frames, width = x_BxTxD.shape
        x = batch_norm(train, self.batch_norm_momentum)(x_BxTxD, real_frames(lengths, frames))
        forward, backward = (
            nn.RNN(nn.OptimizedLSTMCell(width // 2, name=name)) for name in ("forward", "backward")
        )
        both_ways = nn.Bidirectional(forward, backward)(x, seq_lengths=lengths)
        return x_BxTxD + jnp.asarray(both_ways, x.dtype)  # The cell's state stays in float32.


class DenseBlock(nn.Module):
    batch_norm_momentum: float
    dropout_rate: float

    @nn.compact
    def __call__(self, x_BxTxD: jax.Array, lengths: jax.Array, train: bool) -> jax.Array:
        _, frames, width = x_BxTxD.shape
        x = batch_norm(train, self.batch_norm_momentum)(x_BxTxD, real_frames(lengths, frames))
        dropout = nn.Dropout(self.dropout_rate, deterministic=not train)
        return x_BxTxD + dropout(nn.relu(dense(width)(x)))


class DeepSpeech(nn.Module):
    vocab_size: int
    width: int
    subsample_channels: int
    num_layers: int
    num_dense_layers: int
    dropout_rate: float
    batch_norm_momentum: float

    @nn.compact
    def __call__(self, inputs: dict[str, jax.Array], train: bool) -> dict[str, jax.Array]:
        subsample = Subsample(self.subsample_channels, self.width)
        x, lengths = subsample(inputs["features"], inputs["lengths"])
        x = nn.Dropout(self.dropout_rate, deterministic=not train)(x)
        for _ in range(self.num_layers):
            x = RecurrentBlock(self.batch_norm_momentum)(x, lengths, train)
        for _ in range(self.num_dense_layers):
            x = DenseBlock(self.batch_norm_momentum, self.dropout_rate)(x, lengths, train)
        return {"logits": dense(self.vocab_size, name="head")(LayerNorm()(x)), "lengths": lengths}


@models.register("deepspeech", suggests={"optimizer": "adam", "lr_hparams.base_lr": 1e-3})
def deepspeech(
    data: DataSpec,
    *,
    width: PositiveInt = 512,
    num_layers: PositiveInt = 6,
    num_dense_layers: Count = 3,
    subsample_channels: PositiveInt | None = None,
    dropout_rate: BelowOne = 0.1,
    batch_norm_momentum: BelowOne = 0.999,
) -> nn.Module:
    """Residual bidirectional LSTMs and dense layers for CTC. The defaults are AlgoPerf's.

    Args:
        num_layers: The bidirectional LSTMs. Each direction has half of `width`.
        subsample_channels: The channels of the first two convolutions. By default, `width`.
        batch_norm_momentum: For the running statistics. Lower it for a run of few steps.
    """
    data.require("deepspeech", "audio")
    if width % 2:
        raise InputError(f"width must be even, since each direction has half of it, not {width}.")
    sizes = width, subsample_channels or width, num_layers, num_dense_layers
    return DeepSpeech(data.num_outputs, *sizes, dropout_rate, batch_norm_momentum)
