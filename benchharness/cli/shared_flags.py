"""Flags that several commands have."""

from pathlib import Path
from typing import Any

from benchharness.cli.flags import JSON, Flag, Flags
from benchharness.cli.terminal import show_devices
from benchharness.registry.plugins import load_plugins

HPARAMS = (
    Flag("model", "Default: fully_connected."),
    Flag("dataset", "Default: digits."),
    Flag("initializer", "Default: noop."),
    Flag("loss", "Default: the dataset's own."),
    Flag("metrics", "The metric bundle. Default: the dataset's own."),
    Flag("hparam_file", "A JSON or YAML file of hparams, or a recipe's name."),
    Flag(
        "hparam_overrides", 'JSON that wins over the file, as {"lr_hparams.base_lr": 0.01}.', JSON
    ),
)
EVALUATION = (
    Flag("eval_batch_size", "Default: batch_size.", int),
    Flag("eval_num_batches", "Batches of valid and of test; 0 skips them. Default: all.", int),
    Flag("test_num_batches", "Batches of test; 0 skips it. Default: eval_num_batches.", int),
    Flag(
        "eval_train_num_batches",
        "Batches of train; 0 skips it. Default: as many examples as valid.",
        int,
    ),
)
DATA_DIR = Flag("data_dir", "The dataset's folder or file. Default: $TFDS_DATA_DIR.", Path)
PLUGIN = Flag(
    "plugin", "A .py file or module that registers components. Repeatable.", tuple[str, ...]
)
TRACKER = Flag("tracker", "Also send the reports to wandb or mlflow. Repeatable.", tuple[str, ...])


def hparams_from(flags: Flags) -> Any:
    from benchharness.hyperparameters.building import build_hparams

    return build_hparams(**flags.given(*(flag.name for flag in HPARAMS)))


def config_and_location_from(flags: Flags) -> tuple[Any, Any]:
    from benchharness.datasets.core.dataset import Location
    from benchharness.hyperparameters.config import read_config
    from benchharness.training.options import read_options

    load_plugins_from(flags)
    config = read_config(hparams_from(flags))
    return config, Location(read_options(flags.given("data_dir")).data_dir)


def load_plugins_from(flags: Flags) -> None:
    load_plugins(flags["plugin"] or ())


def prepare_to_measure(flags: Flags) -> None:
    """Sets up the process for a command that runs a stored trial's model."""
    from benchharness.runtime import process_settings

    process_settings.tune()
    load_plugins_from(flags)
    show_devices()
