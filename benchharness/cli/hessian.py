"""`benchharness hessian` measures curvature at a trial's checkpoints."""

import sys
from pathlib import Path

from benchharness.cli import shared_flags
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.cli.terminal import show_devices
from benchharness.errors import InputError

USAGE = "hessian --checkpoint_dir=DIR [FLAGS]"


def define_flags(flags: Flags) -> None:
    flags.add("checkpoint_dir", "A trial's directory, or its checkpoints/.", Path)
    flags.add_json(
        "hessian_eval_config", "JSON; `benchharness list callbacks hessian` has the keys."
    )
    flags.add("min_global_step", "The first step to measure.", int)
    flags.add("max_global_step", "Measure only steps below this.", int)
    shared_flags.define_data_flag(flags)
    shared_flags.define_plugin_flag(flags)


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 0, 0)
    if flags["checkpoint_dir"] is None:
        raise InputError(f"--checkpoint_dir is missing. Usage: benchharness {USAGE}")
    from benchharness.curvature.checkpoints import measure_checkpoints
    from benchharness.runtime import process_settings

    process_settings.tune()
    shared_flags.load_plugins_from(flags)
    show_devices()
    steps = flags["min_global_step"], flags["max_global_step"]
    table = measure_checkpoints(
        flags["checkpoint_dir"], flags["hessian_eval_config"], steps, flags["data_dir"], _show
    )
    print(table.to_csv(index=False), end="")


def _show(row: dict[str, float]) -> None:
    columns = [key for key in ("max_eig_hess", "min_eig_hess", "max_eig_precond") if key in row]
    values = "".join(f"  {key} {row[key]:.4g}" for key in columns)
    print(f"step {row['step']}{values}", file=sys.stderr, flush=True)
