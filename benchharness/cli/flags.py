"""One command's flags, in Abseil's syntax: `--name=value`, `--noname`, `--flagfile=PATH`."""

import textwrap
from collections.abc import Sequence
from typing import Any

from absl import flags as absl_flags

from benchharness.errors import InputError, suggestion
from benchharness.formats.documents import parse_json
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.hyperparameters.values import convert
from benchharness.registry.signature import read_schema

# init2winit's command lines often have these. Logs go to stderr in any case.
_IGNORED = ("--logtostderr", "--alsologtostderr")
_RETIRED = {"trainer": " There is one trainer, so leave it out."}
_RATE_NAMES = ("learning_rate", "lr", "base_lr")
_OTHER_HPARAMS = ("optimizer", "opt_hparams", "lr_hparams")
_DEFINERS: Any = {bool: absl_flags.DEFINE_boolean, tuple[str, ...]: absl_flags.DEFINE_multi_string}


class Flags:
    """A flag that is not given is None, so that defaults are stated once, by the library."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._values = absl_flags.FlagValues()
        self._types: dict[str, Any] = {}

    def add(self, name: str, description: str, kind: Any = str) -> None:
        """A flag whose value is converted to `kind`. A `bool` is a switch, and a tuple repeats."""
        define = _DEFINERS.get(kind, absl_flags.DEFINE_string)
        define(name, None, description, flag_values=self._values, module_name=self._command)
        self._types[name] = kind

    def add_json(self, name: str, description: str) -> None:
        self.add(name, description, parse_json)

    def parse(self, argv: Sequence[str]) -> list[str]:
        """Returns the arguments that are not flags."""
        try:
            return self._values([self._command, *(a for a in argv if a not in _IGNORED)])[1:]
        except absl_flags.UnrecognizedFlagError as error:
            name = error.flagname
            raise InputError(
                f"--{name} is not a flag of {self._command}.{self._hint(name)} "
                f"(benchharness {self._command} --help)"
            ) from None
        except absl_flags.Error as error:
            raise InputError(str(error)) from None

    def _hint(self, name: str) -> str:
        key = "lr_hparams.base_lr" if name in _RATE_NAMES else name
        is_hparam = key.partition(".")[0] in {*read_schema(TrainingHparams), *_OTHER_HPARAMS}
        if is_hparam and "hparam_overrides" in self._types:
            return f""" It is an hparam: --hparam_overrides='{{"{key}": ...}}'."""
        return _RETIRED.get(name) or suggestion(name, [f"--{known}" for known in self._types])

    def __getitem__(self, name: str) -> Any:
        value = self._values[name].value
        if value is None or value == "":
            return None
        if self._types[name] is parse_json:
            return parse_json(value, f"--{name}")
        return convert(value, self._types[name], f"--{name}")

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := self[name]) is not None}

    def help(self) -> str:
        indent = " " * 6
        return "".join(
            f"\n  --{name}\n"
            + textwrap.fill(
                self._values[name].help, 96, initial_indent=indent, subsequent_indent=indent
            )
            for name in self._types
        )


def expect_arguments(arguments: Sequence[str], usage: str, least: int, most: int | None) -> None:
    if len(arguments) < least:
        raise InputError(f"an argument is missing. Usage: benchharness {usage}")
    if most is not None and len(arguments) > most:
        raise InputError(f"{arguments[most]!r} is not expected here. Usage: benchharness {usage}")
