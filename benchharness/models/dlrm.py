"""The deep learning recommendation model (Naumov et al. 2019)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, PositiveInt, Sizes
from benchharness.models.parts.layers import embed_columns
from benchharness.registry import models


class DLRM(nn.Module):
    vocab_sizes: tuple[int, ...]
    embed_dim: int
    bottom: tuple[int, ...]
    top: tuple[int, ...]
    dropout_rate: float

    @nn.compact
    def __call__(self, inputs: dict[str, jax.Array], train: bool) -> jax.Array:
        x = inputs["counts"]
        for layer, width in enumerate(self.bottom):
            x = nn.relu(nn.Dense(width, name=f"bottom_{layer}")(x))
        embedded = embed_columns(inputs["categories"], self.vocab_sizes, self.embed_dim)
        vectors_BxFxD = jnp.concatenate([x.reshape(len(x), -1, self.embed_dim), embedded], axis=1)
        products_BxFxF = vectors_BxFxD @ vectors_BxFxD.mT
        rows, columns = np.triu_indices(vectors_BxFxD.shape[1])
        x = jnp.concatenate([x, products_BxFxF[:, rows, columns]], axis=1)
        for layer, width in enumerate(self.top[:-1]):
            x = nn.relu(nn.Dense(width, name=f"top_{layer}")(x))
            x = nn.Dropout(self.dropout_rate, deterministic=not train)(x)
        return nn.Dense(self.top[-1], name="head")(x)


@models.register("dlrm", suggests={"optimizer": "adam", "lr_hparams.base_lr": 1e-3})
def dlrm(
    data: DataSpec,
    *,
    embed_dim: PositiveInt = 64,
    mlp_bottom_dims: Sizes = (128, 128),
    mlp_top_dims: Sizes = (256, 128, 1),
    dropout_rate: BelowOne = 0.0,
) -> nn.Module:
    """DLRM: an MLP on the count features, dot products with the embeddings, and a top MLP."""
    data.require("dlrm", "clicks")
    if mlp_bottom_dims[-1] % embed_dim:
        raise InputError(
            f"the last of mlp_bottom_dims ({mlp_bottom_dims[-1]}) must be a multiple of embed_dim "
            f"({embed_dim})."
        )
    if mlp_top_dims[-1] != data.num_outputs:
        raise InputError(f"the last of mlp_top_dims must be {data.num_outputs}, for the output.")
    return DLRM(data.vocab_sizes, embed_dim, mlp_bottom_dims, mlp_top_dims, dropout_rate)
