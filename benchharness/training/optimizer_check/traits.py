"""What kind of optimizer one is, measured on a small matrix with noise for a gradient.

Nothing here goes by a registered name, so an algorithm has the same traits however it was written.
"""

import contextlib
import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.core.assembly import assemble
from benchharness.optimizers.core.extra_args import extra_args
from benchharness.params.names import roles_from_names
from benchharness.params.paths import Tree, by_path
from benchharness.runtime import compiler
from benchharness.training.optimizer_check.effects import with_values
from benchharness.training.optimizer_check.step_sizes import (
    DECAY,
    RATE,
    STEPS,
    Traits,
    layer_and_gradients,
    step_and_shrinkage,
)
from benchharness.training.workload.traced_hparams import follows_run_length


def traits_of(optimizer: Choice, decay_name: str | None) -> Traits:
    """`decay_name` is the hparam of its weight decay, if it has one."""
    return compiler.cached(_measure, _Subject(optimizer, decay_name))


def group_options(optimizer: Choice) -> dict[str, Any]:
    """Builds a PyTorch class, and gives what it keeps in the groups of `only_roles`."""
    return _Torch(optimizer).group_options()


def takes_decay_mask(optimizer: Choice) -> bool:
    """For an optax optimizer. Without a mask, it could spare tensors only as a second copy."""
    return "decay_mask" in inspect.signature(optimizer.component.adapted.build).parameters


@dataclasses.dataclass(frozen=True)
class _Subject(compiler.Keyed):
    optimizer: Choice
    decay_name: str | None


def _measure(subject: _Subject) -> Traits:
    optimizer, name = subject.optimizer, subject.decay_name
    runner = (_Torch if optimizer.component.bridge else _Optax)(optimizer)
    step = shrinkage = None
    # One that needs the real model is searched as if it found its own step size.
    with contextlib.suppress(InputError):
        step, shrinkage = step_and_shrinkage(runner.path, name)
    return Traits(step, shrinkage, runner.is_schedule_free, runner.takes_mask(name))


class _Runner:
    def __init__(self, optimizer: Choice) -> None:
        self._optimizer = optimizer
        self._params, self._noise = ({"layer": each} for each in layer_and_gradients())
        self._roles = roles_from_names(self._params)
        self.is_schedule_free = False


class _Optax(_Runner):
    def __init__(self, optimizer: Choice) -> None:
        super().__init__(optimizer)
        static = () if optimizer.component.traceable else (1,)
        self._steps = jax.jit(self._take_steps, static_argnums=static)

    def path(self, rate: float, hparams: dict[str, float]) -> np.ndarray:
        self._names = tuple(hparams)
        return np.asarray(self._steps(rate, tuple(hparams.values()), self._params, self._noise))

    def takes_mask(self, decay_name: str | None) -> bool:
        is_covered = decay_name == "weight_decay" or self._optimizer.component.adapted.masks_decay
        return is_covered and takes_decay_mask(self._optimizer)

    def _take_steps(self, rate: Any, values: tuple[Any, ...], params: Tree, noise: Tree) -> Tree:
        choice = self._optimizer.replace(**dict(zip(self._names, values, strict=True)))
        if follows_run_length(choice):  # Its warm-ups have then hardly begun.
            choice = choice.replace(num_steps=100 * STEPS)
        optimizer = assemble(choice, rate, TrainingHparams(), self._roles)

        def step(point: Tree, grads: Tree) -> Tree:
            params, state = point

            def objective(at: Tree) -> jax.Array:
                moved = optax.tree.sub(at, params)
                return 1 + optax.tree.vdot(grads, moved) + optax.tree.vdot(moved, moved) / 2

            extra = extra_args(jnp.float32(1), grads, objective)
            updates, new = optimizer.update(grads, state, params, **extra)
            params = optax.apply_updates(params, updates)
            return (params, optax.tree.cast_like(new, state)), params["layer"]["kernel"]

        state = jax.tree.map(jnp.asarray, optimizer.init(params))
        self.is_schedule_free = _holds(state, optax.contrib.ScheduleFreeState) or bool(
            optimizer.eval_params and not _holds(state, optax.LookaheadState)
        )
        try:
            return jax.lax.scan(step, (params, state), noise)[1]
        except (TypeError, ValueError) as error:  # The trial's own check names the cause.
            raise InputError(str(error)) from error


def _holds(state: Tree, kind: type) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


class _Torch(_Runner):
    def __init__(self, optimizer: Choice) -> None:
        super().__init__(optimizer)
        # Until its steps show more: one that needs the real model takes none here.
        self.is_schedule_free = hasattr(optimizer.component.function, "eval")

    def path(self, rate: float, hparams: dict[str, float]) -> np.ndarray:
        from benchharness.bridges.pytorch.standalone.driver import off_stage

        def kernel() -> np.ndarray:
            return np.array(optimizer.tensors()["/layer/kernel"][0])

        with off_stage():
            optimizer, kernels = self._build(rate, hparams, TrainingHparams()), []
            for number in range(STEPS):
                gradient = 1.0, {path: [g[number]] for path, g in by_path(self._noise).items()}
                optimizer.step(number, rate, lambda _, gradient=gradient: gradient)
                kernels.append(kernel())
            with optimizer.evaluating(STEPS):
                has_moved = bool((kernel() != kernels[-1]).any())
                self.is_schedule_free = optimizer.driver.is_schedule_free(has_moved)
        return np.stack(kernels)

    def group_options(self) -> dict[str, Any]:
        from benchharness.bridges.pytorch.standalone.driver import off_stage

        with off_stage():
            [own, *_] = self._build(RATE, {}, TrainingHparams()).driver.optimizers
        return dict(own.param_groups[0])

    def takes_mask(self, decay_name: str | None) -> bool:
        if decay_name not in ("weight_decay", "group_hparams.weight_decay"):
            return False
        try:
            self._build(
                RATE, {decay_name: DECAY}, TrainingHparams(weight_decay_exclude=("role:bias",))
            )
        except InputError:
            return False
        return True

    def _build(self, rate: float, hparams: dict[str, float], training: TrainingHparams) -> Any:
        from benchharness.bridges.pytorch.optimizer import TorchOptimizer

        tensors = {path: [tensor] for path, tensor in by_path(self._params).items()}
        choice = with_values(self._optimizer, hparams)
        return TorchOptimizer(choice, training, self._roles, tensors, rate)
