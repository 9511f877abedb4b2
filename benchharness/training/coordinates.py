"""The coordinate check: trains a model briefly at several sizes, and measures its layers."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from benchharness.errors import InputError, TrainingDivergedError, suggestion
from benchharness.hyperparameters.config import Config, read_config
from benchharness.mup.multipliers import Site, mapping_outputs
from benchharness.mup.slopes import OUTPUTS, sizes_table
from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.runtime.observing import Report, observed
from benchharness.training.initial_state import initialize, state_at_step_0
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.step import batches
from benchharness.training.step.state import TrainState
from benchharness.training.steppers.protocol import stepper_for
from benchharness.training.trial.checks import check_trial
from benchharness.training.workload.description import Workload
from benchharness.training.workload.network import is_floating

DEFAULT_STEPS = 10
_NUM_SEEDS = 3
_MAX_ENTRIES = 2**14
"""Of a larger output, this many entries are sampled."""

Outputs = dict[str, np.ndarray]


def measure_coordinates(
    config: Config, key: str, values: Sequence[int], options: RunOptions
) -> pd.DataFrame:
    """The table of `sizes_table`, with the model's hparam `key` at each of `values`."""
    if len(set(values)) < 2:
        raise InputError("--values needs two different sizes or more, such as 64,128,256,512.")
    if options.num_train_steps == 0:
        raise InputError("coord_check measures what steps change, so num_train_steps cannot be 0.")
    options = dataclasses.replace(options, num_train_steps=options.num_train_steps or DEFAULT_STEPS)
    configs = {value: _resized(config, key, value) for value in sorted(values)}
    setups = {value: TrialSetup.for_training(own, options) for value, own in configs.items()}
    for setup in setups.values():
        check_trial(setup)
    measured = {value: _mean_squares(setup) for value, setup in setups.items()}
    if measured[min(values)].change.isna().any():
        raise TrainingDivergedError(
            f"training diverges already with {key} {min(values)}. Lower lr_hparams.base_lr."
        )
    if not any(frame.change.any() for frame in measured.values()):
        raise InputError(
            f"nothing changed in {options.num_train_steps} step(s), as when a warmup starts at 0. "
            "Raise num_train_steps or the learning rate."
        )
    return sizes_table(measured)


def _resized(config: Config, key: str, value: int) -> Config:
    """Every entry of a list, such as `hid_sizes`, gets the value."""
    model = config.model
    if key not in model.hparams:
        raise InputError(
            f"--vary needs an hparam of the model {model.name}, not {key}."
            f"{suggestion(key, model.hparams)} (benchharness list models {model.name})"
        )
    own = model.hparams[key]
    resized = [value] * len(own) if isinstance(own, tuple) else value
    return read_config(config.to_dict() | {key: resized})


def _mean_squares(setup: TrialSetup) -> pd.DataFrame:
    """A row for each seed and layer. A trial that diverged has NaN."""
    record, first_seed, rows = _recorder(setup.workload), max(setup.config.training.rng_seed, 0), []
    for seed in range(first_seed, first_seed + _NUM_SEEDS):
        trial = dataclasses.replace(setup, config=setup.config.with_seed(seed % 2**32))
        # The batch after the last that is trained on.
        number = trial.num_steps * trial.config.training.batches_per_step
        stored = batches.read_batch(trial.workload, trial.seed, number)
        state = state_at_step_0(trial, *initialize(trial)[:2])
        before = record(state, stored)
        state = _trained(trial, state)
        for layer, after in record(state, stored).items():
            squares = [np.mean(x**2) for x in (after, after - before[layer])]
            rows.append([layer, *([np.nan] * 2 if state.diverged else squares)])
    return pd.DataFrame(rows, columns=["layer", "output", "change"])


def _trained(setup: TrialSetup, state: TrainState) -> TrainState:
    with contextlib.closing(stepper_for(setup)) as stepper:
        stepper.compile()
        stepper.start(state, {})
        while (step := int(state.step)) < setup.num_steps and not state.diverged:
            state = stepper.advance(state, step, setup.num_steps - step)
    return state


def _recorder(workload: Workload) -> Callable[[TrainState, Tree], Outputs]:
    """`(state, stored batch) ->` each module's outputs, in training mode with fixed dropout."""
    training = dataclasses.replace(workload.network.training, remat="none")
    network = dataclasses.replace(workload.network, training=training)
    seen: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    def keep(layer: str, sample: jax.Array) -> None:
        seen[layer].append(np.asarray(sample, np.float64))

    def forward(report: Report, params: Tree, model_state: Tree, stored: Tree) -> None:
        def observe_module(site: Site, output: jax.Array) -> jax.Array:
            path, method = site
            if method == "__call__" and path != "/" and is_floating(output):
                report(path, _sample_of(output))
            return output

        inputs = workload.prepare(stored)["inputs"]
        with mapping_outputs(observe_module):
            outputs, _ = network.apply(params, model_state, inputs, 0, jax.random.key(0))
        for output in filter(is_floating, jax.tree.leaves(outputs)):
            report(OUTPUTS, _sample_of(output))

    run = observed(forward, keep)

    def record(state: TrainState, stored: Tree) -> Outputs:
        seen.clear()
        # Through the host, since ordered callbacks work only on a single device.
        run(*jax.tree.map(devices.to_host, (state.params, state.model_state)), stored)
        return {layer: np.concatenate(samples) for layer, samples in seen.items()}

    return record


def _sample_of(output: jax.Array) -> jax.Array:
    entries = output.ravel().astype(jnp.float32)
    if entries.size <= _MAX_ENTRIES:
        return entries
    return entries[np.random.default_rng(0).integers(entries.size, size=_MAX_ENTRIES)]
