"""`benchharness eval` evaluates a checkpoint."""

from pathlib import Path

from benchharness.cli import shared_flags
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.cli.terminal import show_devices
from benchharness.hyperparameters.bounds import Count
from benchharness.hyperparameters.values import convert
from benchharness.storage.files import to_json

USAGE = "eval TRIAL_DIR [FLAGS]"


def define_flags(flags: Flags) -> None:
    flags.add("step", "Default: the newest checkpoint. Flags left out are as in training.", Count)
    shared_flags.define_evaluation_flags(flags)
    shared_flags.define_data_flag(flags)
    shared_flags.define_plugin_flag(flags)


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 1, 1)
    trial = convert(arguments[0], Path, "TRIAL_DIR")
    from benchharness.runtime import process_settings
    from benchharness.training.saved_trial import evaluate_checkpoint

    process_settings.tune()
    shared_flags.load_plugins_from(flags)
    show_devices()
    options = flags.given("data_dir", *shared_flags.EVALUATION)
    print(to_json(evaluate_checkpoint(trial, flags["step"], **options)))
