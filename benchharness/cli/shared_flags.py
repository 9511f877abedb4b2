"""Flags that several commands have."""

from pathlib import Path
from typing import Any

from benchharness.cli.flags import Flags
from benchharness.registry.plugins import load_plugins

_NAMES = {
    "model": "Default: fully_connected.",
    "dataset": "Default: digits.",
    "initializer": "Default: noop.",
    "loss": "Default: the dataset's own.",
    "metrics": "The metric bundle. Default: the dataset's own.",
    "hparam_file": "A JSON or YAML file of hparams, or a recipe's name.",
}

EVALUATION = {
    "eval_batch_size": "Default: batch_size.",
    "eval_num_batches": "Batches of valid and of test; 0 skips them. Default: all.",
    "test_num_batches": "Batches of test; 0 skips it. Default: eval_num_batches.",
    "eval_train_num_batches": "Batches of train; 0 skips it. Default: as many examples as valid.",
}


def define_hparam_flags(flags: Flags) -> None:
    for name, description in _NAMES.items():
        flags.add(name, description)
    flags.add_json(
        "hparam_overrides", 'JSON that wins over the file, as {"lr_hparams.base_lr": 0.01}.'
    )


def hparams_from(flags: Flags) -> Any:
    from benchharness.hyperparameters.building import build_hparams

    return build_hparams(**flags.given(*_NAMES, "hparam_overrides"))


def config_and_location_from(flags: Flags) -> tuple[Any, Any]:
    from benchharness.datasets.core.dataset import Location
    from benchharness.hyperparameters.config import read_config
    from benchharness.training.options import read_options

    load_plugins_from(flags)
    return read_config(hparams_from(flags)), Location(
        read_options(flags.given("data_dir")).data_dir
    )


def define_evaluation_flags(flags: Flags) -> None:
    for name, description in EVALUATION.items():
        flags.add(name, description, int)


def define_data_flag(flags: Flags) -> None:
    flags.add("data_dir", "The dataset's folder or file. Default: $TFDS_DATA_DIR.", Path)


def define_plugin_flag(flags: Flags) -> None:
    description = "A .py file or module that registers components. Repeatable."
    flags.add("plugin", description, tuple[str, ...])


def define_tracker_flag(flags: Flags) -> None:
    flags.add("tracker", "Also send the reports to wandb or mlflow. Repeatable.", tuple[str, ...])


def load_plugins_from(flags: Flags) -> None:
    load_plugins(flags["plugin"] or ())
