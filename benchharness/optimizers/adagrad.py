"""AdaGrad and its descendants, which correct no bias. Decay is decoupled."""

import jax
import jax.numpy as jnp
import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative, Positive, PositiveInt
from benchharness.optimizers.diagonal import with_diagonal
from benchharness.optimizers.protocol import is_off
from benchharness.optimizers.rates import Rate, decay_after
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers


@optimizers.register("adagrad", traceable=True)
def adagrad(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    initial_accumulator_value: NonNegative = 0.1,
    epsilon: NonNegative = 1e-7,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Divides by the root of the sum of all squared gradients (Duchi et al. 2011)."""
    step = optax.adagrad(learning_rate, initial_accumulator_value, epsilon)
    chain = optax.chain(step, decay_after(learning_rate, weight_decay, decay_mask))
    return with_diagonal(chain, lambda state: _roots(state[0][0].sum_of_squares, epsilon))


@optimizers.register("rmsprop", traceable=True)
def rmsprop(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta2: BelowOne = 0.9,
    epsilon: NonNegative = 1e-8,
    momentum: BelowOne = 0.0,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Divides by the root of a moving mean of squared gradients, with `epsilon` under the root."""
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
    """Keeps a large matrix's second moment as rows times columns (Shazeer and Stern 2018)."""
    step = optax.adafactor(
        learning_rate,
        min_dim_size_to_factor,
        decay_rate,
        multiply_by_parameter_scale=multiply_by_parameter_scale,
        clipping_threshold=clipping_threshold,
        momentum=_or_none(momentum),
        eps=epsilon,
    )
    return optax.chain(step, decay_after(learning_rate, weight_decay, decay_mask))


def _roots(moment: Tree, epsilon: float) -> Tree:
    return jax.tree.map(lambda v: jnp.sqrt(v + epsilon), moment)


def _or_none(momentum: float) -> float | None:
    """Optax keeps a buffer for a momentum of 0, but not for None."""
    return None if is_off(momentum) else momentum
