"""Starts a trial: checks all input, restores or initializes, compiles, and only then writes."""

import contextlib
import dataclasses
import os
import secrets
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Config, read_config
from benchharness.registry.plugins import load_plugins
from benchharness.runtime import processes
from benchharness.runtime.monitor import Monitor
from benchharness.storage.checkpoints import read_newest
from benchharness.storage.files import check_writable
from benchharness.storage.trial import Metadata, TrialDirectory, checkpoints_in
from benchharness.training import initial_state
from benchharness.training.initial_state import InitRow
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import Progress, TrainState
from benchharness.training.steppers.protocol import stepper_for
from benchharness.training.trial import former_faults, metadata, resuming
from benchharness.training.trial.callbacks import choose_callbacks
from benchharness.training.trial.checks import check_trial
from benchharness.training.trial.memory import check_step_fits
from benchharness.training.trial.recorder import Recorder
from benchharness.training.trial.reporter import Reporter
from benchharness.training.trial.running import Trial
from benchharness.training.trial.timetable import Timetable

if TYPE_CHECKING:
    from benchharness.training.packs.pack import Pack


def start_trial(
    hparams: Any,
    path: Path,
    options: RunOptions,
    monitor: Monitor,
    resources: contextlib.ExitStack,
    pack: "Pack | None" = None,
    replay_of: TrialDirectory | None = None,
) -> Trial | None:
    """The trial, ready for its next step; or None if it has finished.

    A replay reads the data as the original does, with the tokenizer that the original kept.
    """
    loaded = load_plugins(options.plugin)
    config = read_config(hparams)
    choose_callbacks(options.callback_configs)  # Checked now, since loading data can take long.
    peers = options.coordinator_address, options.num_processes, options.process_id
    processes.join(*peers, detect_cluster=options.distributed)
    monitor.found_devices()
    drawn_seed = processes.from_first(secrets.randbelow(2**31))
    recorder = Recorder(TrialDirectory(path), resources)

    with processes.failing_together():
        config, stored = _inspect(recorder, config, drawn_seed)
        original = recorder.directory if stored else replay_of
        setup = TrialSetup.for_training(config, options, original)
        options, num_steps = setup.options, setup.num_steps
        plugins = metadata.plugin_hashes(loaded, setup)
        if stored is not None:
            resuming.check_same_origin(path, stored, setup, plugins)
            resuming.check_can_continue(path, stored, num_steps)
    processes.check_same("the hparams or the data", (config.to_dict(), setup.dataset.fingerprint))
    processes.check_same("the run's options or its progress", (_shared_options(options), stored))
    if stored is not None and resuming.is_finished(stored, options):
        _warn_of_missed_checkpoints(recorder.directory, options, stored["global_step"] + 1)
        return None

    with processes.failing_together():
        check_trial(setup, is_begun=stored is not None)
    saved = recorder.directory.checkpoints() if stored else []
    processes.check_same("the checkpoint to resume from", [path.name for path in saved])
    if stored and saved:  # Without a checkpoint it starts again, and keeps nothing.
        with processes.failing_together():
            former_faults.check_ran_without(path, stored, setup)
    checkpoint = read_newest(saved, setup.workload.layout)
    stepper = stepper_for(setup)
    resources.callback(stepper.close)
    # Before the state takes any memory. A pack has its own programs, which fit.
    if num_steps and not pack and (executable := stepper.compile()):
        with processes.failing_together():
            check_step_fits(setup, executable)
    if checkpoint is None:
        state, progress, init_rows = _first_state(setup, stored)
    else:
        state, init_rows = initial_state.restored_state(setup, checkpoint), []
        progress = Progress(**checkpoint.progress)
    step = int(state.step)
    if 0 < num_steps < step:  # Only a trial that began at another's checkpoint can be.
        raise InputError(
            f"{checkpoint.path if checkpoint else _origin(options, stored)} is at step {step}, "
            f"which is past num_train_steps ({num_steps}). That counts the steps before it too."
        )

    timetable = Timetable(num_steps or step, options)
    stepper.start(state, checkpoint.arrays if checkpoint else {})
    reporter = Reporter(setup, path)

    _warn_of_missed_checkpoints(recorder.directory, options, step)
    monitor.loaded(setup.dataset.origin)
    monitor.started(step, timetable.end)
    with processes.failing_together():
        width = pack.width if pack else None
        described = metadata.describe_run(stored, path, setup, plugins, state, width)
        if stored is None:
            if files := setup.dataset.files:
                described["dataset_files"] = list(files)
            recorder.create(config, described, files)
        else:
            recorder.rewind(checkpoint, progress)
            recorder.migrate()
            recorder.update_metadata(**described)
        recorder.write_init_measurements(init_rows)
        recorder.open_trackers(options, config, progress.reported_step + 1)
    parts = setup, timetable, stepper, reporter, recorder, monitor, state, progress
    trial = pack.trial(*parts) if pack else Trial(*parts)
    resources.callback(trial.close)
    return trial


def _inspect(recorder: Recorder, config: Config, drawn_seed: int) -> tuple[Config, Metadata | None]:
    """Fixes the seed. In a used directory, takes the lock and refuses other hparams."""
    directory, draws_seed = recorder.directory, config.training.rng_seed < 0
    if not directory.is_used():
        check_writable(directory.path)  # Before the data is loaded and the step compiled.
        return (config.with_seed(drawn_seed) if draws_seed else config), None
    # A finished trial in a read-only place still runs, and does nothing.
    if directory.read_metadata()["status"] == "incomplete" or os.access(directory.path, os.W_OK):
        recorder.lock()
    stored_hparams = directory.read_hparams()
    if draws_seed:
        config = config.with_seed(stored_hparams["rng_seed"])
    advice = (
        "Use another directory or --worker_id. To go on with that trial, pass "
        f"--hparam_file={directory.hparams_file} and no other hparams."
    )
    resuming.check_same_hparams(directory.path, stored_hparams, config, advice)
    return config, directory.read_metadata()


def _warn_of_missed_checkpoints(directory: TrialDirectory, options: RunOptions, below: int) -> None:
    passed = {step for step in options.checkpoint_steps if step < below}
    if missed := sorted(passed - checkpoints_in(directory.kept).keys()):
        warnings.warn(
            f"{directory.path} is already past the checkpoint_steps {missed}, and has not kept "
            "them. Only a new trial can."
        )


def _shared_options(options: RunOptions) -> RunOptions:
    """Without those that may differ between the processes of a trial."""
    return dataclasses.replace(
        options, process_id=None, coordinator_address=None, data_dir=None, plugin=()
    )


def _origin(options: RunOptions, stored: Metadata | None) -> Path | None:
    recorded = stored["run_options"]["external_checkpoint_path"] if stored else None
    return Path(recorded) if recorded else options.external_checkpoint_path


def _first_state(
    setup: TrialSetup, stored: Metadata | None
) -> tuple[TrainState, Progress, list[InitRow]]:
    if (external := _origin(setup.options, stored)) is None:
        params, model_state, rows = initial_state.initialize(setup)
        return initial_state.state_at_step_0(setup, params, model_state), Progress(), rows
    state = initial_state.external_state(setup, external)
    step, end = int(state.step), setup.num_steps
    # The other trial has already reported the step that this one starts from.
    return state, Progress(reported_step=step if 0 < step < end else -1), []
