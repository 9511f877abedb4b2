"""Lets a submission set a model's dropout rate, which may be traced."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.models.parts.layers import ChannelDropout


@dataclasses.dataclass
class DropoutOverride:
    """For one forward pass. A layer with `broadcast_dims`, as in stochastic depth, keeps its rate.

    `ChannelDropout` is the exception, as in AlgoPerf's U-Net.

    Attributes:
        rate: None leaves the model's own.
        key: None turns dropout off.
        model_trains: The model's `train` flag, which a submission can set apart from dropout.
        replaced: The model's own rate in each layer that got `rate` instead.
    """

    rate: Any
    key: jax.Array | None
    model_trains: bool
    replaced: list[float] = dataclasses.field(default_factory=list)
    _draws: int = 0

    def intercepting(self) -> contextlib.AbstractContextManager:
        return nn.intercept_methods(self._call)

    def _call(self, method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if not isinstance(layer, nn.Dropout) or context.method_name != "__call__":
            return method(*args, **kwargs)
        inputs = args[0] if args else kwargs["inputs"]
        if self.key is None:
            return inputs
        is_exempt = layer.broadcast_dims and not isinstance(layer, ChannelDropout)
        keeps_rate = self.rate is None or is_exempt
        if self.model_trains and (keeps_rate or layer.deterministic):
            return method(*args, **kwargs)
        if not keeps_rate:
            self.replaced.append(layer.rate)
        self._draws += 1
        if self.model_trains:
            key = layer.make_rng(layer.rng_collection)
        else:
            key = jax.random.fold_in(self.key, self._draws)
        # The mask that Flax would draw, if it could take a traced rate.
        share = 1 - (layer.rate if keeps_rate else self.rate)
        shape = list(inputs.shape)
        for axis in layer.broadcast_dims:
            shape[axis] = 1
        kept = jax.random.bernoulli(key, share, shape)
        return jnp.where(kept, inputs / share, 0).astype(inputs.dtype)
