"""`benchharness score` prints AlgoPerf scores."""

from pathlib import Path

from benchharness.cli.flags import Flags, expect_arguments
from benchharness.hyperparameters.values import convert

USAGE = "score TIMES_CSV"


def define_flags(flags: Flags) -> None:
    pass


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 1, 1)
    from benchharness.analysis.statistics.scoring import read_times, scores
    from benchharness.formats.sheets import to_csv

    table = scores(read_times(convert(arguments[0], Path, "TIMES_CSV")))
    print(to_csv(table.rename_axis("submission").reset_index()), end="")
