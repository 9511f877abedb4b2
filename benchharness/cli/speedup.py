"""`benchharness speedup` prints speed-ups over a baseline."""

from pathlib import Path

from benchharness.cli.flags import Flags, expect_arguments
from benchharness.errors import InputError
from benchharness.hyperparameters.values import convert

USAGE = "speedup LOSSES_CSV --baseline=NAME"


def define_flags(flags: Flags) -> None:
    flags.add("baseline", "The algorithm whose losses the others are measured against.")


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 1, 1)
    if not flags["baseline"]:
        raise InputError(f"--baseline is missing. Usage: benchharness {USAGE}")
    from benchharness.analysis.statistics.scaling.losses_file import read_losses, speedups_of
    from benchharness.formats.sheets import to_csv

    losses = read_losses(convert(arguments[0], Path, "LOSSES_CSV"))
    print(to_csv(speedups_of(losses, flags["baseline"])), end="")
