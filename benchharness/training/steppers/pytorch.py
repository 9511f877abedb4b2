"""Steps through the PyTorch bridge: JAX computes the gradient, and the class applies it."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchharness.bridges.pytorch.layout import Tensors, from_torch_layout, to_torch_layout
from benchharness.bridges.pytorch.optimizer import TorchOptimizer
from benchharness.bridges.pytorch.saving import PREFIX
from benchharness.bridges.pytorch.standalone.failures import is_numerical
from benchharness.errors import InputError, suggestion
from benchharness.models.pretrained.llama import hugging_face_name
from benchharness.models.text.llama import Llama
from benchharness.optimizers.core.modifiers import modified_update, modifiers_in_use
from benchharness.optimizers.core.protocol import is_off
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.params.patterns import first_matches
from benchharness.runtime import compiler, devices
from benchharness.training.initial_state import state_template
from benchharness.training.setup import TrialSetup
from benchharness.training.step.gradients import Gradient
from benchharness.training.step.rates import BLOCK
from benchharness.training.step.sampled_labels import check_has_labels, sampled_gradient
from benchharness.training.step.state import TrainState
from benchharness.training.step.update import StepSpec, after_update, step_gradient
from benchharness.training.steppers.feed import Feed, data_shapes, stored_batches
from benchharness.training.steppers.protocol import Stepper, diverged_by
from benchharness.training.workload.description import Workload

_COUNTS = PREFIX + "steps_and_gradients"


class TorchStepper(Stepper):
    """After each step, PyTorch's parameters and those of the state are equal."""

    def __init__(self, setup: TrialSetup) -> None:
        super().__init__(setup)
        workload, spec = setup.workload, setup.step_spec
        program = functools.partial(compiler.Program, compiler_options=workload.compiler_options)
        flatten = setup.config.optimizer.hparams["flatten_kernels"]
        self._gradient = program(_gradient, spec, flatten, False)
        calls = setup.config.optimizer.hparams["calls"] or ()
        samples = any(call.gradient == "sampled_labels" for call in calls)
        self._sampled = program(_gradient, spec, flatten, True) if samples else None
        self._to_torch = program(_to_torch, workload, flatten)
        self._from_torch = program(_from_torch, workload)
        self._is_modified = bool(modifiers_in_use(setup.config.training))
        self._finish = program(_finish, spec, donate_argnums=0)
        self._rename = hugging_face_name if isinstance(workload.network.module, Llama) else None
        self._counts = np.zeros(2, np.int64)
        self._untimed = 0.0

    def check(self) -> None:
        setup, name = self.setup, self.setup.config.optimizer.name
        if jax.process_count() > 1:
            raise InputError(f"{name} is a PyTorch optimizer, and runs in one process only.")
        self._gradient.check(*self._gradient_arguments())
        if self._sampled:
            check_has_labels(setup.workload)
        optimizer = self._on_ones()
        driver = optimizer.driver
        if driver.has_eval and self._is_modified:
            raise InputError(
                f"{modifiers_in_use(setup.config.training)[0]} cannot be used with {name}, which "
                "is evaluated at other parameters than it trains."
            )
        if not (driver.has_rate or setup.rates.is_constant()):
            raise InputError(
                f"the optimizer {name} has no `lr` in its groups, so the schedule "
                f"{setup.config.schedule.name} would have no effect. Use a constant rate."
            )
        if not driver.took_rate:
            warnings.warn(
                f"the optimizer {name} takes no `lr`, so lr_hparams.base_lr does not set its rate."
            )
        for key in driver.recipe.undeclared:
            warnings.warn(
                f"the optimizer {name} does not declare opt_hparams.{key}. Its **kwargs takes it, "
                f"and may ignore it.{suggestion(key, driver.recipe.hparams.keys() - {key})}"
            )
        optimizer.vet()

    def former_fault(self) -> str | None:
        optimizer = self._on_ones()
        if optimizer.driver.recipe.takes != "params" and self._rename:
            return "its optimizer goes by names, and was not given those that Hugging Face's has"
        if optimizer.keeps_state_on_params():
            return "the state that its optimizer keeps on the parameters was not saved"
        return None

    def compile(self) -> Any:
        self._compute = self._gradient.compile(*self._gradient_arguments())
        if self._sampled:
            self._compute_sampled = self._sampled.compile(*self._gradient_arguments())
        self._feed = Feed(self.setup)
        self._seed, self._floats = devices.place((self.setup.seed, self.setup.floats))
        return self._compute

    def start(self, state: TrainState, saved: Mapping[str, np.ndarray]) -> None:
        tensors = self._to_torch(state.params)
        self._optimizer = self._build(tensors)
        if saved:
            self._optimizer.restore(saved)
            self._optimizer.set_tensors(tensors)  # Building it may have changed them.
            self._counts = saved[_COUNTS].copy()
        template, *_, floats = arguments = self._gradient_arguments()
        gradient, *_ = self._shapes(self._gradient, *arguments)
        trained = self._optimizer.tensors()
        self._join = self._from_torch.compile(state.params, trained)
        self._apply = self._finish.compile(template, gradient, trained, np.float32(0), floats)

    def advance(self, state: TrainState, step: int, count: int) -> TrainState:
        assert self._feed
        for number in range(step, step + count):
            data, rate = self._feed.data(number), self._feed.rates(number)[number % BLOCK]
            gradient, grads, (is_finite, labels) = self._compute(
                state, data, self._seed, self._floats
            )
            self._counts += 1
            if is_finite:
                at = functools.partial(self._gradient_of_kind, (gradient.cost, grads), state, data)
                try:
                    self._optimizer.step(number, float(rate), at, float(labels))
                except InputError as error:
                    if not is_numerical(error.__cause__):
                        raise
                    return diverged_by(error, state)
            state = self._apply(state, gradient, self._optimizer.tensors(), rate, self._floats)
            jax.block_until_ready(state.params)  # PyTorch is about to overwrite what this reads.
            if self._is_modified:
                self._optimizer.set_tensors(self._to_torch(state.params))
            if not is_finite and state.diverged:
                break
        if step == 0:  # Find out now, not at the first resume, if the state cannot be saved.
            began = time.perf_counter()
            self._build(self._optimizer.tensors()).restore(self._optimizer.to_arrays())
            self._untimed = time.perf_counter() - began
        return state

    def compile_seconds(self) -> float:
        seconds, self._untimed = self._untimed, 0.0
        return seconds

    def own_arrays(self) -> dict[str, np.ndarray]:
        return self._optimizer.to_arrays() | {_COUNTS: self._counts}

    def eval_params(self, state: TrainState) -> Tree | None:
        with self._optimizer.evaluating(int(state.step)) as has_own:
            return self._params(state) if has_own else None

    def passes_per_step(self) -> dict[str, float | None]:
        steps, gradients = self._counts.tolist()
        passes_per_gradient = 1 if is_off(self.setup.config.training.sam_rho) else 2
        passes = gradients / max(steps, 1) * passes_per_gradient
        return {"forward": passes, "backward": passes}

    def _params(self, state: TrainState) -> Tree:
        # Waits, since PyTorch is about to overwrite the memory that this reads.
        return jax.block_until_ready(self._join(state.params, self._optimizer.tensors()))

    def _gradient_of_kind(
        self, known: tuple[jax.Array, Tensors], state: TrainState, data: Tree, kind: str
    ) -> tuple[jax.Array, Tensors]:
        if kind == "same":
            return known
        compute = self._compute_sampled if kind == "sampled_labels" else self._compute
        moved = dataclasses.replace(state, params=self._params(state))
        gradient, grads, _ = compute(moved, data, self._seed, self._floats)
        self._counts[1] += 1
        return gradient.cost, grads

    def _build(self, tensors: Tensors) -> TorchOptimizer:
        setup, config = self.setup, self.setup.config
        roles, rate = setup.workload.roles, float(setup.rates.typical())
        more = setup.step_spec.factors, self._rename
        return TorchOptimizer(config.optimizer, config.training, roles, tensors, rate, *more)

    def _on_ones(self) -> TorchOptimizer:
        shapes = self._shapes(self._to_torch, state_template(self.setup).params)
        return self._build(jax.tree.map(lambda w: np.ones(w.shape, w.dtype), shapes))

    def _gradient_arguments(self) -> list[Tree]:
        fixed = compiler.abstract((self.setup.seed, self.setup.floats), devices.replicated())
        return [state_template(self.setup), data_shapes(self.setup.workload), *fixed]

    def _shapes(self, program: compiler.Program, *arguments: Tree) -> Tree:
        return compiler.abstract(program.check(*arguments), devices.replicated())


