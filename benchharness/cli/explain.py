"""`benchharness explain` measures how a study's selected runs differ."""

import sys
from pathlib import Path
from typing import Any

from benchharness.cli import shared_flags
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.cli.terminal import show_devices
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.hyperparameters.values import convert

USAGE = "explain STUDY_DIR [FLAGS]"


def define_flags(flags: Flags) -> None:
    about = "Replay only this workload, or those that match a pattern with *. May be repeated."
    flags.add("workload", about, tuple[str, ...])
    flags.add("num_repeats", "Replay only this many of each search's repeats.", PositiveInt)
    flags.add("data_dir", "Where the data is now, if it has moved.", Path)
    shared_flags.define_plugin_flag(flags)
    flags.add("allow_code_change", "Replay although a plugin's source has changed.", bool)


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 1, 1)
    directory = convert(arguments[0], Path, "STUDY_DIR")
    from benchharness.analysis.report.writing import write_report
    from benchharness.explanation.study import explain_study
    from benchharness.runtime import process_settings

    process_settings.tune()
    shared_flags.load_plugins_from(flags)
    show_devices()
    explain_study(
        directory,
        flags["data_dir"],
        bool(flags["allow_code_change"]),
        _show,
        flags["workload"] or (),
        flags["num_repeats"],
    )
    print(write_report([directory]).text)


def _show(run: Any, number: int, count: int) -> None:
    print(f"replay {number}/{count}  {run.algorithm} on {run.workload.name}", file=sys.stderr)
