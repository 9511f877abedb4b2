"""`benchharness report` writes a report."""

from pathlib import Path

from benchharness.cli.flags import Flags, expect_arguments
from benchharness.hyperparameters.values import convert

USAGE = "report DIR... [FLAGS]"


def define_flags(flags: Flags) -> None:
    flags.add("output_dir", "Where the report goes. Default: the first DIR.", Path)


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 1, None)
    from benchharness.analysis.report.writing import write_report

    directories = [convert(argument, Path, "DIR") for argument in arguments]
    print(write_report(directories, flags["output_dir"]).text)