def _gradient(
    spec: StepSpec,
    flatten: bool,
    samples_labels: bool,
    state: TrainState,
    data: Tree,
    seed: jax.Array,
    floats: Tree,
) -> tuple[Gradient, Tensors, tuple[jax.Array, jax.Array]]:
    """The gradient; the same, clipped and in PyTorch's layout; if it is finite, and its labels."""
    stored = stored_batches(spec.workload, data, seed, state.step)
    differentiate = sampled_gradient if samples_labels else step_gradient
    gradient = differentiate(spec.workload, state, stored, seed, floats)
    clip = spec.build_optimizer(floats, 1.0)
    clipped, _ = clip.update(gradient.grads, state.optimizer_state, state.params)
    is_finite = jnp.isfinite(gradient.cost) & jnp.isfinite(optax.tree.norm(gradient.grads))
    labels = _num_labels(spec.workload, stored)
    return gradient, _to_torch(spec.workload, flatten, clipped), (is_finite, labels)


def _num_labels(workload: Workload, stored: Tree) -> jax.Array:
    joined = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), stored)
    return workload.prepare(joined)["weights"].sum()


def _finish(
    spec: StepSpec, state: TrainState, gradient: Gradient, new: Tensors, rate: Tree, floats: Tree
) -> TrainState:
    params = _from_torch(spec.workload, state.params, new)
    updates = optax.tree.sub(params, state.params)
    if modifiers_in_use(spec.workload.training):
        updates = _modified(spec.workload, state.params, gradient.grads, updates, rate)
        params = optax.apply_updates(state.params, updates)
    return after_update(spec, state, gradient, updates, params, state.optimizer_state, rate, floats)


def _modified(workload: Workload, params: Tree, grads: Tree, updates: Tree, rate: Tree) -> Tree:
    """With `cautious` or `hyperball`, each tensor at its own rate."""
    training, roles = workload.training, workload.roles
    multipliers = first_matches(training.lr_multipliers, roles, "lr_multipliers")
    arguments = training, roles, params, grads, updates, optax.tree.zeros_like(updates)
    by_factor = {
        factor: by_path(modified_update(*arguments, factor * rate))
        for factor in {1.0, *multipliers.values()}
    }
    return map_with_path(lambda path, _: by_factor[multipliers.get(path, 1.0)][path], updates)


def _to_torch(workload: Workload, flatten: bool, tree: Tree) -> Tensors:
    return to_torch_layout(workload.roles, flatten, tree)


def _from_torch(workload: Workload, like: Tree, tensors: Tensors) -> Tree:
    return from_torch_layout(workload.roles, like, tensors)
