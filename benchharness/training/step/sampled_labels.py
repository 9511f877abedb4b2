"""The gradient against labels drawn from the model's own predictions.

Its square times the number of labels estimates the Gauss-Newton diagonal (Liu et al. 2023).
"""

import jax
import jax.numpy as jnp
import optax

from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError
from benchharness.params.paths import Tree
from benchharness.training.step.gradients import Gradient
from benchharness.training.step.objective import Objective
from benchharness.training.step.state import TrainState
from benchharness.training.step.step_objective import StepObjective
from benchharness.training.workload.description import Workload
from benchharness.training.workload.traced_hparams import Floats

_SOFTMAX_LOSSES = ("cross_entropy", "token_cross_entropy")


def check_has_labels(workload: Workload) -> None:
    if workload.loss.name not in _SOFTMAX_LOSSES:
        raise InputError(
            f"opt_hparams.calls asks for sampled_labels, which needs the loss "
            f"{' or '.join(_SOFTMAX_LOSSES)}, not {workload.loss.name}."
        )


def sampled_gradient(
    workload: Workload, state: TrainState, stored: Batch, seed: jax.Array, floats: Floats
) -> Gradient:
    objective = _SampledObjective.of(workload, floats)
    return StepObjective(objective, state, stored, seed).gradient(state.params)


class _SampledObjective(Objective):
    def __call__(
        self, params: Tree, model_state: Tree, batch: Batch, step: Tree, key: jax.Array
    ) -> tuple[jax.Array, Tree]:
        # In place of the targets, so that each slice of the positions gets draws of its own.
        draws = jax.random.uniform(jax.random.fold_in(key, 1), batch["targets"].shape)
        values, model_state = self.workload.network.map_outputs(
            _sampled_losses, params, model_state, batch | {"targets": draws}, step, key
        )
        return self._mean(values, batch["weights"]), model_state


def _sampled_losses(logits: jax.Array, draws: jax.Array) -> jax.Array:
    draws = draws.reshape(*logits.shape[:-1], -1)[..., :1]  # Targets may be probabilities.
    labels = (jnp.cumsum(jax.nn.softmax(logits), axis=-1)[..., :-1] < draws).sum(-1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
