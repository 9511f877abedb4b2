"""Reads a workload's `scales`, `budgets`, `baseline_budgets`, `tune_at` and `warm_start`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.values import convert
from benchharness.plan.fields import (
    ALL_WORKLOADS,
    at,
    check_count,
    read_layer,
    read_names,
)
from benchharness.plan.manifest import GRID_FACTOR, MAX_SPEEDUP, Cell, Target
from benchharness.studies.spec.budgets import SizesOf, at_budgets, read_budgets

KEYS = ("scales", "budgets", "baseline_budgets", "tune_at", "warm_start")
_END_A_RUN = ("num_train_steps", "max_train_secs", "early_stopping_target_name")
_FEWEST_STEPS = 8
"""A shorter run cannot warm up and decay."""


def read_cells(
    name: str, key: str, settings: Mapping[str, Any], target: Target, base: Path, sizes_of: SizesOf
) -> list[Cell]:
    """One for each scale and budget. Empty if the workload has neither.

    The last are those that `baseline_budgets: auto` may choose from.
    """
    scales = {}
    if "scales" in settings:
        for scale, entry in read_names(settings["scales"], f"{key}.scales").items():
            scales[scale] = _read_scale(entry, f"{key}.scales.{scale}", base)
    tune_at = settings.get("tune_at")
    if tune_at is not None and (tune_at := convert(tune_at, str, f"{key}.tune_at")) not in scales:
        raise InputError(
            f"{key}.tune_at is {tune_at}, which is not one of {key}.scales."
            f"{suggestion(tune_at, scales)}"
        )
    is_auto = settings.get("baseline_budgets") == "auto"
    is_warm = convert(settings.get("warm_start", is_auto), bool, f"{key}.warm_start")
    if tune_at and (is_auto or is_warm):
        raise InputError(
            f"{key} has tune_at, so it can have neither warm_start nor `baseline_budgets: auto`. "
            "With those, each scale's search starts from that of the scale before it."
        )
    shared = read_budgets(settings, key, "budgets")
    extra = () if is_auto else read_budgets(settings, key, "baseline_budgets")
    if (extra or is_auto) and not shared:
        raise InputError(f"{key}.baseline_budgets adds to {key}.budgets, which is missing.")
    if both := [budget for budget in extra if budget in shared]:
        raise InputError(f"{key}.baseline_budgets has {both[0]}, which budgets already has.")
    if shared:
        _check_whole_runs(key, settings, target)
    elif not scales:
        return []
    check_count(max(len(scales), 1) * len(shared + extra), ALL_WORKLOADS)
    cells: list[Cell] = []
    for scale, hparams in (scales or {"": {}}).items():
        outline = Cell(
            workload=name,
            scale=scale,
            hparams=hparams,
            has_automatic_budgets=is_auto,
            tuned_at=None if scale == tune_at else tune_at,
        )
        with at(f"{key}.scales.{scale}" if scale else key):
            cells += at_budgets(outline, shared, extra, sizes_of) or [outline]
    common = [cell for cell in cells if not cell.is_baseline_only]
    for scale in (scales or [""]) if is_auto else ():
        cells += _reserve_around([cell for cell in common if cell.scale == scale])
    return [
        dataclasses.replace(cell, starts_from=_neighbour(cell, common))
        if is_warm or cell.is_pilot
        else cell
        for cell in cells
    ]


def _reserve_around(cells: Sequence[Cell]) -> list[Cell]:
    """A fixed grid, so that studies can share its trials. `cells` are those of one scale."""
    shared, outline = [cell.budget or 0 for cell in cells], dataclasses.replace(cells[0], data="")
    first, last = min(shared), max(shared)
    fewest = max(first / MAX_SPEEDUP, _FEWEST_STEPS)
    grid = {k: round(first * GRID_FACTOR**k) for k in range(-64, 128)}
    return [
        dataclasses.replace(outline, budget=budget, is_baseline_only=True, is_pilot=is_pilot)
        for k, budget in grid.items()
        if round(fewest) <= budget < min(last * MAX_SPEEDUP * GRID_FACTOR**0.99, 2**31)
        if all(abs(math.log(budget / other)) > math.log(GRID_FACTOR) / 2 for other in shared)
        for is_pilot in (False, True)[: 1 + (k % 2 == 0 and not first < budget < last)]
    ]


def nearest_shared(cell: Cell, cells: Sequence[Cell]) -> str:
    """The name of the nearest budget of its scale that all the algorithms have."""
    shared = (other for other in cells if other.scale == cell.scale and not other.is_baseline_only)
    return min(shared, key=lambda o: abs(math.log((o.budget or 1) / (cell.budget or 1)))).name


def _neighbour(cell: Cell, common: Sequence[Cell]) -> str | None:
    """For the baseline alone, the nearest budget of all. Else the budget, or the scale, before."""
    if cell.is_baseline_only:
        return nearest_shared(cell, common)
    same_scale = [other for other in common if other.scale == cell.scale]
    line = same_scale if cell != same_scale[0] else [c for c in common if c.length == cell.length]
    return line[line.index(cell) - 1].name if cell != line[0] else None


def _read_scale(entry: Any, key: str, base: Path) -> dict[str, Any]:
    hparams = read_layer({} if entry is None else entry, key, base)
    for name in (dotted.partition(".")[0] for dotted in hparams):
        if name == "hparam_overrides":
            raise InputError(f"{key} takes its hparams directly, without hparam_overrides.")
        if name in (*KEYS, "num_train_steps"):
            raise InputError(
                f"{key} sets {name}, but a scale sets only hparams, and all scales share the "
                "workload's budgets. For other lengths, write another workload."
            )
    return hparams


def _check_whole_runs(key: str, settings: Mapping[str, Any], target: Target) -> None:
    for option in _END_A_RUN:
        if option in settings:
            raise InputError(f"{key} has budgets, which say when its runs end. Remove {option}.")
    if target.objective != "final":
        raise InputError(
            f"{key}.budgets compares final values, so target.objective must be `final`, not "
            f"`{target.objective}`."
        )


def has_curve(cells: Sequence[Cell]) -> bool:
    """Whether some workload has two or more budgets, between which a speed-up can be read."""
    budgets = {(cell.workload, cell.length) for cell in cells}
    return len(budgets) > len({workload for workload, _ in budgets})
