"""Runs a finished trial again from its own files, in a scratch folder, measuring as it goes."""

import contextlib
import dataclasses
import math
from pathlib import Path

import numpy as np
import pandas as pd

from benchharness.explanation.measuring import Meter
from benchharness.results.explanations import MISMATCH
from benchharness.results.records import Record
from benchharness.runtime.monitor import Monitor
from benchharness.storage.trial import TrialDirectory
from benchharness.training.options import EVALUATION, RunOptions, read_options
from benchharness.training.packs.widths import TIMINGS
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
