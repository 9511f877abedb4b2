"""Reads a workload's `scales`, `budgets`, `baseline_budgets` and `tune_at`."""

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
from benchharness.plan.manifest import Cell, Target

KEYS = ("scales", "budgets", "baseline_budgets", "tune_at")
_END_A_RUN = ("num_train_steps", "max_train_secs", "early_stopping_target_name")


def read_cells(
    name: str, key: str, settings: Mapping[str, Any], target: Target, base: Path
) -> list[Cell]:
    """One for each scale and budget. Empty if the workload has neither."""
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
    shared, extra = (_read_budgets(settings, key, kind) for kind in ("budgets", "baseline_budgets"))
    if extra and not shared:
        raise InputError(f"{key}.baseline_budgets adds to {key}.budgets, which is missing.")
    if both := set(shared) & set(extra):
        raise InputError(f"{key}.baseline_budgets has {min(both)}, which budgets already has.")
    if shared:
        _check_whole_runs(key, settings, target)
    elif not scales:
        return []
    budgets: Sequence[int | None] = sorted(shared + extra) or [None]
    check_count(max(len(scales), 1) * len(budgets), ALL_WORKLOADS)
    return [
        Cell(
            workload=name,
            scale=scale,
            hparams=hparams,
            budget=budget,
            is_baseline_only=budget in extra,
            tuned_at=None if scale == tune_at else tune_at,
        )
        for scale, hparams in (scales or {"": {}}).items()
        for budget in budgets
    ]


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
