"""The engines that a workload's `engine` can name."""

import pkgutil

from benchharness.engines.protocol import Engine
from benchharness.errors import InputError, suggestion

ENGINES: dict[str, str | type[Engine]] = {
    "trainer": "benchharness.engines.trainer.engine:TrainerEngine",
    "command": "benchharness.engines.command.engine:CommandEngine",
}
"""A built-in one is imported only when a study uses it. A plugin may add a class."""


def engine_named(name: str) -> type[Engine]:
    if name not in ENGINES:
        raise InputError(f"there is no engine named {name!r}.{suggestion(name, ENGINES)}")
    entry = ENGINES[name]
    return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
