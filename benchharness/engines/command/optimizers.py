"""The names of the optimizers that can take the place of a script's."""

import sys
from pathlib import Path
from typing import Any

from benchharness import registry
from benchharness.bridges.file_names import split_name
from benchharness.bridges.pytorch.in_script.channel import THAT_WORK, only_for_jax
from benchharness.errors import InputError, suggestion
from benchharness.registry import plugins

OWN = "script"
"""As an optimizer or a schedule: the one that the script has."""
_BUILT_IN = {"adamw": "adamw", "adam": "adamw", "muon": "muon"}
ONLY_FOR_JAX = (
    *("adabelief", "adafactor", "adagrad", "ademamix", "distributed_shampoo", "fromage"),
    *("kitchen_sink", "kl_shampoo", "kron", "lamb", "lars", "lion", "mars", "momentum", "nadamw"),
    *("nesterov", "normuon", "prodigy", "rmsprop", "schedule_free_adamw", "schedule_free_sgd"),
    *("scion", "sgd", "shampoo", "soap"),
)
"""Asking the registry would import JAX."""


def is_optimizer_name(label: str) -> bool:
    is_known = label.casefold() in (*_BUILT_IN, *ONLY_FOR_JAX)
    return is_known or label.startswith(("torch.optim.", "optax.")) or bool(split_name(label))


def locate(name: str, base: Path) -> dict[str, Any]:
    """The arguments of `in_script.choosing.choose`. A file is relative to `base`, or a plugin."""
    if name.casefold() in _BUILT_IN or name.startswith("torch.optim."):
        return {"name": _BUILT_IN.get(name.casefold(), name), "file": None, "member": None}
    if parts := split_name(name):
        file = base / Path(parts[0]).expanduser()
        if not file.is_file() and (module := plugins.loaded_file(parts[0])):
            file = Path(module.__file__ or "")
        if not file.is_file():
            raise InputError(f"the optimizer's file {file} does not exist.")
        return {"name": name, "file": str(file), "member": parts[1]}
    if is_optimizer_name(name):
        raise InputError(only_for_jax(name))
    if name not in registry.optimizers.names():
        hint = suggestion(name, _BUILT_IN)
        raise InputError(
            f"there is no optimizer named {name!r}.{hint} A script can run {THAT_WORK}."
        )
    component = registry.optimizers.component(name)
    if component.bridge != "PyTorch":
        raise InputError(only_for_jax(name))
    if not plugins.plugins_named([component.plugin]):
        raise InputError(
            f"the script's process cannot load {name}. Put it in a .py file, and name that."
        )
    return {"name": name, "file": sys.modules[component.plugin or ""].__file__, "member": name}
