"""Checks a study's trials with the trainer, and gives each its identity. Nothing here writes."""

import contextlib
import dataclasses
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Literal

from benchharness.analysis.results.manifest import Target, digest
from benchharness.errors import InputError
from benchharness.hyperparameters.config import read_config
from benchharness.hyperparameters.values import to_plain
from benchharness.runtime.compiler import key_of
from benchharness.storage.trial import TrialDirectory
from benchharness.studies.executors.jobs import Packing
from benchharness.studies.spec.spaces import Hparams
from benchharness.training import initial_state
from benchharness.training.options import RunOptions
from benchharness.training.packs import widths
from benchharness.training.setup import TrialSetup
from benchharness.training.trial import former_faults, metadata, resuming
from benchharness.training.trial.checks import check_trial
from benchharness.training.trial.memory import TooLargeError
from benchharness.training.trial.reporter import Reporter

# Options that change neither what a trial computes nor what it reports.
_INCIDENTAL = {
    "allow_code_change",
    "checkpoint_frequency_secs",
    "data_dir",
    "download",
    "num_device_prefetches",
    "num_tf_data_map_parallel_calls",
    "num_tf_data_prefetches",
    "tensorboard",
    "tracker",
}
_NUM_REPORTS = 100


class PackingWarning(UserWarning):
    """About how fast the trials run, and not about their results."""


def set_up(hparams: Hparams, options: RunOptions) -> TrialSetup:
    setup = TrialSetup.for_training(read_config(hparams), options)
    if not (options.eval_frequency or options.eval_steps):
        frequency = max(setup.num_steps // _NUM_REPORTS, 1)
        options = dataclasses.replace(setup.options, eval_frequency=frequency)
        setup = dataclasses.replace(setup, options=options)
    return setup


def identity(setup: TrialSetup) -> str:
    hparams = setup.config.to_dict() | {"rng_seed": 0}
    return digest([hparams, _that_matter(to_plain(setup.options))])[:12]


def holds(path: Path, setup: TrialSetup) -> bool:
    """Whether the trial that has started at `path` has these hparams and options, for any seed."""
    directory = TrialDirectory(path)
    options = to_plain(RunOptions()) | directory.read_metadata()["run_options"]
    if digest(_that_matter(options)) != digest(_that_matter(to_plain(setup.options))):
        return False
    hparams = directory.read_hparams()
    try:
        resuming.check_same_hparams(path, hparams, setup.config.with_seed(hparams["rng_seed"]))
    except (InputError, KeyError):
        return False
    return True


def _that_matter(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in _INCIDENTAL}


def check_can_reuse(path: Path, setup: TrialSetup, target: Target, is_first: bool) -> None:
    """A study never opens a finished trial again, so the trainer cannot refuse it."""
    if (directory := TrialDirectory(path)).is_used():
        plugins, stored = metadata.plugin_hashes([], setup), directory.read_metadata()
        if "pack" in stored and _is_timed(target):
            raise InputError(
                f"{path} ran in a pack, so it has no times of its own to be tuned on. Use another "
                "directory, or a target that is not a timing."
            )
        try:
            resuming.check_same_origin(path, stored, setup, plugins)
            if is_first:  # It may read all the data, and a search's trials share their faults.
                former_faults.check_ran_without(path, stored, setup)
            resuming.check_same_hparams(path, directory.read_hparams(), setup.config)
        except InputError as error:
            raise InputError(str(error).replace(" or --worker_id", "")) from None


def _is_timed(target: Target) -> bool:
    return target.objective == "time" or target.metric in widths.TIMINGS


class Checker:
    """It remembers the costly checks that it has made, and which trials share a program."""

    def __init__(self, pack: int | Literal["auto"]) -> None:
        self._pack = pack
        self._packings: dict[Hashable, Packing | None] = {}
        self._done: set[Hashable] = set()

    def check(
        self, setup: TrialSetup, target: Target, label: str, kind: Hashable, is_begun: bool
    ) -> Packing | None:
        """Returns how the trial is packed. Only the first of each `kind` gets the costly checks."""
        with contextlib.suppress(TooLargeError):  # Such a trial fails alone, when it runs.
            check_trial(setup, is_begun)
            if (label, kind) not in self._done:
                self._check_start_and_reports(setup, target)
                self._done.add((label, kind))
            return self._packing(setup, target, label)
        return None

    def _check_start_and_reports(self, setup: TrialSetup, target: Target) -> None:
        """It initializes the model and compiles its evaluation."""
        if setup.options.external_checkpoint_path:
            initial_state.external_state(setup, setup.options.external_checkpoint_path)
        elif (start := key_of((setup.workload, setup.config.initializer))) not in self._done:
            initial_state.initialize(setup)
            self._done.add(start)
        reporter = Reporter(setup, Path())
        if not target.metric.startswith(reporter.callback_prefixes):
            target.check_is_among(reporter.columns)

    def _packing(self, setup: TrialSetup, target: Target, label: str) -> Packing | None:
        if self._pack == 1:
            return None
        if reason := "its target is a timing" if _is_timed(target) else widths.why_alone(setup):
            if self._pack != "auto" and label not in self._done:
                warnings.warn(f"{label} is not packed: {reason}.", PackingWarning, stacklevel=1)
                self._done.add(label)
            return None
        program = key_of(setup.options), widths.program_key(setup)
        if program not in self._packings:
            width = widths.planned_width(setup, self._pack)
            self._packings[program] = Packing(len(self._packings), width) if width > 1 else None
        return self._packings[program]
