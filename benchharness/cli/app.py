"""Finds the command, runs it, and turns its errors into messages and exit codes.

A command is a module of this package with `USAGE`, `define_flags(flags)` and
`run(flags, arguments)`, which may return an exit code. It imports JAX only inside `run`, so that
`--help` is instant.
"""

import functools
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from benchharness.cli.flags import Flags
from benchharness.cli.signals import exiting_on_signals
from benchharness.errors import InputError, TrainingDivergedError, suggestion
from benchharness.runtime.monitor import Preempted

COMMANDS = {
    "train": ("train", "Run or resume one trial"),
    "eval": ("evaluate", "Evaluate a checkpoint"),
    "hessian": ("hessian", "Measure the curvature at a trial's checkpoints"),
    "sweep": ("sweep", "Run or resume a study, and report its verdict"),
    "report": ("report", "Write the report of a study, or of plain trials"),
    "explain": ("explain", "Replay a study's selected runs, and report how they differ"),
    "export": ("export", "Write a study as one archive, without checkpoints"),
    "score": ("score", "Print AlgoPerf scores for a CSV file of times to target"),
    "speedup": ("speedup", "Print speed-ups over a baseline for a CSV file of final losses"),
    "list": ("listing", "Show the registered names, or one component's hparams"),
    "check": ("check", "Test an optimizer before spending compute on it"),
    "coord_check": ("coord_check", "Test whether activations keep their size as a model grows"),
    "selftest": ("selftest", "Check resuming, sharding, packing and speed on these devices"),
    "cost": ("cost", "Count a model's parameters, compute and memory"),
    "params": ("params", "List a model's tensors with their roles, as CSV"),
}
"""Each command's module and summary."""


def main(argv: Sequence[str] | None = None) -> NoReturn:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    warnings.showwarning = _show_warning
    gc.set_threshold(50_000)  # At Python's 700, it scans the libraries' objects again and again.
    sys.exit(run(sys.argv[1:] if argv is None else argv))


def run(argv: Sequence[str]) -> int:
    """Returns the exit code."""
    try:
        with exiting_on_signals():
            return _dispatch(argv) or 0
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except TrainingDivergedError as error:
        return _fail(f"error: {error}", 3)
    except Preempted as stop:
        return _fail(f"stopped: {stop.advice}.", 128 + stop.signal_number)
    except KeyboardInterrupt:
        return _fail("stopped.", 128 + signal.SIGINT)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(f"error: {error}", 1)


def _dispatch(argv: Sequence[str]) -> int | None:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if argv[0] not in COMMANDS:
        raise InputError(
            f"{argv[0]} is not a command.{suggestion(argv[0], COMMANDS)} (benchharness --help)"
        )
    module, summary = COMMANDS[argv[0]]
    command = importlib.import_module(f"benchharness.cli.{module}")
    flags = Flags(argv[0])
    command.define_flags(flags)
    if {"-h", "--help", "--helpfull"} & set(argv):
        print(f"usage: benchharness {command.USAGE}\n\n{summary}.\n{flags.help()}")
        return 0
    return command.run(flags, flags.parse(argv[1:]))


def _overview() -> str:
    commands = "\n".join(f"  {name:<13}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: benchharness COMMAND [FLAGS]\n\n"
        f"Benchmarks optimizers and initializers.\n\n{commands}\n\n"
        "`benchharness COMMAND --help` lists a command's flags."
    )


def _fail(message: str, code: int) -> int:
    print(message, file=sys.stderr)
    return code


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    _print_once(f"warning: {message}")


@functools.cache
def _print_once(line: str) -> None:
    """Python forgets which warnings it has shown whenever a library changes the filters."""
    print(line, file=sys.stderr)
