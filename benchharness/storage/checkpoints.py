"""Writes and reads checkpoints: an Orbax tree of host arrays, with `progress.json` beside it.

A checkpoint is written under a temporary name and renamed once it is on the disk. A checksum
detects later damage. A sharded checkpoint has its arrays in pieces: see `shards.py`.
"""

import contextlib
import dataclasses
import json
import shutil
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from benchharness.errors import InputError
from benchharness.formats.documents import PathLike
from benchharness.formats.locations import PathOrBucket
from benchharness.hyperparameters.values import convert
from benchharness.params.paths import by_path
from benchharness.runtime import processes
from benchharness.runtime.layout import Layout
from benchharness.storage import shards
from benchharness.storage.array_folders import cause_of, read_tree, write_tree
from benchharness.storage.buckets import folders
from benchharness.storage.files import WriteError, sync, write_atomically
from benchharness.storage.trial import TrialDirectory, checkpoint_step, checkpoints_in

_PROGRESS_FILE = "progress.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The training state's arrays by path, and the counters that the host keeps."""

    arrays: Mapping[str, Any]
    progress: Mapping[str, Any]
    path: Path | None = None

    @property
    def step(self) -> int:
        return int(self.arrays["/step"])

    def tree(self) -> dict[str, Any]:
        return traverse_util.unflatten_dict({k[1:]: v for k, v in self.arrays.items()}, sep="/")

    def checksum(self) -> int:
        crc = zlib.crc32(json.dumps(self.progress, sort_keys=True).encode())
        for path, array in sorted(self.arrays.items()):
            crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(path.encode(), crc))
        return crc


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int | None = None) -> None:
    """Writes `folder/ckpt_STEP`; then, with `keep`, deletes all but that many of the newest."""
    final = folder / f"ckpt_{checkpoint.step}"
    clear_staging(final)
    try:
        with explaining_failure(final):
            staging_for(final).parent.mkdir(parents=True)
            _write(staging_for(final), checkpoint)
            publish(final, keep)
    finally:
        clear_staging(final)


def staging_for(final: Path) -> Path:
    """Where a checkpoint is written until it is complete."""
    return final.parent / ".staging" / "new"


def clear_staging(final: Path) -> None:
    shutil.rmtree(staging_for(final).parent, ignore_errors=True)


def publish(final: Path, keep: int | None) -> None:
    """Names the staged checkpoint, and moves those that are no longer wanted beside it."""
    staged = staging_for(final)
    if final.exists():
        final.rename(staged.with_name("replaced"))
    staged.rename(final)
    sync(final.parent)
    for old in list(checkpoints_in(final.parent).values())[:-keep] if keep else []:
        old.rename(staged.with_name(old.name))  # So that none is ever seen half deleted.


