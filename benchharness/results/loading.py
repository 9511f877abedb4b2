"""Every trial's measurements under a folder, as one table."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchharness.errors import InputError
from benchharness.formats.documents import PathLike
from benchharness.formats.locations import PathOrBucket
from benchharness.hyperparameters.values import convert
from benchharness.plan.manifest import is_study, read_manifest
from benchharness.results.records import Record, find_trials, read_record
from benchharness.results.study_results import load_results
from benchharness.storage.buckets import folders


def load_measurements(*directories: PathLike) -> pd.DataFrame:
    """Loads the measurements of many trials as one table.

    Args:
        *directories: Trials, studies, or folders that have trials anywhere below them.

    Returns:
        One row for each report of each trial. Beside the columns of `measurements.csv`, a row has
        `trial_dir`, `status` and the trial's hparams under dotted names, such as
        `lr_hparams.base_lr`. The trials in a study's current plan also have `workload`,
        `algorithm`, `phase` and `repeat`.

    Example:
        >>> import benchharness as bh
        >>> _ = list(bh.train(bh.build_hparams(), "runs/measured/1", num_train_steps=2))
        >>> bh.load_measurements("runs/measured")[["global_step", "status"]].values.tolist()
        [[1, 'done'], [2, 'done']]
    """
    given = [convert(each, PathOrBucket, "a directory of trials") for each in directories]
    with folders.reading_all(given) as local:
        return _load(local)


def _load(directories: Iterable[Path]) -> pd.DataFrame:
    paths, read = trial_paths(directories), functools.cache(read_record)
    roles = {
        run.record.path: {
            "workload": run.workload.name,
            "algorithm": run.algorithm,
            "phase": run.phase,
            "repeat": run.repeat,
        }
        for root in studies_of(paths)
        for run in load_results(root, read_manifest(root), read).runs
    }
    records = [record for record in map(read, paths) if len(record.reports)]
    if not records:
        return pd.DataFrame(columns=["global_step", "trial_dir", "status"])
    reports = pd.concat([record.reports for record in records], ignore_index=True)
    about = pd.DataFrame([_about(record) | roles.get(record.path, {}) for record in records])
    about = about.drop(columns=reports.columns, errors="ignore")
    owners = np.repeat(np.arange(len(records)), [len(record.reports) for record in records])
    return pd.concat([reports, about.take(owners).reset_index(drop=True)], axis=1)


def trial_paths(directories: Iterable[PathLike]) -> list[Path]:
    """Each trial once, even if the directories overlap."""
    found: dict[Path, Path] = {}
    for directory in directories:
        root = convert(directory, Path, "a directory of trials")
        if not root.exists():
            raise InputError(f"{root} does not exist.")
        if root.is_file() and root.suffix.lower() in (".yaml", ".yml", ".json", ".html"):
            raise InputError(f"{root} holds no measurements. Name the experiment's directory.")
        if not (paths := list(find_trials(root))):
            raise InputError(f"there is no trial in {root}: no folder has a measurements.csv.")
        for path in paths:
            found.setdefault(path.resolve(), path)
    if not found:
        raise InputError("name at least one directory of trials.")
    return list(found.values())


def studies_of(trials: Iterable[Path]) -> list[Path]:
    """The studies that `trials` belong to. A trial is in STUDY/trials/WORKLOAD/ALGORITHM/."""
    return sorted(filter(is_study, {path.parents[3] for path in trials if len(path.parents) > 3}))


def _about(record: Record) -> dict[str, Any]:
    return record.hparams | {
        "trial_dir": folders.with_urls(str(record.path)),
        "status": record.status,
    }
