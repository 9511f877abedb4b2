"""One update, as a pure function of the state."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.mup.rules import optimizer_factors
from benchharness.optimizers.core.assembly import assemble
from benchharness.optimizers.core.factors import Factors
from benchharness.optimizers.core.protocol import Optimizer
from benchharness.params.paths import Tree, by_path
from benchharness.runtime import matmul
from benchharness.runtime.compiler import Keyed
from benchharness.training.options import TrainingMetrics
from benchharness.training.step import gradients
from benchharness.training.step.gradients import Gradient
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.objective import Objective
from benchharness.training.step.state import Average, LossScale, StepStatistics, TrainState
from benchharness.training.step.step_objective import StepObjective
from benchharness.training.workload.description import Workload
from benchharness.training.workload.traced_hparams import Floats


@dataclasses.dataclass(frozen=True)
class StepSpec(Keyed):
    """All that is compiled into the step. Trials with equal specs share one executable."""

    workload: Workload
    optimizer: Choice
    metrics: TrainingMetrics

    @functools.cached_property
    def factors(self) -> dict[str, Factors]:
        workload = self.workload
        return optimizer_factors(self.optimizer, workload.training, workload.scaling.ratios)

    def build_optimizer(self, floats: Floats, rate: Any, seed: Any = 0) -> Optimizer:
        """Behind a bridge it only clips, and the stepper does the rest."""
        training = Objective.of(self.workload, floats).training
        choice = self.optimizer.replace(**floats["optimizer"])
        key = functools.partial(key_for, Purpose.OPTIMIZER, seed)
        return assemble(choice, rate, training, self.workload.roles, key, self.factors)


def fresh_state(
    spec: StepSpec,
    params: Tree,
    model_state: Tree,
    floats: Floats,
    rate: jax.Array,
    seed: jax.Array,
) -> TrainState:
    training = spec.workload.training
    zero, unknown = jnp.int32(0), jnp.float32(jnp.nan)
    norms = _layer_norms(spec.metrics, params, params, params)
    scale = LossScale(jnp.float32(gradients.INITIAL_LOSS_SCALE), zero)
    return TrainState(
        step=zero,
        params=params,
        model_state=model_state,
        optimizer_state=spec.build_optimizer(floats, rate, seed).init(params),
        average=None if training.ema_decay is None else Average(params, model_state),
        loss_scale=scale if training.model_dtype == "float16" else None,
        tally=StepStatistics(
            jnp.float32(0), zero, unknown, unknown, optax.tree.full_like(norms, jnp.nan)
        ),
        diverged=jnp.bool(False),
    )


def train_step(
    spec: StepSpec,
    state: TrainState,
    stored: Batch,
    rate: jax.Array,
    seed: jax.Array,
    floats: Floats,
) -> TrainState:
    """`stored` has the step's batches along its first axis. A non-finite step freezes the state."""
    objective = StepObjective(Objective.of(spec.workload, floats), state, stored, seed)
    gradient = objective.step_gradient()
    with matmul.computing_in(spec.workload.training.matmul_precision):
        updates, optimizer_state = spec.build_optimizer(floats, rate, seed).update(
            gradient.grads, state.optimizer_state, state.params, **objective.extra_args(gradient)
        )
    _check_state_fits(state.optimizer_state, optimizer_state, spec.optimizer.name)
    params = optax.apply_updates(state.params, updates)
    return after_update(spec, state, gradient, updates, params, optimizer_state, rate, floats)


def after_update(
    spec: StepSpec,
    state: TrainState,
    gradient: Gradient,
    updates: Tree,
    params: Tree,
    optimizer_state: Tree,
    rate: jax.Array,
    floats: Floats,
) -> TrainState:
    """The next state: with the new parameters, their average, and the step's statistics."""
    cost, grads, model_state = gradient
    grad_norm = optax.tree.norm(grads)
    count = state.tally.num_costs + 1
    mean_cost = state.tally.mean_cost + (cost - state.tally.mean_cost) / count
    training = Objective.of(spec.workload, floats).training
    stepped = dataclasses.replace(
        state,
        params=params,
        model_state=model_state,
        optimizer_state=optimizer_state,
        average=_averaged(state, Average(params, model_state), training),
        tally=StepStatistics(
            mean_cost, count, rate, grad_norm, _layer_norms(spec.metrics, grads, updates, params)
        ),
    )

    finite = jnp.isfinite(cost) & jnp.isfinite(grad_norm) & ~state.diverged
    new = jax.tree.map(
        lambda after, before: jnp.where(finite, after, before).astype(before.dtype), stepped, state
    )
    diverged = ~finite
    if state.loss_scale is not None:  # An overflow only skips the step, while the scale can fall.
        diverged = state.diverged | (diverged & (state.loss_scale.scale <= 1))
        new = dataclasses.replace(new, loss_scale=gradients.adjusted(state.loss_scale, finite))
    return dataclasses.replace(new, step=state.step + ~diverged, diverged=diverged)


def step_gradient(
    workload: Workload, state: TrainState, stored: Batch, seed: jax.Array, floats: Floats
) -> Gradient:
    return StepObjective(Objective.of(workload, floats), state, stored, seed).step_gradient()


def _averaged(state: TrainState, current: Average, training: TrainingHparams) -> Average | None:
    if training.ema_decay is None:
        return None
    decay: Any = training.ema_decay
    if training.ema_warmup:
        decay = jnp.minimum(decay, (1 + state.step) / (10 + state.step))

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        return old + (1 - decay) * (new - old) if jnp.issubdtype(old.dtype, jnp.inexact) else new

    return jax.tree.map(blend, state.average, current)


def _layer_norms(metrics: TrainingMetrics, grads: Tree, updates: Tree, params: Tree) -> Tree:
    trees = {
        "grad_norm": (metrics.enable_gradient_norms, grads),
        "update_norm": (metrics.enable_update_norms, updates),
        "param_norm": (metrics.enable_param_norms, params),
    }
    return {name: jax.tree.map(optax.tree.norm, tree) for name, (on, tree) in trees.items() if on}


def _check_state_fits(before: Tree, after: Tree, optimizer: str) -> None:
    def outline(tree: Tree) -> Any:
        return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

    if outline(before) != outline(after):
        raise InputError(
            f"the optimizer {optimizer} changes the structure or shapes of its state in an update. "
            f"(benchharness check --optimizer={optimizer})"
        )
    for (path, old), new in zip(by_path(before).items(), jax.tree.leaves(after), strict=True):
        is_integer = jnp.issubdtype(old.dtype, jnp.integer) or old.dtype == bool
        if is_integer and jnp.issubdtype(jnp.result_type(new), jnp.inexact):
            raise InputError(
                f"the optimizer {optimizer} starts {path} of its state as {old.dtype} and updates "
                "it to a float, which would lose its fraction. Start it as a float: 0.0, not 0."
            )
