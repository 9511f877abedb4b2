"""`benchharness list` shows the registered components."""

import functools
import inspect
import json
import sys
import textwrap

from benchharness import registry
from benchharness.cli import shared_flags
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.values import to_plain
from benchharness.registry.signature import REQUIRED
from benchharness.registry.table import Component
from benchharness.storage.files import to_json

USAGE = "list [KIND [NAME]]"


def define_flags(flags: Flags) -> None:
    shared_flags.define_plugin_flag(flags)


def run(flags: Flags, arguments: list[str]) -> None:
    from benchharness.hyperparameters.building import read_recipe, recipe_names

    expect_arguments(arguments, USAGE, 0, 2)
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
