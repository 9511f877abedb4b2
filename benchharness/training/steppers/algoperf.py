"""Lets an AlgoPerf submission take each step, called as AlgoPerf's own runner calls it."""

import dataclasses
import functools
import json
import os
import time
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchharness.bridges.algoperf.hparams import check_applicable
from benchharness.bridges.algoperf.saving import StateCodec
from benchharness.bridges.pytorch.standalone.failures import is_numerical
from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError, blaming
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.runtime.compile_clock import CompileClock
from benchharness.training import initial_state
from benchharness.training.setup import TrialSetup
from benchharness.training.step import batches
from benchharness.training.step.gradients import Gradient
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.state import TrainState
from benchharness.training.step.update import StepSpec, after_update
from benchharness.training.steppers.algoperf_calls import Calls, Current, Times
from benchharness.training.steppers.feed import Feed, data_shapes, stored_batches
from benchharness.training.steppers.protocol import Stepper, diverged_by
from benchharness.training.workload.description import Workload
from benchharness.training.workload.traced_hparams import Floats

_RECORD = "/optimizer_state/json"
_DETERMINISTIC_FLAG = "--xla_gpu_deterministic_ops"


@dataclasses.dataclass
class _Record:
    """What the runner itself keeps. It is saved as JSON, with the layout of the state."""

    batches_taken: int
    step_hint: int
    was_initialized_here: bool
    prepared_step: int = 0
    eval_results: list[Any] = dataclasses.field(default_factory=list)


class SubmissionStepper(Stepper):
    def __init__(self, setup: TrialSetup) -> None:
        super().__init__(setup)
        self._clock, self._times = CompileClock(), Times()
        self._measures_updates = setup.options.training_metrics_config.enable_update_norms

    def check(self) -> None:
        setup = self.setup
        check_applicable(setup.config.optimizer(None), setup.config)
        if jax.process_count() > 1:
            raise InputError("an AlgoPerf submission runs in one process, on any of its devices.")
        if setup.options.training_metrics_config.enable_gradient_norms:
            raise InputError("enable_gradient_norms is on, but a submission shows no gradients.")
        needs_flag = setup.config.training.deterministic and jax.default_backend() == "gpu"
        if needs_flag and _DETERMINISTIC_FLAG not in os.environ.get("XLA_FLAGS", ""):
            warnings.warn(
                "a submission compiles its own step, so on a GPU it repeats exactly only with "
                f"XLA_FLAGS={_DETERMINISTIC_FLAG}. Set that, or deterministic: false."
            )
        model, draw = setup.workload.abstract_model, functools.partial(_batch, setup.workload)
        with jax.set_mesh(devices.mesh()):
            batch = jax.eval_shape(draw, data_shapes(setup.workload), *self._at(0))
        batch = compiler.abstract(batch)
        Calls(setup).rehearse(model.params, model.model_state, batch)

    def compile(self) -> None:
        setup = self.setup
        self._feed = Feed(setup, endless=True)  # A step may take any number of batches.
        self._draw = compiler.Program(
            _batch, setup.workload, out_shardings=devices.sharded()
        ).compile(data_shapes(setup.workload), *self._at(0))
        template, self._floats = initial_state.state_template(setup), devices.place(setup.floats)
        before = template.params if self._measures_updates else None
        self._conclude = compiler.Program(_conclude, setup.step_spec).compile(
            template, before, np.float32(0), np.True_, self._floats
        )

    def start(self, state: TrainState, saved: Mapping[str, np.ndarray]) -> None:
        setup, step = self.setup, int(state.step)
        self._calls, self._keys = Calls(setup), compiler.Program(_keys).compile(*self._at(0))
        stored = json.loads(saved[_RECORD].tobytes()) if saved else None
        is_own = setup.options.external_checkpoint_path is None and step == 0
        self._record = _Record(**stored["record"]) if stored else _Record(step, 0, is_own)
        if stored and step and self._record.step_hint != setup.num_steps:
            warnings.warn(
                f"the first {step} steps had a step_hint of {self._record.step_hint}, so this "
                f"trial may differ from one that was {setup.num_steps} steps long from the start."
            )
        self._record.step_hint = setup.num_steps
        model = state.params, state.model_state
        if step and self._record.was_initialized_here and "train" in setup.dataset.splits:
            # The functions that are rebuilt may hold on to the initial parameters.
            model = devices.place(initial_state.initialize(setup)[:2])
        self._own_state = self._calls.init(*model, self._keys(*self._at(0))["init"])
        self._codec = StateCodec(self._own_state, self._calls.module)
        if stored:
            self._own_state = self._codec.decode(stored["layout"], saved)
        self._codec.forget_arrays()
        self._queue = iter(self._next_batch, None)

    def advance(self, state: TrainState, step: int, count: int) -> TrainState:
        began = time.perf_counter()
        with self._clock.listening():
            for number in range(step, step + count):
                seconds = self.train_time + time.perf_counter() - began - self._clock.seconds
                try:
                    state = self._step(state, number, seconds)
                except InputError as error:
                    if not is_numerical(error.__cause__):
                        raise
                    return diverged_by(error, state)
                if state.diverged:
                    break
        return state

    def before_evaluation(self, state: TrainState) -> TrainState | None:
        # The step is saved, so a signal before the report cannot make it run twice.
        if (step := int(state.step)) == self._record.prepared_step:
            return None
        with self._clock.listening():
            self._own_state, params, model_state = self._calls.prepare_for_eval(
                Current(self._own_state, state.params, state.model_state),
                step,
                self._keys(*self._at(step - 1))["prepare"],
                self._record.eval_results,
            )
        jax.block_until_ready(self._own_state)
        self._record.prepared_step = step
        if self._feed:
            self._calls.hyperparameters.warn_of_unread()
        return dataclasses.replace(state, params=params, model_state=model_state)

    def after_report(self, report: Mapping[str, Any]) -> None:
        results = {
            key.replace("valid/", "validation/", 1): float(value)
            for key, value in report.items()
            if key.startswith(("train/", "valid/"))
        }
        self._record.eval_results.append((report["global_step"], results))
        self._times = Times(0.0, self._times.evaluation + report["eval_time"], time.time())

    def compile_seconds(self) -> float:
        return self._clock.take()

    def own_arrays(self) -> dict[str, np.ndarray]:
        with blaming(f"saving the state of the submission {self.setup.config.optimizer.name}"):
            layout, arrays = self._codec.encode(self._own_state)
        text = json.dumps({"record": vars(self._record), "layout": layout})
        return arrays | {_RECORD: np.frombuffer(text.encode(), np.uint8)}

    def _step(self, state: TrainState, step: int, seconds: float) -> TrainState:
        keys, before = self._keys(*self._at(step)), None
        if self._measures_updates:
            before = jax.tree.map(jnp.copy, state.params)  # The submission may donate them.
        current = Current(self._own_state, state.params, state.model_state)
        batch = self._calls.select(current, step, keys["select"], self._queue)
        times = self._times._replace(training=seconds)
        (self._own_state, params, model_state), cost = self._calls.update(
            current, step, keys["update"], self._record.eval_results, batch, times
        )
        state = dataclasses.replace(state, params=params, model_state=model_state)
        known = np.float32(cost or 0), np.bool(cost is not None)
        return dataclasses.replace(state, **self._conclude(state, before, *known, self._floats))

    def _next_batch(self) -> Batch:
        assert self._feed
        number = self._record.batches_taken
        self._record.batches_taken += 1
        return self._draw(self._feed.data(number), *self._at(number))

    def _at(self, number: int) -> tuple[np.uint32, np.int32]:
        return self.setup.seed, np.int32(number)


