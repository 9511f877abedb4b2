"""The keys of a workload that has a `command`."""

import dataclasses
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchharness.engines.command.placeholders import Template
from benchharness.engines.command.sources import code_of
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Positive, PositiveInt
from benchharness.plan.entries import EngineSettings
from benchharness.plan.fields import read_fields, relative_to
from benchharness.registry.signature import read_schema


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Written:
    command: Any
    num_train_steps: PositiveInt
    workdir: Path = Path()
    read: Mapping[str, str] = dataclasses.field(default_factory=dict)
    depends_on: tuple[Path, ...] | Path = ()
    steps_per_epoch: PositiveInt | None = None
    max_train_secs: Positive | None = None
    timeout_secs: Positive | None = None


KEYS = tuple(read_schema(_Written))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    template: Template
    num_train_steps: int
    base: Path
    """The study file's folder."""
    workdir: Path
    read: Mapping[str, str]
    depends_on: tuple[Path, ...]
    steps_per_epoch: int | None
    timeout_secs: float | None


def read_keys(given: Mapping[str, Any], key: str, base: Path) -> EngineSettings:
    for name in {"command", "num_train_steps"} - given.keys():
        raise InputError(f"{key}.{name} is missing.")
    own = read_fields(_Written, given, key)
    template = Template(arguments_of(own.command, f"{key}.command"))
    if ("num_epochs" in template.names) != bool(own.steps_per_epoch):
        raise InputError(f"{key}: steps_per_epoch and {{num_epochs}} in the command go together.")
    for column, pattern in own.read.items():
        _check_pattern(pattern, f"{key}.read.{column}")
    workdir = relative_to(base, own.workdir, f"{key}.workdir") if "workdir" in given else base
    for file in code_of(template.arguments, workdir) if workdir == base else ():
        relative_to(base, os.path.relpath(file, base), f"{key}.command")  # The study keeps a copy.
    paths = own.depends_on if isinstance(own.depends_on, tuple) else (own.depends_on,)
    options = Options(
        template=template,
        num_train_steps=own.num_train_steps,
        base=base,
        workdir=workdir,
        read=own.read,
        depends_on=tuple(relative_to(base, path, f"{key}.depends_on") for path in paths),
        steps_per_epoch=own.steps_per_epoch,
        timeout_secs=own.timeout_secs,
    )
    return EngineSettings(options=options, max_train_secs=own.max_train_secs)


def arguments_of(command: Any, key: str) -> tuple[str, ...]:
    if isinstance(command, str):
        try:
            command = shlex.split(re.sub(r"\\\r?\n", "", command))
        except ValueError as error:
            raise InputError(f"{key} cannot be split into arguments: {error}.") from None
    if not (isinstance(command, tuple | list) and command):
        raise InputError(f"{key} must be a program and its arguments, not {command!r:.100}.")
    for word in command:
        is_text = isinstance(word, str | Path | int | float) and not isinstance(word, bool)
        if not is_text or "\0" in str(word):
            raise InputError(f"{key} has {word!r:.100}, which is not text. Put it in quotes.")
    return tuple(map(str, command))


def _check_pattern(pattern: str, key: str) -> None:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{key} is no regular expression: {error}.") from None
    if compiled.groups - ("step" in compiled.groupindex) != 1:
        raise InputError(
            rf"{key} must have one group for the value, as in 'val loss (\S+)', and at most one "
            r"more, (?P<step>\d+)."
        )
