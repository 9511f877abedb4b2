"""The commands that describe and test components, and the harness itself."""

import functools
import inspect
import json
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from benchharness import registry
from benchharness.cli import shared_flags
from benchharness.cli.flags import JSON, Flag, Flags, command
from benchharness.cli.terminal import show_findings
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.hyperparameters.merging import expand, flatten
from benchharness.hyperparameters.values import to_plain
from benchharness.registry.signature import REQUIRED
from benchharness.registry.table import Component
from benchharness.storage.files import to_json

if TYPE_CHECKING:
    from benchharness.training.optimizer_check.findings import Finding


@command(
    "list [KIND [NAME]]",
    "Show the registered names, or one component's hparams",
    shared_flags.PLUGIN,
)
def list_components(flags: Flags, *arguments: str) -> None:
    from benchharness.hyperparameters.building import read_recipe, recipe_names

    shared_flags.load_plugins_from(flags)
    kinds = {kind: table.names for kind, table in registry.TABLES.items()}
    kinds["recipes"] = recipe_names
    if arguments and arguments[0] not in kinds:
        raise InputError(
            f"{arguments[0]} is not one of {', '.join(kinds)}.{suggestion(arguments[0], kinds)}"
        )
    match arguments:
        case []:
            for kind, names in kinds.items():
                print(textwrap.fill(f"{kind}: {', '.join(names())}", 96, subsequent_indent="    "))
            print(_libraries())
        case [kind]:
            print(*kinds[kind](), sep="\n")
            if kind == "optimizers":  # On stderr, so that stdout stays one name a line.
                print(_libraries(), file=sys.stderr)
        case ["optimizers", name] if listed := registry.optimizers.library_names(name):
            print(*listed, sep="\n")
        case ["recipes", name]:
            print(to_json(read_recipe(name)))
        case [kind, name]:
            print(_describe(registry.TABLES[kind].component(name)))


def _libraries() -> str:
    libraries = registry.optimizers.libraries()
    commands = " or ".join(f"`benchharness list optimizers {name}`" for name in libraries)
    return f"Libraries have more optimizers: {commands}."


def _describe(component: Component) -> str:
    function = component.function
    while isinstance(function, functools.partial) and "__doc__" not in vars(function):
        function = function.func
    lines = [f"{component.name}: {inspect.getdoc(function) or ''}", ""]
    for key, hparam in component.schema.items():
        default = (
            "(required)" if hparam.default is REQUIRED else json.dumps(to_plain(hparam.default))
        )
        lines.append(f"  {key} = {default}")
    if component.adapted.takes_any:
        lines.append("  Any name under opt_hparams is passed on.")
    elif not component.schema:
        lines.append("  It has no hparams.")
    if component.suggests:
        lines += ["", f"Suggests {json.dumps(to_plain(component.suggests))}"]
    return "\n".join(lines)


@command(
    "check --optimizer=NAME [--plugin=FILE] [--hparam_overrides=JSON]",
    "Test an optimizer before spending compute on it",
    Flag("optimizer", "The registered name. Exits with 1 if it fails a check."),
    Flag("hparam_overrides", 'Its hparams, as {"opt_hparams.beta1": 0.5}.', JSON),
    shared_flags.PLUGIN,
)
def check(flags: Flags) -> int:
    from benchharness.bridges.algoperf.loading import BRIDGE
    from benchharness.engines.trainer.presets import searched_values
    from benchharness.hyperparameters.building import build_hparams
    from benchharness.hyperparameters.config import read_config
    from benchharness.runtime import process_settings
    from benchharness.training.optimizer_check.findings import check_optimizer

    process_settings.tune()
    shared_flags.load_plugins_from(flags)
    overrides = expand(flags["hparam_overrides"] or {}, "hparam_overrides")
    hparams = build_hparams(hparam_overrides=overrides | flags.given("optimizer"))
    config = read_config(hparams)
    if config.optimizer.component.bridge == BRIDGE:
        raise InputError(
            f"{config.optimizer.name} is an AlgoPerf submission, which needs a model and data. Try "
            "it on digits instead: benchharness train --num_train_steps=100 --experiment_dir=DIR "
            f"""--plugin=FILE --hparam_overrides='{{"optimizer": "{config.optimizer.name}"}}'"""
        )
    searched = searched_values(config.optimizer, held=flatten(overrides.get("opt_hparams", {})))
    return 0 if show_findings(check_optimizer(config, searched)) else 1


@command(
    "cost [FLAGS]",
    "Count a model's parameters, compute and memory",
    *shared_flags.HPARAMS,
    shared_flags.DATA_DIR,
    shared_flags.PLUGIN,
    Flag("device", "h100: also compile the step for that GPU, which need not be here."),
    Flag("num_devices", "How many of them. Default: 1.", PositiveInt),
)
def cost(flags: Flags) -> None:
    if flags["num_devices"] and not flags["device"]:
        raise InputError("--num_devices needs --device, such as --device=h100.")
    from benchharness.runtime import process_settings
    from benchharness.training.inspection import device_cost, model_cost

    process_settings.use_only_cpu()
    problem, on_device = shared_flags.config_and_location_from(flags), {}
    if flags["device"]:
        on_device = device_cost(*problem, flags["device"], flags["num_devices"] or 1)
    print(to_json(model_cost(*problem) | on_device))


@command("params [FLAGS]", "List a model's tensors with their roles, as CSV", *cost.flags)
def params(flags: Flags) -> None:
    from benchharness.formats.sheets import to_csv
    from benchharness.training.inspection import parameter_table

    print(to_csv(parameter_table(*shared_flags.config_and_location_from(flags))), end="")


@command("selftest", "Check resuming, sharding, packing and speed on these devices")
def selftest(flags: Flags) -> int:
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
