"""What training minimizes. Initializers and curvature use the same definition."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError, describe_failure
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.losses import dense_targets, weighted_sum
from benchharness.optimizers.core.protocol import is_off
from benchharness.params.paths import Tree, by_path
from benchharness.params.patterns import matching
from benchharness.training.workload.description import Workload
from benchharness.training.workload.traced_hparams import Floats


@dataclasses.dataclass(frozen=True)
class Objective:
    """In a compiled function, `training` holds tracers in place of its floats."""

    workload: Workload
    training: TrainingHparams

    @classmethod
    def of(cls, workload: Workload, floats: Floats) -> "Objective":
        return cls(workload, dataclasses.replace(workload.training, **floats["training"]))

    def __call__(
        self, params: Tree, model_state: Tree, batch: Batch, step: Tree, key: jax.Array
    ) -> tuple[jax.Array, Tree]:
        """Returns the objective in training mode, and the model's new state."""
        network, teacher = self.workload.network, self.workload.teacher
        if teacher or not self.workload.loss.component.is_built_in:
            # A user's loss may relate the positions, so it gets all the outputs at once.
            outputs, model_state = network.apply(params, model_state, batch["inputs"], step, key)
            return self.of_outputs(outputs, batch) + self.penalty(params), model_state
        values, model_state = network.map_outputs(
            self._losses, params, model_state, batch, step, key
        )
        return self._mean(values, batch["weights"]) + self.penalty(params), model_state

    def of_outputs(self, outputs: Tree, batch: Batch) -> jax.Array:
        """The weighted mean loss, against smoothed targets: the teacher's, if there is one."""
        teacher = self.workload.teacher
        targets = teacher.targets(batch["inputs"]) if teacher else batch["targets"]
        return self._mean(self._losses(outputs, targets), batch["weights"])

    def _losses(self, outputs: Tree, targets: Tree) -> jax.Array:
        with explaining_trees(f"the loss {self.workload.loss.name}", outputs, targets):
            return self.workload.loss(outputs, self.smoothed(outputs, targets))

    def _mean(self, values: jax.Array, weights: jax.Array) -> jax.Array:
        check_per_example(values, weights, f"the loss {self.workload.loss.name}")
        total_weight = weights.sum()
        return weighted_sum(values, weights) / jnp.where(total_weight > 0, total_weight, 1)

    def penalty(self, params: Tree) -> jax.Array | float:
        factor = self.training.l2_decay_factor
        if factor is None or is_off(factor):
            return 0.0
        roles, rank = self.workload.roles, self.training.l2_decay_rank_threshold
        decayed = matching(self.training.l2_decay_params, roles, "l2_decay_params") or {
            path for path, role in roles.items() if len(role.layer_shape) >= rank
        }
        squares = (jnp.sum(jnp.square(w)) for path, w in by_path(params).items() if path in decayed)
        return 0.5 * factor * sum(squares)

    def smoothed(self, outputs: Tree, targets: Tree) -> Tree:
        amount = self.training.label_smoothing
        if amount is None or is_off(amount):
            return targets
        if (kind := self.workload.dataset.spec.target_kind) == "values":
            raise InputError("label_smoothing needs labels, but this dataset has real values.")
        if not self.workload.has_aligned_targets:
            raise InputError(
                "label_smoothing needs one array of outputs with a label for each, but here they "
                "are dicts or sequences. Leave it out."
            )
        num_classes = 2 if kind == "binary" else outputs.shape[-1]
        return (1 - amount) * dense_targets(outputs, targets) + amount / num_classes


@contextlib.contextmanager
def explaining_trees(source: str, outputs: Tree, targets: Tree) -> Iterator[None]:
    """For a loss or metric that expects an array, or other keys, where it is given a dict."""
    try:
        yield
    except (AttributeError, TypeError, KeyError) as error:
        if not isinstance(outputs, Mapping | tuple) and not isinstance(targets, Mapping):
            raise
        shapes = jax.tree.map(jnp.shape, (outputs, targets))
        raise InputError(
            f"{source} cannot take the outputs {shapes[0]} with the targets {shapes[1]}. Choose "
            f"--loss and --metrics that suit them. It failed with {describe_failure(error)}"
        ) from error


def check_per_example(values: jax.Array, weights: jax.Array, source: str) -> None:
    if jnp.shape(values)[: weights.ndim] != weights.shape:
        raise InputError(
            f"{source} must give a value for each example, in a shape that starts with "
            f"{weights.shape}, not {jnp.shape(values)}. The harness takes the mean."
        )
