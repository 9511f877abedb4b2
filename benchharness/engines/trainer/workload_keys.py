"""The keys of a workload that the trainer reads: those of `build_hparams` and `train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchharness.errors import InputError
from benchharness.hyperparameters.config import FLAT_TABLES
from benchharness.hyperparameters.values import convert
from benchharness.plan.entries import EngineSettings
from benchharness.plan.fields import at, relative_to
from benchharness.registry.signature import read_schema
from benchharness.training.options import RunOptions, read_options

_ONE_TRIAL_ONLY = ("coordinator_address", "num_processes", "process_id", "distributed")
_OPTIONS = [key for key in read_schema(RunOptions) if key not in _ONE_TRIAL_ONLY]
KEYS = (*FLAT_TABLES, "hparam_file", *_OPTIONS)


def read(given: Mapping[str, Any], key: str, base: Path) -> EngineSettings:
    keywords = {option: given[option] for option in _OPTIONS if option in given}
    for option in keywords.keys() & {"data_dir", "external_checkpoint_path"}:
        keywords[option] = relative_to(base, keywords[option], f"{key}.{option}")
    recipe = given.get("hparam_file")
    if recipe is not None:
        file = relative_to(base, recipe, f"{key}.hparam_file")
        recipe = file if file.suffix or file.is_file() else Path(recipe)
    with at(key):
        options = read_options(keywords)
        if (options.early_stopping_target_name or "").startswith("test/"):
            raise InputError(
                "early_stopping_target_name must not be of test/, which the verdict uses."
            )
    return EngineSettings(
        options=options,
        hparams={k: convert(given[k], str, f"{key}.{k}") for k in FLAT_TABLES if k in given},
        hparam_file=recipe,
        plugins=tuple(map(str, options.plugin)),
        max_train_secs=options.max_train_secs,
    )
