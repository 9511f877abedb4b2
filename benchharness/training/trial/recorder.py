"""Everything that a running trial writes. Only the first process does, but for shards."""

import contextlib
import dataclasses
import secrets
import shutil
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from benchharness.hyperparameters.config import Config
from benchharness.hyperparameters.merging import flatten
from benchharness.runtime import processes
from benchharness.storage.background_save import BackgroundSave
from benchharness.storage.checkpoints import Checkpoint, save_checkpoint
from benchharness.storage.files import write_atomically, write_json
from benchharness.storage.lock import DirectoryInUseError, writer_lock
from benchharness.storage.measurements import MeasurementFile
from benchharness.storage.trackers.background import InBackground
from benchharness.storage.trackers.protocol import TrackedTrial, Tracker
from benchharness.storage.trackers.tensorboard import EventFile
from benchharness.storage.trial import Metadata, TrialDirectory, checkpoint_step, checkpoints_in
from benchharness.training.options import RunOptions
from benchharness.training.step.state import Progress

_NUM_LATEST = 2


class Recorder:
    """What it opens stays open until `resources` is closed."""

    def __init__(self, directory: TrialDirectory, resources: contextlib.ExitStack) -> None:
        self.directory = directory
        self.metadata: Metadata = {}
        self._resources = resources
        self._writes = processes.is_first()
        self._measurements = MeasurementFile(directory.measurements_file)
        self._trackers: list[Tracker] = []
        self._profiling = False
        self._saving: BackgroundSave | None = None
        resources.callback(self.profile, False)

    def lock(self) -> None:
        if self._writes:
            self._resources.enter_context(writer_lock(self.directory.path))

    def create(self, config: Config, metadata: Metadata, files: Mapping[str, bytes]) -> None:
        self.lock()
        if self._writes:
            if self.directory.is_used():
                raise DirectoryInUseError(self.directory.path)
            for name, content in files.items():
                write_atomically(self.directory.path / name, content)
            write_json(self.directory.hparams_file, config.to_dict())
        self.update_metadata(**metadata)

    def rewind(self, restored: Checkpoint | None, progress: Progress) -> None:
        """Removes what lies after the restored state, since it will be made again."""
        if not self._writes:
            return
        self._measurements.drop_after(progress.reported_step if restored else -1)
        newer = self.directory.checkpoints()
        if restored is not None and restored.path is not None:
            newer = newer[: newer.index(restored.path)]
        for damaged in newer:
            aside = damaged.with_name(f"damaged_{checkpoint_step(damaged)}")
            shutil.rmtree(aside, ignore_errors=True)
            damaged.rename(aside)

    def migrate(self) -> None:
        if self._writes:
            self.directory.migrate()

    def update_metadata(self, **changes: Any) -> None:
        self.metadata |= changes
        if self._writes:
            self._measurements.sync()
            self.directory.write_metadata(self.metadata)

    def write_init_measurements(self, rows: list[dict[str, Any]]) -> None:
        if self._writes and rows:
            MeasurementFile(self.directory.init_measurements_file).replace(rows)

    def open_trackers(self, options: RunOptions, config: Config, first_step: int) -> None:
        if not self._writes:
            return
        if options.tensorboard:
            self._add_tracker(EventFile(self.directory.path / "tensorboard", first_step))
        for name in dict.fromkeys(options.tracker):
            if "tracker_id" not in self.metadata:
                self.update_metadata(tracker_id=secrets.token_hex(8))
            key, hparams = self.metadata["tracker_id"], flatten(config.to_dict())
            earlier = (
                {column: float(cell or "nan") for column, cell in row.items()}
                for row in self._measurements.rows()
            )
            trial = TrackedTrial(self.directory.path, key, hparams)
            self._add_tracker(InBackground(name, trial, earlier))

    def record(self, report: Mapping[str, float]) -> None:
        if self._writes:
            self._measurements.append(report)
        for tracker in self._trackers:
            tracker.append(report)

    def save(
        self, arrays: Mapping[str, np.ndarray], progress: Progress, *, keep: bool, latest: bool
    ) -> None:
        checkpoint = Checkpoint(arrays, dataclasses.asdict(progress))
        if not self._writes:
            return
        self._measurements.sync()  # A checkpoint vouches for the rows before it.
        if keep and checkpoint.step not in checkpoints_in(self.directory.kept):
            save_checkpoint(self.directory.kept, checkpoint)
        if latest:
            save_checkpoint(self.directory.latest, checkpoint, keep=_NUM_LATEST)

    def start_saving(
        self, arrays: Mapping[str, jax.Array], progress: Progress, *, keep: bool, latest: bool
    ) -> None:
        """Like `save`, for sharded arrays. Every process must call this, then `finish_saving`."""
        self.finish_saving()
        if self._writes:
            self._measurements.sync()
        is_kept = int(arrays["/step"]) in checkpoints_in(self.directory.kept)
        counters = dataclasses.asdict(progress)
        if keep and not processes.from_first(is_kept):
            self._saving = BackgroundSave(self.directory.kept, arrays, counters)
        if latest:
            self.finish_saving()
            self._saving = BackgroundSave(self.directory.latest, arrays, counters, _NUM_LATEST)

    @property
    def is_saving(self) -> bool:
        return self._saving is not None

    def finish_saving(self, wait: bool = True) -> None:
        if self._saving and (wait or self._saving.is_written()):
            saving, self._saving = self._saving, None
            saving.finish()

    def abandon_saving(self) -> None:
        if self._saving:
            self._saving.abandon()

    def profile(self, on: bool) -> None:
        if self._writes and on != self._profiling:
            self._profiling = on
            if on:
                jax.profiler.start_trace(self.directory.path / "profile")
            else:
                jax.profiler.stop_trace()

    def _add_tracker(self, tracker: Tracker) -> None:
        self._trackers.append(tracker)
        self._resources.callback(tracker.close)
