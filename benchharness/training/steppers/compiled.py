"""Runs the step of an optax optimizer as one compiled program."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError
from benchharness.optimizers.core.assembly import parameter_groups
from benchharness.optimizers.core.extra_args import ExtraPasses
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.training.initial_state import state_template
from benchharness.training.setup import TrialSetup
from benchharness.training.step.rates import BLOCK
from benchharness.training.step.state import TrainState, shardings_of
from benchharness.training.step.update import StepSpec, train_step
from benchharness.training.steppers.feed import Feed, data_shapes, stored_batches
from benchharness.training.steppers.probe import probe
from benchharness.training.steppers.protocol import Stepper
from benchharness.training.workload.description import Workload
from benchharness.training.workload.traced_hparams import Floats


class StepArguments(NamedTuple):
    seed: Any
    floats: Floats
    rates: Any


class CompiledStepper(Stepper):
    """A trial keeps one of three loop forms, so its result never depends on where chunks end.

    Data on the device is looped over in compiled code, or from Python where that is faster.
    Streamed data is always looped over from Python.
    """

    _optimizer_state: Tree = None

    def check(self) -> None:
        program, arguments = _program(self.setup)
        program.check(*arguments)
        _check_suits_trial(self.setup)
        _check_follows_schedule(self.setup)

    def compile(self) -> Any:
        self._executable = compile_step(self.setup)
        self._feed, self._block = Feed(self.setup), 0
        self._arguments = devices.place(
            StepArguments(self.setup.seed, self.setup.floats, self._feed.rates(0))
        )
        return self._executable

    def advance(self, state: TrainState, step: int, count: int) -> TrainState:
        assert self._feed
        if step // BLOCK != self._block:
            self._block = step // BLOCK
            self._arguments = self._arguments._replace(rates=devices.place(self._feed.rates(step)))
        stop = min(step + count, (self._block + 1) * BLOCK)
        if _loops_on_device(self.setup.workload):
            state = self._executable(state, self._feed.data(step), self._arguments, np.int32(stop))
        else:
            for number in range(step, stop):
                is_idle = state.step.is_ready  # type: ignore[attr-defined]
                data = self._feed.data(number, is_idle=is_idle)
                state = self._executable(state, data, self._arguments)
        self._optimizer_state = state.optimizer_state
        return state

    def start(self, state: TrainState, saved: Mapping[str, np.ndarray]) -> None:
        self._optimizer_state = state.optimizer_state

    def passes_per_step(self) -> dict[str, float | None]:
        """A pass covers all of the step's batches."""
        config = self.setup.config
        passes = dict.fromkeys(("forward", "backward"), 2.0 if config.training.sam_rho else 1.0)
        if config.optimizer.component.is_built_in or not self.setup.num_steps:
            return {**passes}
        own = probe(self.setup).passes
        nodes = jax.tree.leaves(self._optimizer_state, lambda node: isinstance(node, ExtraPasses))
        counters = jax.device_get([node for node in nodes if isinstance(node, ExtraPasses)])
        if own["varying"] and not counters:
            return super().passes_per_step()
        for kind in passes:
            counted = (int(getattr(one, kind)) / max(int(one.steps), 1) for one in counters)
            passes[kind] += own[kind] + sum(counted)
        return {**passes}

    def eval_params(self, state: TrainState) -> Tree | None:
        return self._eval_params(state, self.setup.floats) if self._eval_params else None

    @property
    def has_eval_params(self) -> bool:
        return self._eval_params is not None

    @functools.cached_property
    def _eval_params(self) -> compiler.Program | None:
        spec, options = self.setup.step_spec, self.setup.workload.compiler_options
        if spec.build_optimizer(self.setup.floats, 1.0).eval_params is None:
            return None
        return compiler.Program(_eval_params, spec, like_params=True, compiler_options=options)


def compile_step(setup: TrialSetup) -> Any:
    """Needs only shapes, so the devices may be absent ones."""
    program, arguments = _program(setup)
    return program.compile(*arguments)


def argument_shapes(setup: TrialSetup) -> StepArguments:
    arguments = StepArguments(setup.seed, setup.floats, np.zeros(BLOCK, np.float32))
    return compiler.abstract(arguments, devices.replicated())


def _program(setup: TrialSetup) -> tuple[compiler.Program, list[Tree]]:
    """The trial's loop or single step, and the shapes of its arguments."""
    workload, template = setup.workload, state_template(setup)
    arguments = [template, data_shapes(workload), argument_shapes(setup)]
    loops = _loops_on_device(workload)
    program = compiler.Program(
        take_steps if loops else _step,
        setup.step_spec,
        donate_argnums=0,
        out_shardings=shardings_of(template),
        compiler_options=workload.compiler_options,
    )
    return program, [*arguments, np.int32(0)] if loops else arguments


def _loops_on_device(workload: Workload) -> bool:
    is_slow = workload.loops_are_slow or devices.loops_wait_for_host()
    return bool(workload.train_split.training_arrays) and not is_slow


def take_steps(
    spec: StepSpec, state: TrainState, arrays: Batch, arguments: StepArguments, stop: jax.Array
) -> TrainState:
    """Where a loop would wait for the host, it takes at most one, and must be called again."""

    def goes_on(state: TrainState) -> jax.Array:
        return (state.step < stop) & ~state.diverged

    def step(state: TrainState) -> TrainState:
        return _step(spec, state, arrays, arguments)

    if devices.loops_wait_for_host():
        return optax.tree.where(goes_on(state), step(state), state)
    return jax.lax.while_loop(goes_on, step, state)


def _step(spec: StepSpec, state: TrainState, data: Batch, arguments: StepArguments) -> TrainState:
    data = stored_batches(spec.workload, data, arguments.seed, state.step)
    rate = arguments.rates[state.step % BLOCK]
    return train_step(spec, state, data, rate, arguments.seed, arguments.floats)


def _eval_params(spec: StepSpec, state: TrainState, floats: Floats) -> Tree:
    optimizer: Any = spec.build_optimizer(floats, state.tally.learning_rate)
    return optimizer.eval_params(state.optimizer_state, state.params)


def _check_suits_trial(setup: TrialSetup) -> None:
    optimizer = setup.config.optimizer
    if check := optimizer.component.adapted.check:
        by_decay = not optimizer.component.adapted.masks_decay
        groups = parameter_groups(optimizer, setup.config.training, setup.workload.roles, by_decay)
        check(optimizer.hparams, setup.rates.sample(setup.num_steps), len(groups))


def _check_follows_schedule(setup: TrialSetup) -> None:
    optimizer = setup.config.optimizer
    if optimizer.component.is_built_in or setup.rates.is_constant():
        return
    if not probe(setup).reads_rate:
        raise InputError(
            f"the update of the optimizer {optimizer.name} does not depend on learning_rate, so "
            f"the schedule {setup.config.schedule.name} would have no effect. Use the rate in "
            "`update`, without optax.inject_hyperparams, which keeps the first; or a constant rate."
        )
