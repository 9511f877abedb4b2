"""Commands and their flags, in Abseil's syntax: `--name=value`, `--noname`, `--flagfile=F`."""

import contextlib
import dataclasses
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from absl import flags as absl_flags

from benchharness.errors import InputError, suggestion
from benchharness.formats.documents import parse_json
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.hyperparameters.values import convert
from benchharness.registry.signature import read_schema

JSON = object()
"""The `kind` of a flag whose value is any JSON."""

# init2winit's command lines often have these. Logs go to stderr in any case.
_IGNORED = ("--logtostderr", "--alsologtostderr")
_RETIRED = {"trainer": " There is one trainer, so leave it out."}
_RATE_NAMES = ("learning_rate", "lr", "base_lr")
_OTHER_HPARAMS = ("optimizer", "opt_hparams", "lr_hparams")
_DEFINERS: Any = {bool: absl_flags.DEFINE_boolean, tuple[str, ...]: absl_flags.DEFINE_multi_string}


class Flag(NamedTuple):
    """Its value is converted to `kind`. A `bool` is a switch, and a tuple may be repeated."""

    name: str
    description: str
    kind: Any = str
    alone: str | None = None
    """The value of a bare `--name`, if it needs none."""


class Flags:
    """A flag that is not given is None, so that defaults are stated once, by the library."""

    def __init__(self, command: str, declared: Sequence[Flag]) -> None:
        self._command = command
        self.trailing: list[str] | None = None
        """What follows `--`, where the usage has a COMMAND there."""
        self.resources = contextlib.ExitStack()
        """Closed as the command ends."""
        self._values = absl_flags.FlagValues()
        self._types = {flag.name: flag.kind for flag in declared}
        self._bare = {f"--{f.name}": f"--{f.name}={f.alone}" for f in declared if f.alone}
        for name, description, kind, _ in declared:
            define = _DEFINERS.get(kind, absl_flags.DEFINE_string)
            define(name, None, description, flag_values=self._values, module_name=command)

    def parse(self, argv: Sequence[str]) -> list[str]:
        """Returns the arguments that are not flags."""
        words = (self._bare.get(word, word) for word in argv if word not in _IGNORED)
        try:
            return self._values([self._command, *words])[1:]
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
        if self._types[name] is JSON:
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


@dataclasses.dataclass(frozen=True)
class Command:
    """`run(flags, *arguments)` may return an exit code."""

    usage: str
    summary: str
    flags: Sequence[Flag]
    run: Callable[..., int | None]

    @property
    def name(self) -> str:
        return self.usage.split()[0]

    def __call__(self, argv: Sequence[str]) -> int | None:
        flags = Flags(self.name, self.flags)
        if "[-- COMMAND]" in self.usage and "--" in argv:
            argv, flags.trailing = argv[: argv.index("--")], list(argv[argv.index("--") + 1 :])
        if {"-h", "--help", "--helpfull"} & set(argv):
            print(f"usage: benchharness {self.usage}\n\n{self.summary}.\n{flags.help()}")
            return 0
        arguments = flags.parse(argv)
        if fault := self._misuse(flags, arguments):
            raise InputError(f"{fault}. Usage: benchharness {self.usage}")
        with flags.resources:
            return self.run(flags, *arguments)

    def _misuse(self, flags: Flags, arguments: Sequence[str]) -> str | None:
        """In `usage`, what is outside brackets is required, and `DIR...` may be repeated."""
        words = re.sub(r"\[(--|FLAGS).*?\]", "", self.usage).split()[1:]
        places = [word for word in words if not word.startswith("--")]
        if len(arguments) < sum(not place.startswith("[") for place in places):
            return "an argument is missing"
        if len(arguments) > len(places) and "..." not in self.usage:
            return f"{arguments[len(places)]!r} is not expected here"
        required = re.findall(r"--(\w+)", " ".join(words))
        if any(flags[name] is None for name in required):
            listed = " and ".join(f"--{name}" for name in required)
            return f"{listed} are needed" if len(required) > 1 else f"{listed} is missing"
        return None


def command(usage: str, summary: str, *flags: Flag) -> Callable[[Callable[..., Any]], Command]:
    """The function imports JAX only when it runs, so that `--help` is instant."""
    return lambda run: Command(usage, summary, flags, run)
