"""The gradient of one step's objective: loss scaling, accumulation and SAM."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchharness.datasets.core.splits import Batch
from benchharness.models.parts.dot_product import unfused
from benchharness.optimizers.core.extra_args import ExtraArgs, extra_args, refusing
from benchharness.optimizers.core.protocol import is_off
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.patterns import matching
from benchharness.training.step import batches
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.objective import Objective
from benchharness.training.step.state import LossScale, TrainState

INITIAL_LOSS_SCALE = 2.0**15
_MAX_LOSS_SCALE = 2.0**24
_STEPS_TO_DOUBLE_SCALE = 2000
_Cost = Callable[[Tree], tuple[jax.Array, Tree]]


class Gradient(NamedTuple):
    cost: jax.Array
    grads: Tree
    model_state: Tree


def differentiate(
    objective: Callable[[Tree], tuple[jax.Array, Tree]], params: Tree, loss_scale: LossScale | None
) -> Gradient:
    """With a loss scale, small gradients survive float16 on their way back."""
    cost, backward, model_state = jax.vjp(objective, params, has_aux=True)
    if loss_scale is None:
        return Gradient(cost, backward(jnp.ones_like(cost))[0], model_state)
    grads = optax.tree.scale(1 / loss_scale.scale, backward(loss_scale.scale)[0])
    return Gradient(cost, grads, model_state)


def adjusted(loss_scale: LossScale, finite: jax.Array) -> LossScale:
    """Halves the scale after an overflow, and doubles it after a long run without one."""
    finite_steps = jnp.where(finite, loss_scale.finite_steps + 1, 0)
    grow = finite_steps == _STEPS_TO_DOUBLE_SCALE
    factor = jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
    scale = jnp.clip(loss_scale.scale * factor, 1, _MAX_LOSS_SCALE)
    return LossScale(scale, jnp.where(grow, 0, finite_steps))


def accumulate(
    of_part: Callable[[Tree, Tree, Tree], tuple[Gradient, jax.Array]],
    params: Tree,
    model_state: Tree,
    num_parts: int,
    unroll: bool,
) -> Gradient:
    """The mean of the parts' gradients by their weights, which equals that of one large batch."""
    if num_parts == 1:
        return of_part(params, model_state, 0)[0]

    def add(carry: Tree, part: jax.Array) -> tuple[Tree, jax.Array]:
        sums, model_state = carry
        gradient, weight = of_part(params, model_state, part)
        sums = optax.tree.add_scale(sums, weight, (gradient.cost, gradient.grads))
        return (sums, gradient.model_state), weight

    zeros = jnp.zeros(()), optax.tree.zeros_like(params)
    (sums, model_state), weights = jax.lax.scan(
        add, (zeros, model_state), jnp.arange(num_parts), unroll=unroll
    )
    cost, grads = optax.tree.scale(1 / jnp.where(weights.sum() > 0, weights.sum(), 1), sums)
    return Gradient(cost, grads, model_state)


def sharpness_aware(at: Callable[[Tree], Gradient], params: Tree, rho: float) -> Gradient:
    """The gradient a distance `rho` uphill (Foret et al. 2021), with the cost and state of here."""
    here = at(params)
    length = rho / jnp.maximum(optax.tree.norm(here.grads), 1e-12)
    return here._replace(grads=at(optax.tree.add_scale(params, length, here.grads)).grads)


@dataclasses.dataclass(frozen=True)
class StepObjective:
    """A function of the parameters alone. `stored` has the step's batches along its first axis."""

    objective: Objective
    state: TrainState
    stored: Batch
    seed: jax.Array

    def step_gradient(self) -> Gradient:
        """The gradient that the optimizer is given."""
        params, rho = self.state.params, self.objective.training.sam_rho
        if is_off(rho):
            return self.gradient(params)
        return sharpness_aware(self.gradient, params, rho)

    def gradient(self, params: Tree) -> Gradient:
        def of_part(params: Tree, model_state: Tree, part: Any) -> tuple[Gradient, jax.Array]:
            cost, batch = self._on_part(model_state, part)
            gradient = differentiate(cost, params, self.state.loss_scale)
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
        return accumulate(of_part, params, self.state.model_state, num_parts, unroll)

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