@contextlib.contextmanager
def explaining_failure(final: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise WriteError.about(final, cause_of(error)) from error


def describe_sharded(path: Path, progress: Mapping[str, Any], paths: Iterable[str]) -> None:
    """Completes a checkpoint into which every process has written its pieces."""
    checksum = _sharded_checksum(progress, paths)
    recorded = {"progress": progress, "checksum": checksum, "processes": jax.process_count()}
    write_atomically(path / _PROGRESS_FILE, json.dumps(recorded, indent=2))


def read_checkpoint(path: Path, layout: Layout | None = None) -> Checkpoint:
    """If both it and `layout` are sharded, its arrays go straight to their devices."""
    folders.fetch(path)
    try:
        recorded = json.loads((path / _PROGRESS_FILE).read_bytes())
        if "processes" in recorded:
            arrays = shards.read_arrays(path, recorded["processes"], layout)
            checksum = _sharded_checksum(recorded["progress"], arrays)
        else:
            arrays = {name: np.asarray(array) for name, array in by_path(read_tree(path)).items()}
            checksum = Checkpoint(arrays, recorded["progress"]).checksum()
        if checksum != recorded["checksum"]:
            raise ValueError("its checksum does not match")
    except (ImportError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, a bare Exception too.
        raise InputError(f"the checkpoint {path} is damaged: {cause_of(error)}.") from error
    return Checkpoint(arrays, recorded["progress"], path)


def read_newest(paths: Iterable[Path], layout: Layout | None = None) -> Checkpoint | None:
    """The first undamaged checkpoint of `paths`, with a warning for each damaged one before it.

    With a `layout`, every process must call this.
    """
    failures = []
    for path in paths:
        try:
            checkpoint = _read_together(path, layout)
        except InputError as error:
            failures.append(error)
            continue
        for failure in failures:
            warnings.warn(f"{failure} Using {path} instead.")
        return checkpoint
    if failures:
        raise InputError(
            f"{failures[0]} No earlier one is whole. Restore it from a copy, or delete the damaged "
            "checkpoints to train again from the start."
        )
    return None


def _read_together(path: Path, layout: Layout | None) -> Checkpoint:
    """Each process reads its own pieces, so only one may see the damage."""
    damage = f"found the checkpoint {path} damaged"
    with processes.failing_together(damage) if layout else contextlib.nullcontext():
        return read_checkpoint(path, layout)


def find_checkpoint(
    path: Path, step: int | None = None, layout: Layout | None = None
) -> Checkpoint:
    """`path` is a checkpoint, or a trial whose newest checkpoint or the one at `step` is read."""
    if step is None and checkpoint_step(path) is not None and path.exists():
        return _read_together(path, layout)
    trial = TrialDirectory.containing(path)
    trial.read_metadata()
    if step is not None:
        return _read_together(trial.checkpoint_at(step), layout)
    newest = read_newest(list(checkpoints_in(path).values())[::-1] or trial.checkpoints(), layout)
    if newest is None:
        raise no_checkpoints(path)
    return newest


def no_checkpoints(path: Path) -> InputError:
    message = f"{path} has no checkpoints."
    if TrialDirectory.containing(path).read_metadata()["status"] == "done":
        message += " If a study tuned it with `keep_checkpoints: selected`, use a retest trial."
    return InputError(message)


def load_checkpoint(path: PathLike, step: int | None = None) -> dict[str, Any]:
    """Reads a checkpoint's arrays.

    Args:
        path: A trial's directory, or one `ckpt_STEP` folder in it.
        step: Which of the trial's checkpoints to read. By default, the newest.

    Returns:
        `params`, `batch_stats` and `optimizer_state` as nested dicts of NumPy arrays, and
        `global_step`. With `ema_decay`, also `ema`, which has its own `params` and `batch_stats`.

    Example:
        >>> import benchharness as bh
        >>> _ = list(bh.train(bh.build_hparams(), "runs/saved/1", num_train_steps=2))
        >>> checkpoint = bh.load_checkpoint("runs/saved/1")
        >>> checkpoint["global_step"], sorted(checkpoint)
        (2, ['batch_stats', 'global_step', 'optimizer_state', 'params'])
    """

    def variables(tree: Mapping[str, Any]) -> dict[str, Any]:
        batch_stats = tree.get("model_state", {}).get("batch_stats", {})
        return {"params": tree.get("params", {}), "batch_stats": batch_stats}

    with folders.reading(convert(path, PathOrBucket, "path")) as local:
        checkpoint = find_checkpoint(local, convert(step, int | None, "step"))
    tree = checkpoint.tree()
    return {
        **variables(tree),
        "optimizer_state": tree.get("optimizer_state", {}),
        "global_step": checkpoint.step,
        **({"ema": variables(tree["average"])} if "average" in tree else {}),
    }


def _write(path: Path, checkpoint: Checkpoint) -> None:
    write_tree(path, checkpoint.tree())
    recorded = {"progress": checkpoint.progress, "checksum": checkpoint.checksum()}
    write_atomically(path / _PROGRESS_FILE, json.dumps(recorded, indent=2))
    for written in path.rglob("*"):
        sync(written)


def _sharded_checksum(progress: Mapping[str, Any], paths: Iterable[str]) -> int:
    return zlib.crc32(json.dumps([progress, sorted(paths)], sort_keys=True).encode())