def _batch(workload: Workload, data: Batch, seed: Tree, number: Tree) -> Batch:
    """The batch that any other optimizer gets in step `number`."""
    stored = jax.tree.map(lambda array: array[0], stored_batches(workload, data, seed, number))
    batch = batches.augmented(workload, stored, seed, number)
    if workload.teacher:
        return batch | {"targets": workload.teacher.targets(batch["inputs"])}
    return batch


def _keys(seed: jax.Array, step: jax.Array) -> dict[str, jax.Array]:
    """Raw, as in AlgoPerf. That of `update` gives the dropout masks of any other optimizer."""
    keys = {
        "init": key_for(Purpose.OPTIMIZER, seed),
        "select": key_for(Purpose.OPTIMIZER, seed, step, 0),
        "prepare": key_for(Purpose.OPTIMIZER, seed, step, 1),
        "update": key_for(Purpose.DROPOUT, seed, step, 0),
    }
    return jax.tree.map(jax.random.key_data, keys)


def _conclude(
    spec: StepSpec,
    state: TrainState,
    before: Tree,
    cost: jax.Array,
    has_cost: jax.Array,
    floats: Floats,
) -> dict[str, Any]:
    """The rest of the next state, for a `state` that already has the new model."""
    params, unknown = state.params, jnp.float32(jnp.nan)
    updates = params if before is None else optax.tree.sub(params, before)
    # The gradient is hidden, so the parameters take its place in the test for divergence.
    gradient = Gradient(cost, params, state.model_state)
    new = after_update(
        spec, state, gradient, updates, params, state.optimizer_state, unknown, floats
    )
    tally = dataclasses.replace(
        new.tally,
        grad_norm=unknown,
        mean_cost=jnp.where(has_cost, new.tally.mean_cost, state.tally.mean_cost),
        num_costs=jnp.where(has_cost, new.tally.num_costs, state.tally.num_costs),
    )
    return {"step": new.step, "average": new.average, "tally": tally, "diverged": new.diverged}
