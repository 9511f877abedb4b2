"""Writes and reads checkpoints: an Orbax tree of host arrays, with `progress.json` beside it.

A checkpoint is written under a temporary name and renamed once it is on the disk. A checksum
detects later damage.
"""

import contextlib
import dataclasses
import errno
import importlib
import json
import os
import re
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from benchharness.errors import InputError
from benchharness.formats.documents import PathLike
from benchharness.hyperparameters.values import convert
from benchharness.params.paths import by_path
from benchharness.storage.files import WriteError, sync, write_atomically
from benchharness.storage.trial import TrialDirectory, checkpoint_step, checkpoints_in

_PROGRESS_FILE = "progress.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The training state's arrays by path, and the counters that the host keeps."""

    arrays: Mapping[str, np.ndarray]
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


def prepare_saving() -> None:
    """Imports Orbax, which is slow, so that the first save takes no longer than the others."""
    importlib.import_module("benchharness.storage.orbax_trees")


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int | None = None) -> None:
    """Writes `folder/ckpt_STEP`; then, with `keep`, deletes all but that many of the newest."""
    final, staging = folder / f"ckpt_{checkpoint.step}", folder / ".staging"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        _write(staging / "new", checkpoint)
        if final.exists():
            final.rename(staging / "replaced")
        (staging / "new").rename(final)
        sync(folder)
        for old in list(checkpoints_in(folder).values())[:-keep] if keep else []:
            old.rename(staging / old.name)  # So that none is ever seen half deleted.
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise WriteError.about(final, _cause(error)) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        recorded = json.loads((path / _PROGRESS_FILE).read_bytes())
        with _plainly_named(path) as plain, _checkpointer() as checkpointer:
            arrays = by_path(checkpointer.restore(plain))
        arrays = {name: np.asarray(array) for name, array in arrays.items()}
        checkpoint = Checkpoint(arrays, recorded["progress"], path)
        if checkpoint.checksum() != recorded["checksum"]:
            raise ValueError("its checksum does not match")
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, a bare Exception too.
        raise InputError(f"the checkpoint {path} is damaged: {_cause(error)}.") from error
    return checkpoint


def read_newest(paths: Iterable[Path]) -> Checkpoint | None:
    """The first undamaged checkpoint of `paths`, with a warning for each damaged one before it."""
    failures = []
    for path in paths:
        try:
            checkpoint = read_checkpoint(path)
        except InputError as error:
            failures.append(error)
            continue
        for failure in failures:
            warnings.warn(f"{failure} Using {path} instead.", stacklevel=1)
        return checkpoint
    if failures:
        raise InputError(
            f"{failures[0]} No earlier one is whole. Restore it from a copy, or delete the damaged "
            "checkpoints to train again from the start."
        )
    return None


def find_checkpoint(path: Path, step: int | None = None) -> Checkpoint:
    """`path` is a checkpoint, or a trial whose newest checkpoint or the one at `step` is read."""
    if step is None and checkpoint_step(path) is not None and path.exists():
        return read_checkpoint(path)
    trial = TrialDirectory.containing(path)
    trial.read_metadata()
    if step is not None:
        return read_checkpoint(trial.checkpoint_at(step))
    newest = read_newest(list(checkpoints_in(path).values())[::-1] or trial.checkpoints())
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

    checkpoint = find_checkpoint(convert(path, Path, "path"), convert(step, int | None, "step"))
    tree = checkpoint.tree()
    return {
        **variables(tree),
        "optimizer_state": tree.get("optimizer_state", {}),
        "global_step": checkpoint.step,
        **({"ema": variables(tree["average"])} if "average" in tree else {}),
    }


def _write(path: Path, checkpoint: Checkpoint) -> None:
    with _plainly_named(path) as plain, _checkpointer() as checkpointer:
        checkpointer.save(plain, checkpoint.tree())
    recorded = {"progress": checkpoint.progress, "checksum": checkpoint.checksum()}
    write_atomically(path / _PROGRESS_FILE, json.dumps(recorded, indent=2))
    for written in path.rglob("*"):
        sync(written)


@contextlib.contextmanager
def _plainly_named(path: Path) -> Iterator[Path]:
    """`path`, through a link if Orbax could misread it: it takes a backslash for a slash."""
    folder = path.parent.resolve()
    if re.fullmatch(r"(/\.?[\w-]+)+", str(folder), re.ASCII):
        yield folder / path.name
        return
    with tempfile.TemporaryDirectory() as temporary:
        (link := Path(temporary, "link")).symlink_to(folder)
        yield link / path.name


def _checkpointer() -> contextlib.AbstractContextManager:
    from benchharness.storage import orbax_trees  # Orbax is slow to import.

    return orbax_trees.checkpointer()


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if system_error := re.search(r"os_error_code='(\d+)'", str(error)):  # From TensorStore.
        return os.strerror(int(system_error[1]))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return os.strerror(error.errno)
    return str(error).split("\n")[0].split(" [")[0].rstrip(".")[:300] or type(error).__name__
