"""Arithmetic on a learning rate that is either a number or an optax schedule."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from benchharness.optimizers.core.protocol import is_off
from benchharness.params.patterns import Mask

Rate = float | jax.Array | Callable[[Any], Any]


def rate_at(rate: Rate, step: jax.Array) -> float | jax.Array:
    return rate(step) if callable(rate) else rate


def scaled(rate: Rate, factor: float) -> Rate:
    return (lambda step: factor * rate(step)) if callable(rate) else factor * rate


def decay_after(rate: Rate, weight_decay: float, mask: Mask) -> optax.GradientTransformation:
    """Decoupled weight decay, for an update that already includes the learning rate."""
    if is_off(weight_decay):
        return optax.identity()
    return optax.add_decayed_weights(scaled(rate, -weight_decay), mask)
