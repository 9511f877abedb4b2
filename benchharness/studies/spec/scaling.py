"""Reads a workload's `scales`, `budgets`, `baseline_budgets`, `tune_at` and `warm_start`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.hyperparameters.values import convert
from benchharness.plan.fields import (
    ALL_WORKLOADS,
    check_count,
    read_layer,
    read_names,
    refuse_repeated,
)
from benchharness.plan.manifest import GRID_FACTOR, MAX_SPEEDUP, Cell, Target

KEYS = ("scales", "budgets", "baseline_budgets", "tune_at", "warm_start")
_END_A_RUN = ("num_train_steps", "max_train_secs", "early_stopping_target_name")
_FEWEST_STEPS = 8
"""A shorter run cannot warm up and decay."""


def read_cells(
    name: str, key: str, settings: Mapping[str, Any], target: Target, base: Path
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
    shared = _read_budgets(settings, key, "budgets")
    extra = () if is_auto else _read_budgets(settings, key, "baseline_budgets")
    if (extra or is_auto) and not shared:
        raise InputError(f"{key}.baseline_budgets adds to {key}.budgets, which is missing.")
    if both := set(shared) & set(extra):
        raise InputError(f"{key}.baseline_budgets has {min(both)}, which budgets already has.")
    if shared:
        _check_whole_runs(key, settings, target)
    elif not scales:
        return []
    budgets: Sequence[int | None] = sorted(shared + extra) or [None]
    check_count(max(len(scales), 1) * len(budgets), ALL_WORKLOADS)
    cells = [
        Cell(
            workload=name,
            scale=scale,
            hparams=hparams,
            budget=budget,
            is_baseline_only=budget in extra,
            has_automatic_budgets=is_auto,
            tuned_at=None if scale == tune_at else tune_at,
        )
        for scale, hparams in (scales or {"": {}}).items()
        for budget in budgets
    ]
    common = [cell for cell in cells if not cell.is_baseline_only]
    cells += [each for cell in common if is_auto for each in _reserve_around(cell, shared)]
    return [
        dataclasses.replace(cell, starts_from=_neighbour(cell, common))
        if is_warm or cell.is_pilot
        else cell
        for cell in cells
    ]


def _reserve_around(cell: Cell, shared: Sequence[int]) -> list[Cell]:
    """A fixed grid, so that studies can share its trials. Those of a scale come from its first."""
    first, last = min(shared), max(shared)
    if cell.budget != first:
        return []
    fewest = max(first / MAX_SPEEDUP, _FEWEST_STEPS)
    grid = {k: round(first * GRID_FACTOR**k) for k in range(-64, 128)}
    return [
        dataclasses.replace(cell, budget=budget, is_baseline_only=True, is_pilot=is_pilot)
        for k, budget in grid.items()
        if round(fewest) <= budget < min(last * MAX_SPEEDUP * GRID_FACTOR**0.99, 2**31)
        if all(abs(math.log(budget / other)) > math.log(GRID_FACTOR) / 2 for other in shared)
        for is_pilot in (False, True)[: 1 + (k % 2 == 0 and not first < budget < last)]
    ]


def _neighbour(cell: Cell, common: Sequence[Cell]) -> str | None:
    """For the baseline alone, the nearest budget of all. Else the budget, or the scale, before."""
    budget, same_scale = cell.budget or 1, [other for other in common if other.scale == cell.scale]
    if cell.is_baseline_only:
        return min(same_scale, key=lambda other: abs(math.log((other.budget or 1) / budget))).name
    line = same_scale if cell != same_scale[0] else [c for c in common if c.budget == cell.budget]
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


def _read_budgets(settings: Mapping[str, Any], key: str, kind: str) -> tuple[int, ...]:
    if kind == "baseline_budgets" and isinstance(settings.get(kind), str):
        raise InputError(f"{key}.{kind} must be `auto`, or a list of numbers of steps.")
    budgets = convert(settings.get(kind, ()), tuple[PositiveInt, ...], f"{key}.{kind}")
    if kind == "budgets" and kind in settings and not budgets:
        raise InputError(f"{key}.budgets must list one or more numbers of steps.")
    refuse_repeated(budgets, f"{key}.{kind}")
    return budgets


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
    budgets = {(cell.workload, cell.budget) for cell in cells}
    return len(budgets) > len({workload for workload, _ in budgets})
