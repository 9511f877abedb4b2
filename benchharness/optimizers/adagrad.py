"""AdaGrad, RMSProp and Adafactor, with decoupled weight decay and no bias correction."""

import jax
import jax.numpy as jnp
import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative, Positive, PositiveInt
from benchharness.optimizers.core.diagonal import with_diagonal
from benchharness.optimizers.core.protocol import is_off
from benchharness.optimizers.core.rates import Rate, decay_after
from benchharness.optimizers.core.roles import layer_by_layer
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers


@optimizers.register("adagrad", traceable=True)
def adagrad(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    initial_accumulator_value: NonNegative = 0.0,
    epsilon: NonNegative = 1e-20,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Divides by the square root of the sum of all squared gradients (Duchi et al. 2011).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        initial_accumulator_value: The value at which the sum starts.
        epsilon: Added to the sum, inside the square root.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("adagrad")(0.1)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    step = optax.adagrad(learning_rate, initial_accumulator_value, epsilon)
    chain = optax.chain(step, decay_after(learning_rate, weight_decay, decay_mask))
    return with_diagonal(chain, lambda state: _roots(state[0][0].sum_of_squares, epsilon))


@optimizers.register("rmsprop", traceable=True)
def rmsprop(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta2: BelowOne = 0.9,
    epsilon: NonNegative = 1e-16,
    momentum: BelowOne = 0.0,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Divides by the square root of a moving average of squared gradients.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta2: Decay rate of the second moment.
        epsilon: Added to the second moment, inside the square root.
        momentum: Decay rate of a momentum on the updates; 0 turns it off.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("rmsprop")(1e-3, momentum=0.9)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    step = optax.rmsprop(learning_rate, beta2, epsilon, momentum=_or_none(momentum))
    chain = optax.chain(step, decay_after(learning_rate, weight_decay, decay_mask))
    return with_diagonal(chain, lambda state: _roots(state[0][0].nu, epsilon))


@optimizers.register("adafactor", traceable=True)
def adafactor(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    decay_rate: Positive = 0.8,
    epsilon: NonNegative = 1e-30,
    momentum: BelowOne = 0.0,
    clipping_threshold: Positive | None = 1.0,
    multiply_by_parameter_scale: bool = True,
    min_dim_size_to_factor: PositiveInt = 128,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Factors a large matrix's second moment into rows and columns (Shazeer and Stern 2018).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        decay_rate: At step t, the second moment's decay rate is 1 - t^(-decay_rate).
        epsilon: Added to the squared gradient.
        momentum: Decay rate of a momentum on the updates; 0 turns it off.
        clipping_threshold: The largest RMS of a tensor's update before it is scaled; None for no
            limit.
        multiply_by_parameter_scale: Whether to multiply each update by its tensor's RMS.
        min_dim_size_to_factor: Only tensors with two axes of at least this size are factored.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("adafactor")(1e-2)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    step = optax.adafactor(
        learning_rate,
        min_dim_size_to_factor,
        decay_rate,
        multiply_by_parameter_scale=multiply_by_parameter_scale,
        clipping_threshold=clipping_threshold,
        momentum=_or_none(momentum),
        eps=epsilon,
    )
    return optax.chain(layer_by_layer(step), decay_after(learning_rate, weight_decay, decay_mask))


def _roots(moment: Tree, epsilon: float) -> Tree:
    return jax.tree.map(lambda v: jnp.sqrt(v + epsilon), moment)


def _or_none(momentum: float) -> float | None:
    """Maps 0 to None, for which optax allocates no momentum buffer."""
    return None if is_off(momentum) else momentum
