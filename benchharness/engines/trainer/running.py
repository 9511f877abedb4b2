"""Runs a study's trials with the trainer, alone or as the lanes of a pack."""

import contextlib
import warnings
from collections.abc import Generator, Sequence

from benchharness.engines.protocol import Trial
from benchharness.engines.recording import recording
from benchharness.hyperparameters.config import read_config
from benchharness.results.records import read_status
from benchharness.runtime.monitor import Monitor
from benchharness.training.options import RunOptions
from benchharness.training.packs.pack import Pack
from benchharness.training.packs.widths import fitting_width
from benchharness.training.setup import TrialSetup
from benchharness.training.trainer import run_in_turns


def run_trials(trials: Sequence[Trial], options: RunOptions, monitor: Monitor) -> None:
    while trials:
        pack = _pack_for(trials[0], options)
        count = pack.width if pack else 1
        lanes, trials = trials[:count], trials[count:]
        _take_turns([_turns(trial, options, monitor, pack) for trial in lanes])
        if pack and pack.has_failed and len(lanes) > 1:
            # One lane may be to blame, so each goes on in a pack of its own.
            for trial in lanes:
                if read_status(trial.folder) == "crashed":
                    run_trials([trial], options, monitor)


def _pack_for(trial: Trial, options: RunOptions) -> Pack | None:
    if trial.spec.packing is None:
        return None
    try:
        setup = TrialSetup.for_training(read_config(trial.spec.hparams), options)
        width = fitting_width(setup, trial.spec.packing.width)
        return Pack(setup, width) if width > 1 else None
    except Exception as error:  # If the fault is the trial's own, it will crash alone.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(f"{trial.folder} runs unpacked, after {cause}")
        return None


def _take_turns(running: list[Generator[bool]]) -> None:
    with contextlib.ExitStack() as stack:
        for turns in running:
            stack.callback(turns.close)  # If one is stopped, all save.
        while running:
            running = [turns for turns in running if next(turns, False)]


def _turns(
    trial: Trial, options: RunOptions, monitor: Monitor, pack: Pack | None
) -> Generator[bool]:
    with recording(trial.folder, trial.spec):
        turns = run_in_turns(
            trial.spec.hparams,
            trial.folder,
            options,
            monitor,
            pack,
            should_stop=trial.should_stop,
            skip_final_checkpoint=trial.skip_final_checkpoint,
        )
        with contextlib.closing(turns):
            for _ in turns:
                yield True
