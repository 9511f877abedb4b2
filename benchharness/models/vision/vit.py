"""The vision transformer (Dosovitskiy et al. 2021)."""

import re
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, PositiveInt
from benchharness.models.parts.attention import Block, check_heads, sinusoids
from benchharness.models.parts.dot_product import AttentionForm
from benchharness.models.parts.layers import require_shape
from benchharness.registry import models

_SIZES = {"Ti": (192, 12, 3), "S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16)}
"""Width, depth and heads."""


class VisionTransformer(nn.Module):
    data: DataSpec
    patch_size: int
    width: int
    depth: int
    num_heads: int
    pool_type: str
    posemb: str
    rep_size: int | None
    dropout_rate: float
    attention: AttentionForm

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        count, height, width, _ = images.shape
        _check_tiling(images.shape[1:], self.patch_size)  # eval_image_size may differ.
        size, rows, columns = self.patch_size, height // self.patch_size, width // self.patch_size
        patches = images.reshape(count, rows, size, columns, size, -1).swapaxes(2, 3)
        x = nn.Dense(self.width, name="patches")(patches.reshape(count, rows * columns, -1))
        if self.posemb == "sincos2d":
            place = jnp.divmod(jnp.arange(rows * columns), columns)
            waves = [wave for axis in place for wave in sinusoids(axis, self.width // 4)]
            x += jnp.concatenate(waves, axis=-1).astype(x.dtype)
        if self.pool_type == "tok":
            token = self.param("cls", nn.initializers.zeros, (self.width,))
            x = jnp.concatenate([jnp.broadcast_to(token, (count, 1, self.width)), x], axis=1)
        if self.posemb == "learn":
            require_shape(images, self.data.input_shape, "vit with posemb learn")
            x += self.param("pos_embedding", nn.initializers.normal(self.width**-0.5), x.shape[1:])
        x = nn.Dropout(self.dropout_rate, deterministic=not train)(x)
        sizes = self.num_heads, self.width, 4 * self.width
        for _ in range(self.depth):
            x = Block(*sizes, self.dropout_rate, attention_form=self.attention)(x, train)
        x = nn.LayerNorm()(x)
        x = x[:, 0] if self.pool_type == "tok" else x.mean(1)
        if self.rep_size:
            x = nn.tanh(nn.Dense(self.rep_size, name="pre_logits")(x))
        return nn.Dense(self.data.num_outputs, kernel_init=nn.initializers.zeros, name="head")(x)


@models.register("vit", suggests={"optimizer": "adam", "lr_hparams.base_lr": 1e-3})
def vit(
    data: DataSpec,
    *,
    variant: str = "S/16",
    pool_type: Literal["gap", "tok"] = "gap",
    posemb: Literal["sincos2d", "learn"] = "sincos2d",
    rep_size: PositiveInt | None = None,
    dropout_rate: BelowOne = 0.0,
    emb_dim: PositiveInt | None = None,
    num_layers: PositiveInt | None = None,
    num_heads: PositiveInt | None = None,
    attention: AttentionForm = "dense",
) -> nn.Module:
    """A vision transformer. `variant` is a size (Ti, S, B or L) and a patch size, as in S/16.

    `emb_dim`, `num_layers` and `num_heads` override the variant's.
    """
    data.require("vit", "images")
    match = re.fullmatch(r"(Ti|S|B|L)/([1-9]\d{0,3})", variant.strip().capitalize())
    if match is None:
        raise InputError(
            f"variant must be Ti, S, B or L and a patch size, as S/16, not {variant!r}."
        )
    patch_size, (width, depth, heads) = int(match[2]), _SIZES[match[1]]
    width, depth, heads = emb_dim or width, num_layers or depth, num_heads or heads
    check_heads("emb_dim", width, heads)
    if posemb == "sincos2d" and width % 4:
        raise InputError(f"sincos2d needs an emb_dim that is a multiple of 4, not {width}.")
    _check_tiling(data.input_shape, patch_size)
    sizes = patch_size, width, depth, heads
    return VisionTransformer(data, *sizes, pool_type, posemb, rep_size, dropout_rate, attention)


def _check_tiling(shape: tuple[int, ...], patch_size: int) -> None:
    if any(side % patch_size for side in shape[:2]):
        raise InputError(
            f"vit's patches of {patch_size} do not tile images of shape {shape}. Change the number "
            "in variant, or the images' size."
        )
