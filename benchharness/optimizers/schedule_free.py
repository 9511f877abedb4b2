"""Schedule-free optimizers (Defazio et al. 2024), which evaluate an average of their iterates."""

from typing import Annotated

import optax

from benchharness.hyperparameters.bounds import BelowOne, Check, NonNegative
from benchharness.optimizers.core.diagonal import adam_diagonal, with_diagonal
from benchharness.optimizers.core.protocol import as_optimizer
from benchharness.optimizers.core.rates import Rate
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers

Interpolation = Annotated[float, Check("above 0 and below 1", lambda value: 0 < value < 1)]


@optimizers.register("schedule_free_sgd", traceable=True)
def schedule_free_sgd(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: Interpolation = 0.9,
    weight_lr_power: NonNegative = 2.0,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """SGD with iterate averaging in place of momentum and learning-rate decay.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Gradients are taken at beta1 times the average plus (1 - beta1) times the iterate.
        weight_lr_power: A step's weight in the average is the largest learning rate so far, to this
            power.
        weight_decay: This times the parameters is added to the gradient.

    Example:
        >>> optimizer = bh.registry.optimizers.get("schedule_free_sgd")(0.5)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    base = optax.chain(
        optax.add_decayed_weights(weight_decay, decay_mask), optax.sgd(learning_rate)
    )
    return _averaged(base, learning_rate, beta1, weight_lr_power)


@optimizers.register("schedule_free_adamw", traceable=True)
def schedule_free_adamw(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: Interpolation = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    weight_lr_power: NonNegative = 2.0,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """AdamW with iterate averaging in place of momentum and learning-rate decay.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Gradients are taken at beta1 times the average plus (1 - beta1) times the iterate.
        beta2: Decay rate of the second moment.
        epsilon: Added to the square root of the second moment.
        weight_lr_power: A step's weight in the average is the largest learning rate so far, to this
            power.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("schedule_free_adamw")(3e-3)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    base = optax.chain(
        optax.scale_by_rms(beta2, epsilon, eps_in_sqrt=False, bias_correction=True),
        optax.add_decayed_weights(weight_decay, decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )

    def diagonal(state: Tree) -> Tree:
        moments = state.base_optimizer_state[0]
        return adam_diagonal(moments.nu, moments.count, beta2, epsilon)

    return with_diagonal(_averaged(base, learning_rate, beta1, weight_lr_power), diagonal)


def _averaged(
    base: optax.GradientTransformation, rate: Rate, beta1: float, weight_lr_power: float
) -> optax.GradientTransformation:
    return as_optimizer(
        optax.contrib.schedule_free(base, rate, beta1, weight_lr_power),
        eval_params=optax.contrib.schedule_free_eval_params,
    )
