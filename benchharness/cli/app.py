"""Finds the command, runs it, and turns its errors into messages and exit codes."""

import functools
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from benchharness.cli import comparing, components, studies, trials
from benchharness.cli.signals import exiting_on_signals
from benchharness.cli.urls import showing_urls
from benchharness.errors import InputError, TrainingDivergedError, suggestion
from benchharness.runtime.monitor import Preempted

_IN_ORDER = (
    *(comparing.compare, trials.train, trials.evaluate, trials.hessian),
    *(studies.run_sweep, studies.status, studies.report, studies.explain, studies.export),
    *(studies.score, studies.speedup, components.list_components, components.check),
    *(trials.coord_check, components.selftest, components.cost, components.params),
)
COMMANDS = {command.name: command for command in _IN_ORDER}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Or PyTorch's idle threads spin on the cores that XLA needs. It is read as PyTorch loads.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    warnings.showwarning = _show_warning
    gc.set_threshold(50_000)  # At Python's 700, it scans the libraries' objects again and again.
    sys.exit(run(sys.argv[1:] if argv is None else argv))


def run(argv: Sequence[str]) -> int:
    """Returns the exit code."""
    with showing_urls(argv):
        return _run(argv)


def _run(argv: Sequence[str]) -> int:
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
    return COMMANDS[argv[0]](argv[1:])


def _overview() -> str:
    commands = "\n".join(f"  {name:<13}{one.summary}" for name, one in COMMANDS.items())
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
