"""`benchharness export` writes a study as one archive for a reviewer."""

from pathlib import Path

from benchharness.cli.flags import Flags, expect_arguments
from benchharness.hyperparameters.values import convert

USAGE = "export STUDY_DIR [FLAGS]"


def define_flags(flags: Flags) -> None:
    flags.add("output", "The ZIP file to write. Default: STUDY_DIR.zip.", Path)


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 1, 1)
    from benchharness.studies.provenance.archive import export_study

    print(export_study(convert(arguments[0], Path, "STUDY_DIR"), flags["output"]))
