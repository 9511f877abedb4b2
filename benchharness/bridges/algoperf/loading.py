"""Recognizes a plugin that is an AlgoPerf submission, and registers it as an optimizer."""

import ast
import dataclasses
import inspect
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchharness.bridges.algoperf import stand_in
from benchharness.errors import InputError
from benchharness.registry import optimizers

BRIDGE = "AlgoPerf"
_REQUIRED = {"init_optimizer_state", "update_params"}


@dataclasses.dataclass(frozen=True)
class Submission:
    name: str
    module: types.ModuleType
    code: types.CodeType

    def fresh_module(self) -> types.ModuleType:
        """Runs the file again, so that no trial inherits another's global variables."""
        module = types.ModuleType(self.module.__name__)
        module.__file__, module.__package__ = self.module.__file__, self.module.__package__
        exec(self.code, vars(module))
        return module


def before_plugin(file: Path | None) -> None:
    """A submission that cannot run is refused here, since its imports would fail obscurely."""
    stand_in.offer()
    if file and _names_in(file) >= _REQUIRED:
        _refuse_unsupported(file)


def after_plugin(module: types.ModuleType) -> None:
    if not vars(module).keys() >= _REQUIRED:
        return
    file = Path(module.__file__ or "")
    name = file.parent.name if file.stem in ("submission", "__init__") else file.stem
    if name in optimizers.names():
        taken = optimizers.component(name)
        if (known := submission_of(taken.function)) and known.module is module:
            return
        if not known or known.module.__file__ != module.__file__:
            raise InputError(
                f"the submission {file} would be named {name}, and so is another optimizer. "
                f"Rename its {'file' if name == file.stem else 'folder'}, say to my_{name}."
            )
    if inspect.isfunction(update := inspect.unwrap(module.update_params)):
        _refuse_unsupported(Path(update.__code__.co_filename))
    submission = Submission(name, module, compile(file.read_bytes(), file, "exec"))

    def component(rate: Any, /, **hyperparameters: Any) -> Submission:
        return submission

    component.__module__ = module.__name__  # So that a trial hashes the plugin.
    component.__doc__ = f"The AlgoPerf submission {file}.\n\n{inspect.getdoc(module) or ''}".strip()
    vars(component)["submission"] = submission
    optimizers.register(name)(component)


def submission_of(function: Callable[..., Any]) -> Submission | None:
    found = getattr(function, "submission", None)
    return found if isinstance(found, Submission) else None


def _refuse_unsupported(file: Path) -> None:
    names = _names_in(file)
    if "torch" in names and "jax" not in names:
        raise InputError(
            f"{file} is a PyTorch submission, and only JAX submissions can run. Register its "
            "torch.optim.Optimizer class instead. (docs/how-to/own-optimizer.md#pytorch)"
        )
    if "pmap" in names:
        raise InputError(
            f"{file} uses jax.pmap, as submissions before AlgoPerf v1.0 did. Parameters and "
            "batches have no device axis here. Port it to jax.jit."
        )


def _names_in(file: Path) -> set[str]:
    """The functions that it defines, the names that it imports and the attributes that it reads."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # Loading the plugin reports these.
        return set()
    dotted = [
        *(node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.alias)),
        *(node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)),
        *(node.attr for node in nodes if isinstance(node, ast.Attribute)),
    ]
    return {name.partition(".")[0] for name in dotted}
