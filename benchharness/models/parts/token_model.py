"""A model in two parts, so that the loss can take the logits of a few positions at a time."""

import abc

import flax.linen as nn
import jax


class TokenModel(nn.Module, abc.ABC):
    """`logits` treats each position alone, uses no randomness and changes no state."""

    vocab_size: int

    def __call__(self, tokens_BxL: jax.Array, train: bool) -> jax.Array:
        return self.logits(self.features(tokens_BxL, train))

    @abc.abstractmethod
    def features(self, tokens_BxL: jax.Array, train: bool) -> jax.Array:
        """The input of the output layer."""

    @abc.abstractmethod
    def logits(self, x_BxLxD: jax.Array) -> jax.Array:
        """The output layer."""
