"""Scaled dot-product attention in three forms: fused, blockwise and dense."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp

from benchharness.models.parts.slices import map_slices
from benchharness.runtime import devices

AttentionForm = Literal["auto", "blockwise", "dense"]
"""`auto` is `blockwise`; or without `deterministic`, cuDNN's fused kernel where it applies."""

_QUERIES_PER_BLOCK = 256
_may_fuse = contextvars.ContextVar("may_fuse", default=True)


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Models traced inside avoid cuDNN's kernel, which has no derivative but the gradient."""
    token = _may_fuse.set(False)
    try:
        yield
    finally:
        _may_fuse.reset(token)


def attend(
    q_BxLxHxK: jax.Array,
    k_BxLxGxK: jax.Array,
    v_BxLxGxK: jax.Array,
    form: AttentionForm,
    *,
    causal: bool,
    scale: float | None = None,
) -> jax.Array:
    """Each of the G key heads serves H / G neighbouring query heads. `scale` is 1/sqrt(K)."""
    batch, length, heads, width = q_BxLxHxK.shape
    scale = width**-0.5 if scale is None else scale
    # Without the causal mask, padding needs `key_value_seq_lengths`, which fails under `vmap`.
    if form == "auto" and (causal or length % 2 == 0) and _can_fuse(q_BxLxHxK):
        return _fused((q_BxLxHxK, k_BxLxGxK, v_BxLxGxK), causal, scale)
    k_BxGxLxK, v_BxGxLxK = k_BxLxGxK.swapaxes(1, 2), v_BxLxGxK.swapaxes(1, 2)
    groups = k_BxGxLxK.shape[1]

    def of_queries(first: jax.Array | int, q_BxQxHxK: jax.Array) -> jax.Array:
        count = q_BxQxHxK.shape[1]
        # The queries of a group's heads are the rows of one matrix, so no key is repeated.
        q_BxGxRxK = q_BxQxHxK.swapaxes(1, 2).reshape(batch, groups, -1, width)
        wide = jnp.promote_types(q_BxGxRxK.dtype, jnp.float32)
        scores = jnp.einsum("bgrk,bglk->bgrl", q_BxGxRxK, k_BxGxLxK, preferred_element_type=wide)
        scores *= scale
        if causal:
            positions = first + jnp.arange(scores.shape[2]) % count
            scores = jnp.where(positions[:, None] >= jnp.arange(length), scores, -jnp.inf)
        mixed = jax.nn.softmax(scores).astype(v_BxGxLxK.dtype) @ v_BxGxLxK
        return mixed.reshape(batch, heads, count, width).swapaxes(1, 2)

    num_blocks = -(-length // _QUERIES_PER_BLOCK)
    if form == "dense" or num_blocks == 1:
        return of_queries(0, q_BxLxHxK)
    return map_slices(of_queries, num_blocks, q_BxLxHxK)


def _fused(operands: tuple[jax.Array, ...], causal: bool, scale: float) -> jax.Array:
    length = operands[0].shape[1]
    # JAX gives cuDNN only even lengths. The causal mask hides an added last position.
    q, k, v = (jnp.pad(x, ((0, 0), (0, length % 2), (0, 0), (0, 0))) for x in operands)
    mixed = jax.nn.dot_product_attention(
        q, k, v, scale=scale, is_causal=causal, implementation="cudnn"
    )
    return mixed[:, :length]


def _can_fuse(q_BxLxHxK: jax.Array) -> bool:
    if not _may_fuse.get() or q_BxLxHxK.dtype not in (jnp.bfloat16, jnp.float16):
        return False
    width = q_BxLxHxK.shape[-1]
    return width % 8 == 0 and width <= 128 and _has_kernel(devices.mesh().devices.flat[0])


def _has_kernel(device: Any) -> bool:
    """NVIDIA's GPUs from Ampere on. AMD's give a name, such as gfx942, as their capability."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8
