"""Flips, mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019), on the device."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchharness.datasets.core.splits import Batch


def randomly_mirrored(batch: Batch, probability: float, key: jax.Array) -> Batch:
    images = batch["inputs"]
    chosen = jax.random.bernoulli(key, float(probability), (len(images), 1, 1, 1))
    return batch | {"inputs": jnp.where(chosen, images[:, :, ::-1], images)}


def mixing(
    num_classes: int, *, mixup_alpha: float | None, cutmix: bool = False
) -> Callable[[Batch, jax.Array], Batch]:
    """An `augment` that blends each image with the one before it, unless both kinds are off.

    Targets become probabilities, in the proportions of the blend. With both kinds, the first half
    of the batch gets mixup and the rest CutMix.
    """
    if mixup_alpha is None and not cutmix:
        return lambda batch, key: batch

    def augment(batch: Batch, key: jax.Array) -> Batch:
        images = batch["inputs"]
        count, height, width, _ = images.shape
        mixup_key, cutmix_key = jax.random.split(key)
        if mixup_alpha is None:
            kept_BxHxW = _outside_random_boxes(cutmix_key, count, height, width)
        else:
            kept_BxHxW = jax.random.beta(mixup_key, mixup_alpha, mixup_alpha, (count, 1, 1))
            if cutmix:
                outside = _outside_random_boxes(cutmix_key, count, height, width)
                in_first_half = jnp.arange(count).reshape(-1, 1, 1) < count // 2
                kept_BxHxW = jnp.where(in_first_half, kept_BxHxW, outside)
        targets = jax.nn.one_hot(batch["targets"], num_classes)
        return batch | {
            "inputs": _blend(images, kept_BxHxW[..., None]),
            "targets": _blend(targets, kept_BxHxW.mean((1, 2))[:, None]),
        }

    return augment


def _blend(examples: jax.Array, kept: jax.Array) -> jax.Array:
    return (kept * examples + (1 - kept) * jnp.roll(examples, 1, axis=0)).astype(examples.dtype)


def _outside_random_boxes(key: jax.Array, count: int, height: int, width: int) -> jax.Array:
    """CutMix's masks: 0 in a random box with sides sqrt(1 - u) of the image's, and 1 outside."""
    u, y, x = jax.random.uniform(key, (3, count, 1))

    def inside(centre: jax.Array, length: int) -> jax.Array:
        return jnp.abs((jnp.arange(length) + 0.5) / length - centre) < jnp.sqrt(1 - u) / 2

    return 1 - (inside(y, height)[:, :, None] & inside(x, width)[:, None, :]).astype(jnp.float32)
