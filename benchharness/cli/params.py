"""`benchharness params` lists a model's tensors with their roles."""

from benchharness.cli import cost, shared_flags
from benchharness.cli.flags import Flags, expect_arguments

USAGE = "params [FLAGS]"

define_flags = cost.define_flags


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 0, 0)
    from benchharness.formats.sheets import to_csv
    from benchharness.training.inspection import parameter_table

    print(to_csv(parameter_table(*shared_flags.config_and_location_from(flags))), end="")
