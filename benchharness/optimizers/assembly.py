"""Builds the optimizer that the step uses: the selected one, inside clipping."""

import optax

from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.base import Optimizer, is_off, offering
from benchharness.trees import Tree


def assemble(
    choice: Choice, learning_rate: optax.ScalarOrSchedule, training: TrainingHparams, params: Tree
) -> Optimizer:
    """Called while tracing: the rate and the non-zero floats of the hparams may be tracers."""
    inner = offering(choice(learning_rate))
    if is_off(training.grad_clip):
        return inner
    clip = optax.clip_by_global_norm(training.grad_clip)

    def update(grads: Tree, state: optax.OptState, params: Tree = None, **extra: Tree) -> Tree:
        return inner.update(clip.update(grads, optax.EmptyState())[0], state, params, **extra)

    return offering(
        Optimizer(inner.init, update),
        eval_params=inner.eval_params,
        precondition=inner.precondition,
    )
