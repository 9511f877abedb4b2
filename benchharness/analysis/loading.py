"""Every trial's measurements under a folder, as one table."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchharness.documents import PathLike
from benchharness.errors import InputError
from benchharness.hyperparameters.merging import flatten
from benchharness.hyperparameters.values import to_plain
from benchharness.storage.measurements import whole_lines
from benchharness.storage.trial import TrialDirectory


def load_measurements(*directories: PathLike) -> pd.DataFrame:
    """One row for each report of each trial at or below `directories`.

    Beside the columns of `measurements.csv`, a row has `trial_dir`, `status` and the trial's
    hparams under dotted names, such as `lr_hparams.base_lr`.
    """
    tables = []
    for directory in directories:
        trials = list(find_trials(Path(directory).expanduser()))
        if not trials:
            raise InputError(f"there is no trial in {directory}.")
        tables += [_table(trial) for trial in trials if trial.measurements_file.exists()]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def find_trials(root: Path) -> Iterator[TrialDirectory]:
    for folder, subfolders, files in os.walk(root):
        subfolders.sort()
        if "meta_data.json" in files:
            subfolders.clear()
            yield TrialDirectory(Path(folder))


def _table(trial: TrialDirectory) -> pd.DataFrame:
    text = io.StringIO(whole_lines(trial.measurements_file))
    table = pd.read_csv(text)
    about = {"trial_dir": str(trial.path), "status": trial.read_metadata()["status"]}
    about |= {k: v for k, v in flatten(to_plain(trial.read_hparams())).items() if v != {}}
    constant = {key: [value] * len(table) for key, value in about.items() if key not in table}
    return pd.concat([table, pd.DataFrame(constant)], axis=1)
