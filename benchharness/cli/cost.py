"""`benchharness cost` counts a model's parameters, compute and memory."""

from benchharness.cli import shared_flags
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.storage.files import to_json

USAGE = "cost [FLAGS]"


def define_flags(flags: Flags) -> None:
    shared_flags.define_hparam_flags(flags)
    shared_flags.define_data_flag(flags)
    shared_flags.define_plugin_flag(flags)
    flags.add("device", "h100: also compile the step for that GPU, which need not be here.")
    flags.add("num_devices", "How many of them. Default: 1.", PositiveInt)


def run(flags: Flags, arguments: list[str]) -> None:
    expect_arguments(arguments, USAGE, 0, 0)
    if flags["num_devices"] and not flags["device"]:
        raise InputError("--num_devices needs --device, such as --device=h100.")
    from benchharness.training.inspection import device_cost, model_cost

    problem, on_device = shared_flags.config_and_location_from(flags), {}
    if flags["device"]:
        on_device = device_cost(*problem, flags["device"], flags["num_devices"] or 1)
    print(to_json(model_cost(*problem) | on_device))
