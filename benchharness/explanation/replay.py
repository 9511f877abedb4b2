"""Runs a finished trial again from its own files, in a scratch folder, measuring as it goes."""

import collections
import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from benchharness.curvature.batches import FixedBatches
from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.evaluator import CurvatureEvaluator, in_float32
from benchharness.curvature.iteration import dot
from benchharness.curvature.landscape import Landscape
from benchharness.errors import InputError
from benchharness.params.paths import Tree, by_path
from benchharness.results.explanations import MISMATCH
from benchharness.results.records import Record
from benchharness.runtime.compiler import Program
from benchharness.runtime.monitor import Monitor
from benchharness.storage.trial import TrialDirectory
from benchharness.training.options import EVALUATION, RunOptions, read_options
from benchharness.training.packs.widths import TIMINGS
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import TrainState
from benchharness.training.trial import former_faults, metadata, resuming
from benchharness.training.trial.running import ReportRow, Trial
from benchharness.training.trial.start import start_trial

_NUM_POINTS = 10
_SHAPING = (
    "num_train_steps",
    "eval_frequency",
    "eval_steps",
    *EVALUATION,
    "external_checkpoint_path",
    "training_metrics_config",
    "data_dir",
)
"""The options that decide a trial's rows. Stopping rules are replaced by its known last step."""
_SHARPNESS = {"max_eig_hess": "sharpness", "max_eig_precond": "preconditioned_sharpness"}
_MIN_BATCHES, _MAX_BATCHES = 32, 512
_EXAMPLES_PER_SCALE = 128
"""With n noise scales drawn, the estimate's relative error is up to 2 / sqrt(n)."""


def replay(
    stored: Record, scratch: Path, data_dir: Path | None, allow_code_change: bool
) -> pd.DataFrame:
    """A row for each measured step. Every row has the replay's largest mismatch."""
    directory, last = TrialDirectory(stored.path), stored.metadata["global_step"]
    options = _options(stored, data_dir, allow_code_change)
    with contextlib.ExitStack() as resources:
        hparams = directory.read_hparams()
        trial = start_trial(hparams, scratch, options, Monitor(), resources, replay_of=directory)
        assert trial
        setup = trial.setup
        resuming.check_same_origin(
            stored.path,
            stored.metadata,
            setup,
            metadata.plugin_hashes([], setup),
            advice="Check --data_dir.",
        )
        former_faults.check_ran_without(stored.path, stored.metadata, setup)
        steps = np.linspace(min(trial.step + 1, last - 1), last - 1, _NUM_POINTS).round()
        due, meter = sorted({*steps.astype(int).tolist()}), Meter(setup)
        rows, mismatch = [], 0.0
        while True:
            if trial.report_is_due():
                trial.record(report := trial.evaluate())
                mismatch = max(mismatch, _mismatch(report, stored.reports))
            if trial.step >= last:
                break
            if trial.step in due:
                step = trial.step
                rows.append({"global_step": step} | meter(trial.state, lambda: _one_step(trial)))
            else:
                trial.advance(min(step for step in due if step > trial.step) - trial.step)
    table = pd.DataFrame(rows or {"global_step": []})
    return table.assign(**{MISMATCH: mismatch})


def _options(stored: Record, data_dir: Path | None, allow_code_change: bool) -> RunOptions:
    own = stored.metadata["run_options"]
    given = {name: own.get(name) for name in _SHAPING} | {"data_dir": data_dir or own["data_dir"]}
    options = read_options(given | {"allow_code_change": allow_code_change})
    if stored.metadata["stop_reason"] == "max_train_secs":  # Its last report was due to the clock.
        steps = (*options.eval_steps, stored.metadata["global_step"])
        options = dataclasses.replace(options, eval_steps=steps)
    return options


def _one_step(trial: Trial) -> TrainState:
    trial.advance(1)
    return trial.state


def _mismatch(report: ReportRow, stored: pd.DataFrame) -> float:
    """The largest relative difference from the stored row of the same step."""
    rows = stored[stored["global_step"] == report["global_step"]]
    columns = [c for c in report if c in stored and c not in (*TIMINGS, "preemption_count")]
    if rows.empty:
        return math.inf
    found = np.array([report[c] for c in columns], float)
    expected = rows[columns].to_numpy(float)[0]
    # Reading a CSV with pandas can change the last digit of a float64.
    differ = ~np.isclose(found, expected, rtol=1e-12, atol=0, equal_nan=True)
    with np.errstate(all="ignore"):
        relative = abs(found - expected) / np.maximum(abs(found), abs(expected))
    return float(np.nan_to_num(relative[differ], nan=math.inf).max(initial=0))


class Meter:
    """Takes the measurements of one step."""

    def __init__(self, setup: TrialSetup) -> None:
        self._setup, self._exact = setup, in_float32(setup)
        offers = setup.step_spec.build_optimizer(setup.floats, 1.0).precondition is not None
        config = CurvatureConfig(
            num_batches=4,
            num_lanczos_steps=30,
            tolerance=0.01,
            num_eigens=1,
            eval_hess_grad_overlap=False,
            precondition=offers,
        )
        self._curvature: CurvatureEvaluator | None = None
        try:
            self._curvature = CurvatureEvaluator(setup, config)
        except InputError as error:
            warnings.warn(f"the sharpness is left out, as {error}")

    def __call__(self, state: TrainState, take_step: Callable[[], TrainState]) -> dict[str, float]:
        """The landscape at `state`, and the size of the trial's own next update."""
        curvature = self._curvature(state) if self._curvature else {}
        row = {name: curvature[key] for key, name in _SHARPNESS.items() if key in curvature}
        row["noise_scale"] = gradient_noise_scale(self._exact, state)
        before = jax.tree.map(jnp.copy, state.params)  # The step reuses their memory.
        squares = jax.device_get(Program(_squares)(before, take_step().params))
        totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        for path, tensor in by_path(before).items():
            totals[self._setup.workload.roles[path].role] += (*squares[path], tensor.size)
        for role, (update, weight, size) in totals.items():
            row[f"update_rms/{role}"] = math.sqrt(update / size)
            row[f"update_ratio/{role}"] = math.sqrt(update / weight) if weight else math.nan
        return row


def _squares(before: Tree, after: Tree) -> dict[str, tuple[jax.Array, ...]]:
    """For each tensor, the squared norms of its update and of itself."""
    new = by_path(after)
    return {
        path: tuple(optax.tree.norm(x, squared=True) for x in (new[path] - old, old))
        for path, old in by_path(before).items()
    }


def gradient_noise_scale(setup: TrialSetup, state: TrainState) -> float:
    """tr(covariance) / |gradient|^2 (McCandlish et al. 2018), in examples.

    NaN if it is larger than all the examples that were drawn.
    """
    workload, size = setup.workload, setup.config.training.batch_size
    landscape = Landscape(setup, FixedBatches(workload, setup.options, 1, seed=0), state)
    # One batch from each epoch, since batches of one epoch are not independent.
    per_epoch = -(-len(workload.train_split) // size)
    mean, squares, scale = jnp.zeros(()), 0.0, math.inf
    for count in range(1, _MAX_BATCHES + 1):
        deviation = landscape.batch_gradient(count * per_epoch % 2**31) - mean
        mean += deviation / count
        squares += dot(deviation, deviation) * (count - 1) / count
        if count % _MIN_BATCHES == 0:
            variance = squares / (count - 1)
            signal = dot(mean, mean) - variance / count
            scale = size * variance / signal if signal > 0 else math.inf
            if count * size >= _EXAMPLES_PER_SCALE * scale:
                break
    return scale if scale <= count * size else math.nan
