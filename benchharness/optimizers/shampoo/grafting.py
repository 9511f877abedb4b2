"""Grafting: Shampoo takes the norm of each tensor's step from a first-order method."""

import dataclasses
import enum

import jax
import jax.numpy as jnp

from benchharness.optimizers.shampoo.statistics import accumulate

_MIN_NORM = 1e-25


class GraftingType(enum.IntEnum):
    """Named and numbered as in Google's implementation."""

    NONE = 0
    SGD = 1
    ADAGRAD = 2
    RMSPROP = 3
    RMSPROP_NORMALIZED = 4
    SQRT_N = 5
    ADAGRAD_NORMALIZED = 6


_ADAGRADS = (GraftingType.ADAGRAD, GraftingType.ADAGRAD_NORMALIZED)
_RMSPROPS = (GraftingType.RMSPROP, GraftingType.RMSPROP_NORMALIZED)
_NORMALIZED = (GraftingType.ADAGRAD_NORMALIZED, GraftingType.RMSPROP_NORMALIZED)


@dataclasses.dataclass(frozen=True)
class Graft:
    """The grafting method for one tensor. `squares` is its second moment, if it has one."""

    kind: GraftingType
    beta2: float
    epsilon: float
    max_rms: float | None

    def init(self, param: jax.Array) -> jax.Array | None:
        return jnp.zeros(param.shape, jnp.float32) if self.kind in _ADAGRADS + _RMSPROPS else None

    def update(
        self, grad: jax.Array, squares: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the grafting method's step and its new second moment."""
        if squares is None:
            return jnp.sign(grad) if self.kind is GraftingType.SQRT_N else grad, None
        if self.kind in _NORMALIZED:
            grad = grad / (_norm(grad) + _MIN_NORM)
        squares = accumulate(squares, grad**2, self.beta2 if self.kind in _RMSPROPS else 1.0)
        step = grad / self.diagonal(squares)
        if self.kind in _RMSPROPS and self.max_rms is not None:
            step /= jnp.maximum(1, jnp.sqrt(jnp.mean(step**2)) / self.max_rms)
        return step, squares

    def diagonal(self, squares: jax.Array | None) -> jax.Array | float:
        """The method's diagonal preconditioner, up to a scalar factor."""
        return 1.0 if squares is None else jnp.sqrt(squares) + self.epsilon

    def scale(self, step: jax.Array, direction: jax.Array) -> jax.Array:
        """The factor that gives `direction` the norm of `step`."""
        if self.kind is GraftingType.NONE:
            return jnp.ones((), jnp.float32)
        return _norm(step) / (_norm(direction) + _MIN_NORM)


def _norm(tensor: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(tensor**2))
