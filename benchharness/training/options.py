"""How a trial is run and observed, as opposed to what it computes."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from benchharness.errors import InputError, suggestion
from benchharness.formats.locations import PathOrBucket, is_in_bucket, refuse_url
from benchharness.hyperparameters.bounds import Check, Count, NonNegative, Positive, PositiveInt
from benchharness.hyperparameters.values import convert_all
from benchharness.registry.signature import read_schema
from benchharness.storage.trackers.protocol import TrackerName, check_installed

Step = Annotated[int, Check("from 0 to 2^31 - 1", lambda step: 0 <= step < 2**31)]
CountOrAutomatic = Annotated[int, Check("at least 0, or -1 for automatic", lambda n: n >= -1)]

EVALUATION = ("eval_batch_size", "eval_num_batches", "test_num_batches", "eval_train_num_batches")
"""The options that choose the examples that are evaluated."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingMetrics:
    """Which norms each report gives for every tensor."""

    enable_gradient_norms: bool = False
    enable_update_norms: bool = False
    enable_param_norms: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The keywords of `train`, and the flags of the same names."""

    num_train_steps: Step | None = None
    eval_frequency: PositiveInt | None = None
    eval_steps: tuple[Step, ...] = ()
    eval_batch_size: PositiveInt | None = None
    eval_num_batches: Count | None = None
    test_num_batches: Count | None = None
    eval_train_num_batches: Count | None = None
    checkpoint_steps: tuple[Step, ...] = ()
    checkpoint_frequency_secs: NonNegative = 60.0
    external_checkpoint_path: PathOrBucket | None = None
    early_stopping_target_name: str | None = None
    early_stopping_target_value: float | None = None
    early_stopping_mode: Literal["above", "greater", "below", "less"] | None = None
    early_stopping_patience: PositiveInt | None = None
    max_train_secs: Positive | None = None
    callback_configs: tuple[Mapping[str, Any], ...] = ()
    training_metrics_config: TrainingMetrics = dataclasses.field(default_factory=TrainingMetrics)
    tensorboard: bool = False
    tracker: tuple[TrackerName, ...] = ()
    profile_steps: tuple[Step, ...] = ()
    data_dir: Path | None = None
    download: bool = False
    num_tf_data_prefetches: CountOrAutomatic = -1
    num_device_prefetches: CountOrAutomatic = -1
    num_tf_data_map_parallel_calls: CountOrAutomatic = -1
    plugin: tuple[str | Path, ...] = ()
    allow_code_change: bool = False
    coordinator_address: str | None = None
    num_processes: PositiveInt | None = None
    process_id: Count | None = None
    distributed: bool = False

    @property
    def prefetching(self) -> tuple[int, int, int]:
        """Reading threads, and the batches that wait on the host and on the device."""
        threads = self.num_tf_data_map_parallel_calls
        return threads, self.num_tf_data_prefetches, self.num_device_prefetches

    def __post_init__(self) -> None:
        watching = self.early_stopping_target_name is not None
        has_mode = self.early_stopping_mode is not None
        has_rule = (self.early_stopping_target_value, self.early_stopping_patience) != (None, None)
        if not watching == has_mode == has_rule:
            raise InputError(
                "early stopping needs early_stopping_target_name, early_stopping_mode, and "
                "early_stopping_target_value or early_stopping_patience."
            )
        check_installed(self.tracker)
        profiled = self.profile_steps
        if profiled and (len(profiled) != 2 or profiled[0] >= profiled[1]):
            raise InputError("profile_steps must be two steps, START,STOP, with START below STOP.")


def _with_lone_names_listed(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`plugin` and `tracker` take one name in place of a list."""
    return {
        key: [value]
        if key in ("plugin", "tracker") and isinstance(value, str | os.PathLike)
        else value
        for key, value in keywords.items()
    }


def read_options(keywords: Mapping[str, Any]) -> RunOptions:
    """Checks the keywords of `train`. None stands for the default, and paths become absolute."""
    schema = read_schema(RunOptions)
    for key in keywords:
        if key not in schema:
            raise InputError(f"{key} is not an option of train.{suggestion(key, schema)}")
    given = _with_lone_names_listed({k: v for k, v in keywords.items() if v is not None})
    for key in ("eval_steps", "checkpoint_steps", "profile_steps"):
        if isinstance(given.get(key), str):
            given[key] = given[key].strip("[] ").replace(",", " ").split()
        elif isinstance(given.get(key), range | set):
            given[key] = sorted(given[key])
        elif isinstance(given.get(key), int):
            given[key] = [given[key]]
    if "data_dir" not in given and (default := os.environ.get("TFDS_DATA_DIR")):
        try:
            refuse_url(default, "TFDS_DATA_DIR")
            given["data_dir"] = default
        except InputError as error:  # It may be set for other programs, and not be needed here.
            warnings.warn(f"{error} It is ignored.")
    values = convert_all(given, schema, "train")
    paths = {key: value for key, value in values.items() if isinstance(value, Path)}
    values |= {key: path.absolute() for key, path in paths.items() if not is_in_bucket(path)}
    return RunOptions(**values)
