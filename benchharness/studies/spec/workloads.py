"""Reads a workload of a study file, as one for each value under `vary`, scale and budget."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchharness.analysis.results.manifest import Cell, Target, Variation
from benchharness.errors import InputError
from benchharness.hyperparameters.values import convert
from benchharness.registry.signature import read_schema
from benchharness.studies.spec import scaling
from benchharness.studies.spec.entries import as_text, read_settings
from benchharness.studies.spec.fields import (
    at,
    read_fields,
    read_layer,
    relative_to,
)
from benchharness.training.options import RunOptions, read_options

_NAMES = ("model", "dataset", "initializer", "loss", "metrics")
_DIRECTIONS = {
    "above": ("/bleu", "/ssim", "/psnr", "auc_roc", "average_precision", "accuracy"),
    "below": (
        *("loss", "train_cost", "cross_entropy", "perplexity", "bits_per_byte"),
        *("error_rate", "_error", "/wer", "/cer"),
    ),
}
"""How the names of known metrics end, by the side on which they are better."""
_ONE_TRIAL_ONLY = ("coordinator_address", "num_processes", "process_id", "distributed")
_OPTIONS = [key for key in read_schema(RunOptions) if key not in _ONE_TRIAL_ONLY]
_KEYWORDS = (*_NAMES, "hparam_file", *_OPTIONS)


@dataclasses.dataclass(frozen=True)
class StudyWorkload:
    name: str
    key: str
    """Where the file defines it."""
    hparam_file: Path | None
    hparams: dict[str, Any]
    options: RunOptions
    target: Target
    variation: Variation | None
    cell: Cell | None = None

    @property
    def family(self) -> str:
        """The entry of the file that it comes from, with all its scales, budgets and values."""
        return self.key.partition(".scales.")[0]


def read_workloads(name: str, entry: Any, base: Path) -> Iterator[StudyWorkload]:
    key = f"workloads.{name}"
    known = (*_KEYWORDS, "hparam_overrides", "target", "vary", *scaling.KEYS)
    settings = read_settings(entry, known, key)
    target = _read_target(settings.get("target"), f"{key}.target")
    if "vary" not in settings:
        yield from _cells(name, key, settings, target, None, base)
        return
    vary = convert(settings["vary"], Mapping[str, tuple[Any, ...]], f"{key}.vary")
    if len(vary) != 1 or not all(vary.values()):
        raise InputError(f"{key}.vary must have one key, with a list of one or more values.")
    [(varied, values)] = vary.items()
    for value in values:
        variation = Variation(workload=name, key=varied, value=value)
        label = f"{name} ({varied}={as_text(value)})"
        changed = settings | {varied: value} if varied in _KEYWORDS else settings
        yield from _cells(label, key, changed, target, variation, base)


def _cells(
    name: str,
    key: str,
    settings: dict[str, Any],
    target: Target,
    variation: Variation | None,
    base: Path,
) -> Iterator[StudyWorkload]:
    """The workload at each of its scales and budgets, or else as it is."""
    if not (cells := scaling.read_cells(name, key, settings, target, base)):
        yield _workload(name, key, settings, target, variation, base)
    for cell in cells:
        place, varied = f"{key}.scales.{cell.scale}" if cell.scale else key, None
        if variation:
            if variation.key in cell.hparams:
                raise InputError(f"{place} sets {variation.key}, which is under vary.")
            family = dataclasses.replace(cell, workload=variation.workload).name
            varied = dataclasses.replace(variation, workload=family)
        length = {"num_train_steps": cell.budget} if cell.budget else {}
        workload = _workload(cell.name, key, settings | length, target, varied, base)
        hparams = workload.hparams | dict(cell.hparams)
        yield dataclasses.replace(workload, key=place, hparams=hparams, cell=cell)


def _workload(
    name: str,
    key: str,
    settings: dict[str, Any],
    target: Target,
    variation: Variation | None,
    base: Path,
) -> StudyWorkload:
    hparams = read_layer(settings.get("hparam_overrides", {}), f"{key}.hparam_overrides", base)
    hparams |= {
        kind: convert(settings[kind], str, f"{key}.{kind}") for kind in _NAMES if kind in settings
    }
    if variation and variation.key not in _KEYWORDS:
        hparams |= read_layer({variation.key: variation.value}, f"{key}.vary", base)
    keywords = {option: settings[option] for option in _OPTIONS if option in settings}
    for option in keywords.keys() & {"data_dir", "external_checkpoint_path"}:
        keywords[option] = relative_to(base, keywords[option], f"{key}.{option}")
    recipe = settings.get("hparam_file")
    if recipe is not None:
        file = relative_to(base, recipe, f"{key}.hparam_file")
        recipe = file if file.suffix or file.is_file() else Path(recipe)
    with at(key):
        options = read_options(keywords)
        if (options.early_stopping_target_name or "").startswith("test/"):
            raise InputError(
                "early_stopping_target_name must not be of test/, which the verdict uses."
            )
    return StudyWorkload(name, key, recipe, hparams, options, target, variation)


def _read_target(entry: Any, key: str) -> Target:
    given = {k: v for k, v in convert(entry or {}, dict, key).items() if v is not None}
    metric = convert(given.setdefault("metric", "valid/ce_loss"), str, f"{key}.metric")
    known = next((mode for mode, ends in _DIRECTIONS.items() if metric.endswith(ends)), None)
    if not (known or "mode" in given):
        raise InputError(f"{key}.mode is missing. Say whether a better {metric} is below or above.")
    target = read_fields(Target, {"mode": known} | given, key)
    if target.metric.startswith("test/"):
        raise InputError(
            f"{key}.metric is {target.metric}, but selection must not see the test split. Use "
            f"valid/{target.metric.removeprefix('test/')}: the verdict then uses {target.metric}."
        )
    if known and (target.sign > 0) != (known == "below"):
        raise InputError(
            f"{key}.mode is {target.mode}, so the {'highest' if known == 'below' else 'lowest'} "
            f"{metric} would win, which is the worst. Use {known}, or leave it out."
        )
    if target.value is None and target.objective != "final":
        raise InputError(f"{key}.value is missing, and the objective {target.objective} needs it.")
    return target
