"""Speed-ups for a file of final losses from any source."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from benchharness.analysis.statistics.scaling.noise import Sample
from benchharness.analysis.statistics.scaling.speedup import Baseline, Losses
from benchharness.errors import InputError, suggestion
from benchharness.formats.sheets import Sheet, column_key, folded, read_results_sheet

_KEYS = ["algorithm", "scale", "budget"]
_MAX_CELLS = 1_000_000
_MAX_RESULTS, _MAX_BUDGETS, _MAX_SEEDS = 10_000, 100, 1000
_LARGEST = 1e30
"""Of budgets and losses, so that fitting a curve cannot overflow."""


def read_losses(path: Path) -> pd.DataFrame:
    """The columns algorithm, scale, budget, loss and seed, which is empty if the file has none."""
    sheet = read_results_sheet(path, _MAX_CELLS)
    names = {key: sheet.find(key, "`benchharness speedup`") for key in (*_KEYS, "loss")}
    if "seed" in map(column_key, sheet.columns):
        names["seed"] = sheet.find("seed", "`benchharness speedup`")
    if not sheet.lines:
        raise InputError(f"{path} has no rows below its header.")
    sheet = sheet.with_mark_of(names["loss"])
    table = pd.DataFrame({"seed": ""} | {key: sheet.columns[name] for key, name in names.items()})
    table["budget"], table["loss"] = sheet.numbers(names["budget"]), sheet.numbers(names["loss"])
    for key in ("algorithm", "scale"):
        _check_names(sheet, names[key], may_be_empty=key == "scale")
    is_amount = table["budget"].between(0, math.inf, inclusive="neither").to_numpy()
    sheet.refuse(names["budget"], ~is_amount, "a budget must be above 0, not {cell!r}.")
    sheet.refuse(
        names["loss"],
        ~np.isfinite(table["loss"].to_numpy()),
        "{cell!r} is no final loss. Delete the row. If a rival's run diverged, delete its other "
        "seeds at that scale and budget too, since those alone would flatter it.",
    )
    for key in ("budget", "loss"):
        sizes = table[key].abs().to_numpy()
        cause = f"{{cell}} is not from {1 / _LARGEST:g} to {_LARGEST:g} in size. Use another unit."
        sheet.refuse(names[key], (sizes > _LARGEST) | ((sizes > 0) & (sizes < 1 / _LARGEST)), cause)
    sheet.refuse(
        names["algorithm"],
        table.duplicated([*_KEYS, "seed"]).to_numpy(),
        "{cell} has this scale and budget twice. Tell its runs apart in a column `seed`.",
    )
    _check_size(table, path)
    return table


def _check_size(table: pd.DataFrame, path: Path) -> None:
    seeds = table.groupby(_KEYS).size()
    budgets = seeds.groupby(level=["algorithm", "scale"]).size()
    for count, limit, what in (
        (len(seeds), _MAX_RESULTS, "combinations of algorithm, scale and budget"),
        (budgets.max(), _MAX_BUDGETS, "budgets for one algorithm and scale"),
        (seeds.max(), _MAX_SEEDS, "seeds for one algorithm, scale and budget"),
    ):
        if count > limit:
            raise InputError(f"{path} has {count:,} {what}, and the limit is {limit:,}.")


def _check_names(sheet: Sheet, column: str, may_be_empty: bool) -> None:
    cells = sheet.columns[column]
    if cells.any() or not may_be_empty:
        sheet.refuse(column, cells == "", "the cell is empty.")
    first = {folded(cell): cell for cell in reversed(cells)}
    differs = np.array([first[folded(cell)] != cell for cell in cells])
    sheet.refuse(column, differs, "an earlier row spells {cell!r} in another way.")


def speedups_of(table: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """A row for each algorithm, scale and budget, in the order of `table`, with its mean loss."""
    names = {folded(name): name for name in table["algorithm"]}
    if folded(baseline) not in names:
        raise InputError(
            f"--baseline is {baseline}, which is not in the column algorithm."
            f"{suggestion(baseline, names.values())} It has: {', '.join(names.values()):.300}."
        )
    baseline = names[folded(baseline)]
    samples: dict[tuple[str, str, float], dict[str, float]] = {}
    for algorithm, scale, budget, seed, loss in table[[*_KEYS, "seed", "loss"]].to_numpy():
        samples.setdefault((algorithm, scale, budget), {})[seed] = loss
    cells = {key: Losses(key[2], sample) for key, sample in samples.items()}
    by_scale: dict[str, list[Losses]] = {scale: [] for scale in table["scale"]}
    for (algorithm, scale, _), losses in cells.items():
        if algorithm == baseline:
            by_scale[scale].append(losses)
    baselines = {scale: Baseline(budgets) for scale, budgets in by_scale.items()}
    _check_baselines(baseline, baselines)
    _warn_of_single_seeds(samples)
    rows = []
    for (algorithm, scale, budget), losses in cells.items():
        found = baselines[scale].speedup_of(losses)
        rows.append(
            {"algorithm": algorithm, "scale": scale, "budget": f"{budget:.15g}"}
            | {"loss": losses.mean, "speedup": found.value}
            | {"ci_low": found.ci_low, "ci_high": found.ci_high, "extrapolated": found.extrapolated}
        )
    if count := sum(bool(row["extrapolated"]) for row in rows):
        warnings.warn(
            f"{count} of the losses lie outside the range of {baseline}'s, so their speed-ups are "
            "extrapolated."
        )
    return pd.DataFrame(rows).round(dict.fromkeys(("speedup", "ci_low", "ci_high"), 6))


def _warn_of_single_seeds(samples: Mapping[tuple[str, str, float], Sample]) -> None:
    single = [key for key, sample in samples.items() if len(sample) == 1]
    if 0 < len(single) < len(samples):
        algorithm, scale, budget = single[0]
        warnings.warn(
            f"{algorithm} has only one seed at the scale {scale} and the budget {budget:.15g}. "
            "Speed-ups that use such a loss have no interval."
        )


def _check_baselines(name: str, baselines: dict[str, Baseline]) -> None:
    """A scale without a curve gets empty cells, unless no scale has one."""
    for scale, baseline in baselines.items():
        if len(baseline.points) < 2:
            fault = f"{name} has fewer than two budgets at the scale {scale}"
        elif not baseline.always_improves:
            fault = f"the loss of {name} does not fall with every budget at the scale {scale}"
        else:
            continue
        if not any(each.curves for each in baselines.values()):
            raise InputError(f"{fault}, so there is no speed-up.")
        result = "speed-ups there may be too high" if baseline.curves else "that has no speed-ups"
        warnings.warn(f"{fault}, so {result}.")
