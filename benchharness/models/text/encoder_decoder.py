"""The transformer for translation (Vaswani et al. 2017), with its norms before each branch."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.hyperparameters.bounds import BelowOne, Positive, PositiveInt
from benchharness.models.parts.attention import check_heads, sinusoids
from benchharness.models.parts.token_model import TokenModel
from benchharness.params.paths import Tree
from benchharness.registry import models

KeysAndValues = tuple[jax.Array, jax.Array]
"""Each is B x H x N x K: batch, heads, the positions attended to, and the size of a head."""

_START_TOKEN = 0
_XAVIER = nn.initializers.xavier_uniform()


@dataclasses.dataclass(frozen=True)
class LayerSizes:
    width: int
    num_heads: int
    mlp_dim: int
    dropout_rate: float


class Attention(nn.Module):
    """Keys and values are made apart from their use, so that decoding can keep them."""

    sizes: LayerSizes

    def setup(self) -> None:
        dense = functools.partial(nn.DenseGeneral, use_bias=False, kernel_init=_XAVIER)
        heads = self.sizes.num_heads, self.sizes.width // self.sizes.num_heads
        self.query, self.key, self.value = dense(heads), dense(heads), dense(heads)
        self.out = dense(self.sizes.width, axis=(-2, -1))

    def keys_and_values(self, x_BxNxD: jax.Array) -> KeysAndValues:
        return self.key(x_BxNxD).swapaxes(1, 2), self.value(x_BxNxD).swapaxes(1, 2)

    def __call__(self, x_BxLxD: jax.Array, seen: KeysAndValues, mask_BxLxN: jax.Array) -> jax.Array:
        query, (keys, values) = self.query(x_BxLxD).swapaxes(1, 2), seen
        wide = jnp.promote_types(query.dtype, jnp.float32)
        scores = jnp.einsum("bhlk,bhnk->bhln", query, keys, preferred_element_type=wide)
        # Not minus infinity: padding may have nothing to attend to, and must not give NaN.
        scores = jnp.where(mask_BxLxN[:, None], scores * query.shape[-1] ** -0.5, -1e30)
        weights = jax.nn.softmax(scores).astype(values.dtype)
        return self.out(jnp.einsum("bhln,bhnk->blhk", weights, values))


class Layer(nn.Module):
    """Self-attention, in the decoder attention to the source, and an MLP."""

    sizes: LayerSizes

    def setup(self) -> None:
        self.attention_norm, self.attention = nn.LayerNorm(), Attention(self.sizes)
        self.source_norm, self.source_attention = nn.LayerNorm(), Attention(self.sizes)
        self.mlp_norm = nn.LayerNorm()
        self.up = nn.Dense(self.sizes.mlp_dim, kernel_init=_XAVIER)
        self.down = nn.Dense(self.sizes.width, kernel_init=_XAVIER)
        self.dropout = nn.Dropout(self.sizes.dropout_rate)

    def __call__(
        self,
        x: jax.Array,
        mask: jax.Array,
        train: bool,
        source: tuple[KeysAndValues, jax.Array] | None = None,
        cache: tuple[KeysAndValues, jax.Array] | None = None,
    ) -> tuple[jax.Array, KeysAndValues]:
        """`source` comes with its mask, and `cache` with the place at which `x` is added to it."""
        dropout = functools.partial(self.dropout, deterministic=not train)
        normed = self.attention_norm(x)
        seen = self.attention.keys_and_values(normed)
        if cache is not None:
            write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=2)
            seen = jax.tree.map(lambda old, new: write(old, new, cache[1]), cache[0], seen)
        x += dropout(self.attention(normed, seen, mask))
        if source is not None:
            x += dropout(self.source_attention(self.source_norm(x), *source))
        return x + dropout(self.down(dropout(nn.relu(self.up(self.mlp_norm(x)))))), seen


class EncoderDecoder(TokenModel):
    """The output at a position predicts the target there, from the source and earlier targets.

    A row may hold several pairs. Each sees only its own segment, and counts positions from 0.
    """

    sizes: LayerSizes
    num_layers: int
    logit_scale: float

    def setup(self) -> None:
        normal = nn.initializers.normal(1.0)
        self.embed = nn.Embed(self.vocab_size, self.sizes.width, embedding_init=normal)
        self.dropout = nn.Dropout(self.sizes.dropout_rate)
        self.encoder = [Layer(self.sizes) for _ in range(self.num_layers)]
        self.decoder = [Layer(self.sizes) for _ in range(self.num_layers)]
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(), nn.LayerNorm()

    def features(self, inputs: Tree, train: bool) -> jax.Array:
        segments, positions = inputs["target_segments"], _positions(inputs["target_segments"])
        previous = jnp.where(positions == 0, _START_TOKEN, jnp.roll(inputs["target"], 1, axis=1))
        mask = _same_segment(segments, segments) & jnp.tri(segments.shape[1], dtype=bool)
        source_mask = _same_segment(segments, inputs["source_segments"])
        sources = self._encode(inputs, train)
        x = self._embedded(previous, positions, train)
        for layer, source in zip(self.decoder, sources, strict=True):
            x, _ = layer(x, mask, train, (source, source_mask))
        return self.decoder_norm(x)

    def logits(self, x_BxLxD: jax.Array) -> jax.Array:
        return self.embed.attend(x_BxLxD) * self.logit_scale

    def start_decoding(self, inputs: Tree, beam_size: int) -> tuple[Tree, Tree]:
        """What `decode_step` needs of the first source of each row, and its empty cache."""
        sources = self._encode(inputs, train=False)
        slots = inputs["target"].shape[1] * beam_size
        cache = jax.tree.map(
            lambda x: jnp.zeros((*x.shape[:2], slots, x.shape[3]), x.dtype), sources
        )
        return (sources, inputs["source_segments"][:, None] == 1), cache

    def decode_step(
        self,
        encoded: Tree,
        cache: Tree,
        previous_BxK: jax.Array,
        position: jax.Array,
        visible_BxKxLxK: jax.Array,
    ) -> tuple[jax.Array, Tree]:
        """The logits of K hypotheses for their tokens at `position`, and the new cache.

        The cache has a slot for each position and beam, and is never reordered. Each hypothesis
        attends to the slots that are `visible` to it: those of its ancestors, and its own.
        """
        (sources, source_mask), (batch, beams) = encoded, previous_BxK.shape
        tokens = jnp.where(position == 0, _START_TOKEN, previous_BxK)
        x = self._embedded(tokens, jnp.full_like(tokens, position), train=False)
        mask, updated = visible_BxKxLxK.reshape(batch, beams, -1), []
        for layer, source, own in zip(self.decoder, sources, cache, strict=True):
            x, own = layer(x, mask, False, (source, source_mask), (own, position * beams))
            updated.append(own)
        return self.logits(self.decoder_norm(x)), updated

    def _encode(self, inputs: Tree, train: bool) -> list[KeysAndValues]:
        """The source as each layer of the decoder attends to it."""
        segments = inputs["source_segments"]
        x = self._embedded(inputs["source"], _positions(segments), train)
        mask = _same_segment(segments, segments)
        for layer in self.encoder:
            x, _ = layer(x, mask, train)
        x = self.encoder_norm(x)
        return [layer.source_attention.keys_and_values(x) for layer in self.decoder]

    def _embedded(self, tokens_BxL: jax.Array, positions_BxL: jax.Array, train: bool) -> jax.Array:
        x = self.embed(tokens_BxL)
        waves = jnp.concatenate(sinusoids(positions_BxL.ravel(), (x.shape[-1] + 1) // 2), axis=-1)
        x += waves[:, : x.shape[-1]].reshape(x.shape).astype(x.dtype)
        return self.dropout(x, deterministic=not train)


def _positions(segments_BxL: jax.Array) -> jax.Array:
    """Of each token within its segment."""
    places = jnp.arange(segments_BxL.shape[1])
    is_first = segments_BxL != jnp.roll(segments_BxL, 1, axis=1)
    return places - jax.lax.cummax(jnp.where(is_first, places, 0), axis=1)


def _same_segment(queries_BxL: jax.Array, keys_BxN: jax.Array) -> jax.Array:
    return queries_BxL[:, :, None] == keys_BxN[:, None]


@models.register("encoder_decoder", suggests={"optimizer": "adam", "lr_hparams.base_lr": 1e-3})
def encoder_decoder(
    data: DataSpec,
    *,
    emb_dim: PositiveInt = 128,
    num_heads: PositiveInt = 4,
    num_layers: PositiveInt = 2,
    mlp_dim: PositiveInt = 512,
    dropout_rate: BelowOne = 0.0,
    logit_scale: Positive | None = None,
) -> nn.Module:
    """A pre-norm transformer for translation, with one table for source, target and output.

    Args:
        emb_dim: The width of the embeddings and of attention.
        num_heads: The heads of each attention layer.
        num_layers: The layers of the encoder, and of the decoder.
        mlp_dim: The hidden width of each MLP.
        dropout_rate: On the embeddings, each branch's output and each MLP's hidden layer.
        logit_scale: Multiplies the logits. By default, 1/sqrt(emb_dim). Under muP, which scales
            them itself, give one number for all widths.
    """
    data.require("encoder_decoder", "token_pairs")
    check_heads("emb_dim", emb_dim, num_heads)
    sizes = LayerSizes(emb_dim, num_heads, mlp_dim, dropout_rate)
    return EncoderDecoder(data.num_outputs, sizes, num_layers, logit_scale or emb_dim**-0.5)
