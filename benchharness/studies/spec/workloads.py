"""Reads a workload of a study file, as one for each value under `vary`, scale and budget."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchharness.engines.table import engine_named
from benchharness.errors import InputError
from benchharness.hyperparameters.values import convert
from benchharness.plan.entries import Workload
from benchharness.plan.fields import at, read_fields, read_layer
from benchharness.plan.identity import DataSizes
from benchharness.plan.manifest import Cell, Target, Variation
from benchharness.studies.spec import scaling
from benchharness.studies.spec.entries import as_text, read_settings

_DIRECTIONS = {
    "above": ("/bleu", "/ssim", "/psnr", "auc_roc", "average_precision", "accuracy"),
    "below": (
        *("loss", "train_cost", "cross_entropy", "perplexity", "bits_per_byte"),
        *("error_rate", "_error", "/wer", "/cer"),
    ),
}
"""How the names of known metrics end, by the side on which they are better."""

Measure = Callable[[Workload], DataSizes]


def engine_of(entry: Any) -> Any:
    given = entry if isinstance(entry, Mapping) else {}
    return given.get("engine") or ("command" if "command" in given else "trainer")


def read_workloads(
    name: str, entry: Any, base: Path, measure: Measure | None = None
) -> Iterator[Workload]:
    key = f"workloads.{name}"
    engine = convert(engine_of(entry), str, f"{key}.engine")
    with at(key):
        own_keys = engine_named(engine).keys
    known = (*own_keys, "engine", "hparam_overrides", "target", "vary", *scaling.KEYS)
    settings = read_settings(entry, known, key)
    usual = engine_named(engine).default_metric(settings)
    target = _read_target(settings.get("target"), f"{key}.target", usual)
    overrides = read_layer(settings.get("hparam_overrides", {}), f"{key}.hparam_overrides", base)

    def workload(label: str, given: dict[str, Any], varied: dict[str, Any]) -> Workload:
        own = engine_named(engine).read({k: given[k] for k in own_keys if k in given}, key, base)
        fields: dict[str, Any] = vars(own) | {"hparams": overrides | own.hparams | varied}
        return Workload(**fields, name=label, key=key, family=name, engine=engine, target=target)

    def sizes_of(given: dict[str, Any], varied: dict[str, Any], cell: Cell) -> DataSizes | None:
        # A process keeps one engine for each name, and no workload of a file has a line break.
        own = f"{cell.name}\n", given | {"num_train_steps": 1}, varied | dict(cell.hparams)
        return measure(workload(*own)) if measure else None

    for label, variation in _variations(name, settings, key):
        given, varied = settings, {}
        if variation and variation.key in own_keys:
            given = settings | {variation.key: variation.value}
        elif variation:
            varied = read_layer({variation.key: variation.value}, f"{key}.vary", base)
        sizes = functools.partial(sizes_of, given, varied)
        if not (cells := scaling.read_cells(label, key, given, target, base, sizes)):
            yield dataclasses.replace(workload(label, given, varied), variation=variation)
        for cell in cells:
            place, own = f"{key}.scales.{cell.scale}" if cell.scale else key, None
            if variation:
                if variation.key in cell.hparams:
                    raise InputError(f"{place} sets {variation.key}, which is under vary.")
                unvaried = dataclasses.replace(cell, workload=name).name
                own = dataclasses.replace(variation, workload=unvaried)
            length = {"num_train_steps": cell.budget} if cell.budget else {}
            shortest = next(each for each in cells if each.scale == cell.scale)
            yield dataclasses.replace(
                workload(cell.name, given | length, varied | dict(cell.hparams)),
                key=place,
                variation=own,
                cell=cell,
                shortest_budget=min(shortest.budget or 0, cell.budget or 0),
            )


def _variations(
    name: str, settings: Mapping[str, Any], key: str
) -> list[tuple[str, Variation | None]]:
    """Each value under `vary` with the name of its workload, or else the workload as it is."""
    if "vary" not in settings:
        return [(name, None)]
    vary = convert(settings["vary"], Mapping[str, tuple[Any, ...]], f"{key}.vary")
    if len(vary) != 1 or not all(vary.values()):
        raise InputError(f"{key}.vary must have one key, with a list of one or more values.")
    [(varied, values)] = vary.items()
    return [
        (f"{name} ({varied}={as_text(value)})", Variation(workload=name, key=varied, value=value))
        for value in values
    ]


def _read_target(entry: Any, key: str, usual: str) -> Target:
    given = {k: v for k, v in convert(entry or {}, dict, key).items() if v is not None}
    metric = convert(given.setdefault("metric", usual), str, f"{key}.metric")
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
