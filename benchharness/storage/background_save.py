"""Writes a sharded checkpoint while training goes on."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import jax

from benchharness.runtime import processes
from benchharness.storage import checkpoints, shards
from benchharness.storage.files import WriteError


class BackgroundSave:
    """Every process must make one and call `finish`, at the same points of the run.

    Making it copies this process's pieces to the host. The checkpoint gets its name only in
    `finish`, once every process has written its own.
    """

    def __init__(
        self,
        folder: Path,
        arrays: Mapping[str, jax.Array],
        progress: Mapping[str, Any],
        keep: int | None = None,
    ) -> None:
        self._final = folder / f"ckpt_{int(arrays['/step'])}"
        self._progress, self._keep, self._paths = progress, keep, list(arrays)
        self._staged = checkpoints.staging_for(self._final)
        with self._failing_together():
            if processes.is_first():
                checkpoints.clear_staging(self._final)
                self._staged.mkdir(parents=True)
        thread = futures.ThreadPoolExecutor(1)
        self._writing = thread.submit(shards.write_pieces, self._staged, shards.own_pieces(arrays))
        thread.shutdown(wait=False)

    def is_written(self) -> bool:
        """Whether `finish` would not have to wait for any process."""
        return bool(processes.gather(self._writing.done()).all())

    def finish(self) -> None:
        try:
            with self._failing_together():
                self._writing.result()
            with self._failing_together():
                if processes.is_first():
                    checkpoints.describe_sharded(self._staged, self._progress, self._paths)
                    checkpoints.publish(self._final, self._keep)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Ends the thread and removes what is unfinished, without the other processes."""
        futures.wait([self._writing])
        if processes.is_first():
            checkpoints.clear_staging(self._final)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            with checkpoints.explaining_failure(self._final):
                yield
        except WriteError:
            processes.gather(True)
            raise
        if (failed := processes.gather(False)).any():
            raise WriteError.about(self._final, f"process {failed.argmax()} could not write")
