"""`benchharness check` tests an optimizer."""

from benchharness.cli import shared_flags
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.cli.terminal import show_findings
from benchharness.errors import InputError
from benchharness.hyperparameters.merging import expand

USAGE = "check --optimizer=NAME [--plugin=FILE] [--hparam_overrides=JSON]"


def define_flags(flags: Flags) -> None:
    flags.add("optimizer", "The registered name. Exits with 1 if it fails a check.")
    flags.add_json("hparam_overrides", 'Its hparams, as {"opt_hparams.beta1": 0.5}.')
    shared_flags.define_plugin_flag(flags)


def run(flags: Flags, arguments: list[str]) -> int:
    expect_arguments(arguments, USAGE, 0, 0)
    if flags["optimizer"] is None:
        raise InputError(f"--optimizer is missing. Usage: benchharness {USAGE}")
    from benchharness.bridges.algoperf.loading import BRIDGE
    from benchharness.hyperparameters.building import build_hparams
    from benchharness.hyperparameters.config import read_config
    from benchharness.runtime import process_settings
    from benchharness.training.optimizer_check.findings import check_optimizer

    process_settings.tune()
    shared_flags.load_plugins_from(flags)
    overrides = expand(flags["hparam_overrides"] or {}, "hparam_overrides")
    hparams = build_hparams(hparam_overrides=overrides | flags.given("optimizer"))
    config = read_config(hparams)
    if config.optimizer.component.bridge == BRIDGE:
        raise InputError(
            f"{config.optimizer.name} is an AlgoPerf submission, which needs a model and data. Try "
            "it on digits instead: benchharness train --num_train_steps=100 --experiment_dir=DIR "
            f"""--plugin=FILE --hparam_overrides='{{"optimizer": "{config.optimizer.name}"}}'"""
        )
    return 0 if show_findings(check_optimizer(config)) else 1
