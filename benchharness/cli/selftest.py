"""`benchharness selftest` checks the harness on this machine's devices."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from benchharness.cli.flags import Flags, expect_arguments
from benchharness.cli.terminal import show_findings

if TYPE_CHECKING:
    from benchharness.training.optimizer_check.findings import Finding

USAGE = "selftest"


def define_flags(flags: Flags) -> None:
    """It has none."""


def run(flags: Flags, arguments: list[str]) -> int:
    expect_arguments(arguments, USAGE, 0, 0)
    from benchharness.runtime import process_settings
    from benchharness.selftest.speed import measure_speed

    process_settings.tune()
    with tempfile.TemporaryDirectory(prefix="benchharness-selftest-") as folder:
        all_passed = show_findings(_findings(Path(folder)))
        print(f"speed: {measure_speed(Path(folder))}")
    return 0 if all_passed else 1


def _findings(folder: Path) -> Iterator["Finding"]:
    from benchharness.runtime import devices
    from benchharness.selftest import agreement, problems, resuming

    problems.write_text(folder)
    yield from resuming.check_resuming(folder)
    devices.warn_of_unused_gpu()
    yield agreement.check_sharding(folder)
    yield from agreement.check_attention(folder)
    yield agreement.check_packing(folder)
