"""The generator that runs a trial."""

import contextlib
import sys
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from benchharness.errors import InputError
from benchharness.formats.documents import PathLike
from benchharness.formats.locations import PathOrBucket, is_in_bucket
from benchharness.hyperparameters.values import convert
from benchharness.runtime.monitor import Monitor, Preempted
from benchharness.storage.buckets import folders
from benchharness.training.options import RunOptions, read_options
from benchharness.training.trial.running import ReportRow
from benchharness.training.trial.start import start_trial

if TYPE_CHECKING:
    from benchharness.training.packs.pack import Pack


def train(hparams: ConfigDict, trial_dir: PathLike, **options: Any) -> Generator[ReportRow]:
    """Runs or resumes one trial, and yields each row of `measurements.csv` as a dict.

    Nothing happens until the first report is asked for. Closing the generator saves the state.

    Args:
        hparams: From `build_hparams`.
        trial_dir: The trial's own directory.
        **options: The flags of `benchharness train` from `num_train_steps` on.

    Raises:
        InputError: Before anything is written.
        TrainingDivergedError: At the first step that is not finite.

    Examples:
        >>> import benchharness as bh
        >>> reports = bh.train(bh.build_hparams(), "runs/1", num_train_steps=20, eval_frequency=10)
        >>> [report["global_step"] for report in reports]
        [10, 20]
    """
    path = convert(trial_dir, PathOrBucket, "trial_dir")
    yield from run_trial(hparams, path, read_options(options), Monitor())


def run_trial(
    hparams: Any, path: Path, options: RunOptions, monitor: Monitor
) -> Generator[ReportRow]:
    with contextlib.closing(run_in_turns(hparams, path, options, monitor)) as turns:
        yield from filter(None, turns)


def run_in_turns(
    hparams: Any,
    path: Path,
    options: RunOptions,
    monitor: Monitor,
    pack: "Pack | None" = None,
    *,
    should_stop: Callable[[ReportRow], bool] = lambda report: False,
    skip_final_checkpoint: bool = False,
) -> Generator[ReportRow | None]:
    """Pauses once it has started, and before each chunk of steps with any report just made.

    Args:
        should_stop: Whether to give the trial up after this report, which is already written.
        skip_final_checkpoint: Whether a trial that has not saved by its end does without.
    """
    with contextlib.ExitStack() as resources:
        if is_in_bucket(path) and (options.distributed or (options.num_processes or 1) > 1):
            raise InputError(
                "several processes need a directory on a file system they share, not in a bucket."
            )
        mirrored = folders.writing(path, is_hurried=lambda: bool(monitor.signal_number))
        path = resources.enter_context(mirrored)
        trial = start_trial(hparams, path, options, monitor, resources, pack)
        if trial is None:
            return
        try:
            yield None
            while True:
                report = trial.evaluate() if trial.report_is_due() else None
                if report:
                    trial.record(report)
                reason = trial.stop_reason()
                ending = bool(reason or (report and should_stop(report)))
                trial.save_if_due(ending, skip_final_checkpoint)
                if reason:
                    trial.finish(reason)
                if ending:
                    break
                yield report
                trial.advance()
        except (GeneratorExit, Preempted):
            if not sys.is_finalizing():  # Orbax needs threads, which Python then no longer starts.
                trial.save()
            raise
    # The last report comes after the lock is released, in case the caller stops here.
    if report:
        yield report
