"""The errors that users see."""

import contextlib
import difflib
import importlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """A flag, hparam, file or directory is wrong. The message says which, and how to fix it.

    It is a `ValueError`.

    Example:
        >>> try:
        ...     bh.build_hparams(hparam_overrides={"batch_size": 0})
        ... except bh.InputError as error:
        ...     print(error)
        batch_size must be above 0, not 0.
    """


class TrainingDivergedError(RuntimeError):
    """The objective, its gradient or the parameters became NaN or infinite.

    It is a `RuntimeError`, raised while you iterate over the reports of `train`.

    Example:
        >>> hps = bh.build_hparams(hparam_overrides={"lr_hparams.base_lr": 1e30})
        >>> try:
        ...     reports = list(bh.train(hps, "runs/too_fast/1", num_train_steps=10))
        ... except bh.TrainingDivergedError:
        ...     print("diverged")
        diverged
    """


def suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the nearest valid name, or "" if none is near."""
    by_folded = {valid.casefold(): valid for valid in valid_names}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""


def describe_failure(error: Exception) -> str:
    """The error's first line, with the innermost place in the user's code if there is one."""
    names = ("benchharness", "contextlib", "flax", "jax", "numpy", "optax", "torch")
    files = (Path(sys.modules[name].__file__ or "") for name in names if name in sys.modules)
    libraries = [file.parent if file.stem == "__init__" else file for file in files]
    places = [
        f" ({frame.filename}, line {frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_file()
        and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    message = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {message}{places[-1] if places else ''}"


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turns an exception in someone else's code into an `InputError` with its file and line.

    What that code prints goes to stderr, since stdout is for results.
    """
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{culprit} failed with {describe_failure(error)}") from error


def import_extra(module: str, needed_by: str, extra: str) -> Any:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        library = module.partition(".")[0]
        raise InputError(f"{needed_by} needs {library}: install the extra `{extra}`.") from None
