"""The objective on one step's batches and dropout keys, as a function of the parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from benchharness.datasets.core.splits import Batch
from benchharness.models.parts.dot_product import unfused
from benchharness.optimizers.core.extra_args import ExtraArgs, extra_args, refusing
from benchharness.optimizers.core.protocol import is_off
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.patterns import matching
from benchharness.training.step import batches, gradients
from benchharness.training.step.gradients import Gradient
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.objective import Objective
from benchharness.training.step.state import TrainState

_Cost = Callable[[Tree], tuple[jax.Array, Tree]]


@dataclasses.dataclass(frozen=True)
class StepObjective:
    """`stored` has the step's batches along its first axis."""

    objective: Objective
    state: TrainState
    stored: Batch
    seed: jax.Array

    def step_gradient(self) -> Gradient:
        """The gradient that the optimizer is given."""
        params, rho = self.state.params, self.objective.training.sam_rho
        if is_off(rho):
            return self.gradient(params)
        return gradients.sharpness_aware(self.gradient, params, rho)

    def gradient(self, params: Tree) -> Gradient:
        def of_part(params: Tree, model_state: Tree, part: Any) -> tuple[Gradient, jax.Array]:
            cost, batch = self._on_part(model_state, part)
            gradient = gradients.differentiate(cost, params, self.state.loss_scale)
            grads = self.objective.workload.layout.constrain(gradient.grads)
            return gradient._replace(grads=grads), batch["weights"].sum()

        return self._accumulate(of_part, params)

    def value(self, params: Tree) -> jax.Array:
        """An optimizer may differentiate it twice."""
        is_accumulated = self.objective.training.batches_per_step > 1

        def of_part(_: Tree, model_state: Tree, part: Any) -> tuple[Gradient, jax.Array]:
            cost, batch = self._on_part(model_state, part)
            # Differentiating it then holds the activations of one batch at a time.
            value, model_state = (jax.checkpoint(cost) if is_accumulated else cost)(params)
            return Gradient(value, (), model_state), batch["weights"].sum()

        with unfused():
            return self._accumulate(of_part, ()).cost

    def extra_args(self, here: Gradient) -> ExtraArgs:
        extra = extra_args(here.cost, here.grads, self.value, lambda at: self.gradient(at).grads)
        if not is_off(self.objective.training.sam_rho):
            reason = "sam_rho, whose gradient belongs to another point. Set sam_rho to 0."
            extra = refusing(extra, ("value_fn", "grad_fn"), reason)
        if self.state.loss_scale is not None:
            reason = "float16, whose gradients need loss scaling. Set model_dtype to bfloat16."
            extra = refusing(extra, ("value_fn", "obj_fn", "grad_fn"), reason)
        return extra

    def _accumulate(self, of_part: Callable[..., Any], params: Tree) -> Gradient:
        num_parts = self.objective.training.batches_per_step
        unroll = self.objective.workload.loops_are_slow
        return gradients.accumulate(of_part, params, self.state.model_state, num_parts, unroll)

    def _on_part(self, model_state: Tree, part: Any) -> tuple[_Cost, Batch]:
        workload, step = self.objective.workload, self.state.step
        frozen = matching(self.objective.training.frozen_params, workload.roles, "frozen_params")
        own = jax.tree.map(lambda array: array[part], self.stored)
        batch = batches.augmented(workload, own, self.seed, step, part)
        key = key_for(Purpose.DROPOUT, self.seed, step, part)

        def unless_frozen(path: str, tensor: jax.Array) -> jax.Array:
            """A frozen tensor has no gradient, so neither SAM nor `grad_norm` sees it."""
            return jax.lax.stop_gradient(tensor) if path in frozen else tensor

        def cost(params: Tree) -> tuple[jax.Array, Tree]:
            params = map_with_path(unless_frozen, params)
            return self.objective(params, model_state, batch, step, key)

        return cost, batch
