"""`benchharness cost` counts a model's parameters, compute and memory."""

from benchharness.cli import shared_flags
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.storage.files import to_json

USAGE = "cost [FLAGS]"


def define_flags(flags: Flags) -> None:
    shared_flags.define_hparam_flags(flags)
    shared_flags.define_data_flag(flags)
    shared_flags.define_plugin_flag(flags)


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 0, 0)
    from benchharness.training.inspection import model_cost

    print(to_json(model_cost(*shared_flags.config_and_location_from(flags))))
