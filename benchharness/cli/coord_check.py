"""`benchharness coord_check` tests whether a model's activations stay put as it grows."""

import datetime
import sys
from pathlib import Path

from benchharness.cli import shared_flags, train
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.hyperparameters.values import convert
from benchharness.storage.files import check_writable, to_json
from benchharness.training.options import read_options

USAGE = "coord_check --vary=HPARAM --values=64,128,256,512 [FLAGS OF train]"

_REFUSED = ("external_checkpoint_path", "coordinator_address", "num_processes", "distributed")


def define_flags(flags: Flags) -> None:
    flags.add("vary", "The model's hparam that sets its size, such as width or num_layers.")
    flags.add(
        "values",
        "The sizes, with commas between. Each is trained for num_train_steps, by default 10 here. "
        "The flags of evaluation, checkpoints and stopping have no effect.",
    )
    train.define_flags(flags)


def run(flags: Flags, arguments: list[str]) -> int:
    expect_arguments(arguments, USAGE, 0, 0)
    if not (flags["vary"] and flags["values"]):
        raise InputError(f"--vary and --values are needed. Usage: benchharness {USAGE}")
    if refused := [name for name in _REFUSED if flags[name]]:
        raise InputError(f"coord_check starts new models in one process: leave out --{refused[0]}.")
    key, listed = flags["vary"], flags["values"].strip("[] ").replace(",", " ").split()
    values = convert(listed, tuple[PositiveInt, ...], "--values")
    options = read_options(flags.given("num_train_steps", "data_dir", "download"))
    config, _ = shared_flags.config_and_location_from(flags)
    if flags["dry_run"]:
        print(to_json(config.to_dict()))
        return 0
    folder = flags["experiment_dir"] or Path(
        "runs", f"coord_check-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    )
    check_writable(folder)
    from benchharness.formats.sheets import to_csv
    from benchharness.mup.slopes import MAX_SLOPE, as_png, slopes_of
    from benchharness.runtime import process_settings
    from benchharness.training.coordinates import DEFAULT_STEPS, measure_coordinates

    process_settings.tune()
    sizes = measure_coordinates(config, key, values, options)
    slopes, steps = slopes_of(sizes), options.num_train_steps or DEFAULT_STEPS
    title = f"{config.model.name}, {config.optimizer.name}, {config.training.parameterization}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "coord_check.csv").write_text(to_csv(sizes), encoding="utf-8")
    (folder / "coord_check.png").write_bytes(as_png(sizes, key, steps, title))
    print(slopes.to_string(index=False, float_format="{:+.2f}".format, na_rep="-"))
    growing = int((slopes.trend == "grows").sum())
    print(
        f"\n{growing} of {len(slopes)} layers grow with {key}, by a slope above {MAX_SLOPE}. "
        f"The plot is {folder / 'coord_check.png'}.",
        file=sys.stderr,
    )
    return int(growing > 0)
