"""What it means to run a trial again in a used directory: go on, do nothing, or refuse."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchharness.errors import InputError, TrainingDivergedError
from benchharness.hyperparameters.config import Config, read_config
from benchharness.hyperparameters.merging import flatten
from benchharness.hyperparameters.schema import LAYOUT
from benchharness.storage.trial import Metadata
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.trial import former_faults, stopping
from benchharness.training.trial.metadata import PluginHashes

_ADVICE = "Use another directory or --worker_id."


def check_same_hparams(
    directory: Path, stored: Mapping[str, Any], config: Config, advice: str = _ADVICE
) -> None:
    try:
        stored = read_config(stored).to_dict()  # Fills in the hparams that it lacks.
    except InputError as error:
        raise InputError(f"{directory} holds a trial with other hparams: {error}") from None
    there, here = flatten(stored), flatten(config.to_dict())
    keys = [key for key in here | there if there.get(key) != here.get(key) and key not in LAYOUT]
    keys.sort(key=lambda key: not (key in here and key in there))
    if keys:
        changes = "; ".join(
            f"{key} is {there.get(key)!r} there, {here.get(key)!r} here" for key in keys[:4]
        )
        raise InputError(f"{directory} holds a trial with other hparams: {changes}. {advice}")


def check_same_origin(
    directory: Path,
    stored: Metadata,
    setup: TrialSetup,
    plugins: PluginHashes,
    advice: str = _ADVICE,
) -> None:
    """Refuses other data, other code or another checkpoint to start from."""
    options = setup.options
    former_faults.check_data_was_read_alike(directory, stored, setup)
    if stored["data_fingerprint"] != setup.dataset.fingerprint:
        raise InputError(f"{directory} holds a trial that was trained on other data. {advice}")
    changed = changed_code(stored, plugins)
    if changed and not options.allow_code_change:
        raise InputError(
            f"the {changed[0]} has changed since {directory} was written. Pass "
            "--allow_code_change to go on with the new code, or use another directory."
        )
    before = stored["run_options"]["external_checkpoint_path"]
    now = options.external_checkpoint_path
    if now and not (before and Path(before).resolve() == now.resolve()):
        raise InputError(
            f"{directory} holds a trial that started from {before or 'initialization'}, not from "
            f"{options.external_checkpoint_path}. {_ADVICE}"
        )


def changed_code(stored: Metadata, plugins: PluginHashes) -> list[str]:
    changed = [f"plugin {name}" for name in _changed_plugins(stored["plugins"], plugins.sources)]
    return changed + [
        f"module {name}, which a plugin imports,"
        for name, old in stored.get("plugin_imports", {}).items()
        if plugins.imports.get(name, old) != old
    ]


def _changed_plugins(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """An edited copy under a new name counts too: one hash has gone and another has appeared."""
    if edited := [name for name, old in before.items() if now.get(name, old) != old]:
        return edited
    gone = [name for name, old in before.items() if old not in now.values()]
    return gone if set(now.values()) - set(before.values()) else []


def check_can_continue(path: Path, stored: Metadata, num_steps: int) -> None:
    before = stored["run_options"]["num_train_steps"]
    if num_steps < before:
        raise InputError(
            f"{path} holds a trial of {before} steps, which cannot become one of {num_steps}. "
            "Use another directory, or `benchharness eval` to evaluate it."
        )
    if stored["status"] == "diverged":
        raise TrainingDivergedError(
            f"the trial in {path} diverged at step {stored['global_step']}."
        )


def is_finished(stored: Metadata, options: RunOptions) -> bool:
    """Whether the trial is done, and nothing in `options` asks for more."""
    before = stored["run_options"]
    same_rules = all(before[name] == getattr(options, name) for name in stopping.OPTION_NAMES)
    if stored["stop_reason"] == "num_train_steps":
        return before["num_train_steps"] == options.num_train_steps
    return stored["status"] == "done" and same_rules
