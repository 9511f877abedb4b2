"""The plots of what a study's searches tried and found."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchharness.analysis.report.labels import hparam_label, metric_label
from benchharness.analysis.report.plots.charts import (
    LineStyle,
    add_legend,
    is_first_column,
    line_styles,
    mark_on_frame,
    outlier_limit,
    panels,
    use_log,
    use_log_if_wide,
    x_positions,
)
from benchharness.analysis.report.plots.study_plots import measure_label, names_of
from benchharness.analysis.statistics import inference
from benchharness.analysis.statistics.edges import as_number
from benchharness.analysis.statistics.search_progress import best_so_far
from benchharness.plan.dimension import Dimension
from benchharness.results.formatting import format_value
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Entry, Run, WorkloadResults

MARKS = "The selected ones are ringed. On the top edge, a cross diverged and a tick was pruned."
MARKS += " A triangle at the end of the scale is worse than that."


def metric_against_hparams(figure: Figure, workload: WorkloadResults, keys: Sequence[str]) -> None:
    metric, styles = workload.plan.target.metric, line_styles(names_of(workload))
    grid = panels(figure, len(keys), 2.7 if len(keys) <= 4 else 2.3, sharey=True)
    worst = worst_to_draw([workload])
    for axes, key in zip(grid, keys, strict=True):
        searched = [run for run in workload.runs if key in run.point.hparams]
        value, unit = _in_one_unit(searched, key)
        place = x_positions(axes, [value(run) for run in searched])
        for entry in workload.entries:
            runs = [r for r in entry.tuning if key in r.point.hparams and r.status in FINISHED]
            x = [place(value(run)) for run in runs]
            y = [run.final(metric) for run in runs]
            draw_trials(axes, entry, runs, (x, y), styles[entry.name], worst)
        spaces = (entry.search.space for entry in workload.entries)
        _scale_as_searched(axes, [space[key] for space in spaces if key in space])
        if unit:
            axes.xaxis.set_major_formatter(lambda number, _: f"{format_value(float(number))}%")
        axes.set(xlabel=hparam_label(key), ylabel=metric_label(metric) * is_first_column(axes))
    use_log_if_wide(grid[0])
    add_legend(figure, styles)


def worst_to_draw(workloads: Sequence[WorkloadResults]) -> float:
    """Of the final values. One trial that blew up would flatten all the others."""
    limits = [
        outlier_limit([run.rank.final_value for run in entry.tuning], reach=2.5)
        for workload in workloads
        for entry in workload.entries
    ]
    entries = [entry for workload in workloads for entry in workload.entries]
    selected = [run.rank.final_value for entry in entries for run in entry.selected]
    known = [limit for limit in limits if math.isfinite(limit)]
    return workloads[0].plan.target.sign * (max(known + selected) if known else math.inf)


def draw_trials(
    axes: Axes,
    entry: Entry,
    runs: Sequence[Run],
    places: tuple[Any, Any],
    style: LineStyle,
    worst: float = math.nan,
) -> None:
    """As `MARKS` says. Any other trial without a finite `y` gets a cross too."""
    x, y = (np.array(each, float) for each in places)
    sign = runs[0].workload.target.sign if runs else 1
    is_beyond = np.isfinite(y) & (sign * y > sign * worst)
    is_pruned = np.array([run.status == "pruned" for run in runs], bool)
    is_selected = np.array([any(run is best for best in entry.selected) for run in runs], bool)
    size = 4 if len(runs) < 50 else 2.5
    axes.plot(x[~is_beyond], y[~is_beyond], style.marker, color=style.color, alpha=0.8, ms=size)
    axes.plot(
        x[is_selected], y[is_selected], "o", ms=2.6 * size, color=style.color, fillstyle="none"
    )
    if is_beyond.any():
        arrow = "^" if sign > 0 else "v"
        axes.plot(
            x[is_beyond], [worst] * is_beyond.sum(), arrow, color=style.color, ms=4, mfc="none"
        )
    mark_on_frame(axes, "x", x[~np.isfinite(y) & ~is_pruned], "x", style.color)
    mark_on_frame(axes, "x", x[is_pruned], "|", style.color)
    # Marks on the frame do not count towards the axis's limits.
    axes.update_datalim(np.column_stack([x, np.zeros(len(x))]), updatey=False)


def best_against_trials(figure: Figure, workload: WorkloadResults, with_expected: bool) -> None:
    target, styles = workload.plan.target, line_styles(names_of(workload))
    grid = panels(figure, 1 + with_expected, 2.8)
    runs = [run for entry in workload.entries for run in entry.tuning]
    is_final = target.objective == "final" or all(math.isinf(run.rank.objective) for run in runs)
    for entry in workload.entries:
        style: dict[str, Any] = vars(styles[entry.name]) | {"markersize": 4}
        spent, best = best_so_far(entry, is_final)
        gains = np.flatnonzero(best < np.append(np.inf, best[:-1])).tolist()
        best = (target.sign if is_final else 1) * best
        grid[0].plot(spent, best, **style, markevery=gains, drawstyle="steps-post")
        _draw_spread(grid[0], entry, is_final, target.sign if is_final else 1, style["color"])
        for axes in grid[1:]:
            ranks = [run.rank.final_value for run in entry.tuning if run.status in FINISHED]
            best = target.sign * inference.expected_best(ranks)[: len(entry.repeats[0].tuning)]
            axes.plot(np.arange(len(best)) + 1, best, **style, markevery=max(len(best) // 16, 1))
    final = f"final {metric_label(target.metric)}"
    labels = f"best {final if is_final else measure_label(workload)}", f"expected best {final}"
    for axes, label in zip(grid, labels, strict=False):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.set(xlabel="trials spent", ylabel=label)
        low, high = axes.dataLim.intervaly
        if 0 < 4 * low < high < math.inf:  # The late gains are the small ones.
            use_log(axes, "y")
    add_legend(figure, styles)


def _draw_spread(axes: Axes, entry: Entry, is_final: bool, sign: int, color: str) -> None:
    """The 95% interval of the mean over repeats, which does not stretch the axes."""
    curves = [best_so_far(dataclasses.replace(entry, repeats=[r]), is_final) for r in entry.repeats]
    if len(curves) < inference.MIN_REPEATS or not all(len(spent) for spent, _ in curves):
        return
    x = best_so_far(entry, is_final)[0]
    values = np.array(
        [best[(spent.searchsorted(x, "right") - 1).clip(0)] for spent, best in curves]
    )
    if (is_known := np.isfinite(values).all(axis=0)).any():
        _, low, high = np.array([inference.mean_interval(v) for v in sign * values.T[is_known]]).T
        limits = axes.dataLim.frozen()
        axes.fill_between(x[is_known], low, high, step="post", color=color, alpha=0.15, lw=0)
        axes.dataLim.set(limits)


def _scale_as_searched(axes: Axes, dimensions: Sequence[Dimension]) -> None:
    scalings = {None if own.feasible_points else own.scaling for own in dimensions}
    low, high = axes.dataLim.intervalx
    if scalings == {"one_minus_log"} and 0 < low < high < 1 and 1 - low > 8 * (1 - high):
        axes.set_xscale("logit")
        nines = [1 - step * 10.0**-power for power in range(8) for step in (0.5, 0.1)]
        ticks = [tick for tick in nines if low <= tick <= high]
        axes.set_xticks(ticks := ticks[:: len(ticks) // 5 + 1], [f"{tick:.8g}" for tick in ticks])
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    elif scalings != {"linear"}:
        use_log_if_wide(axes, "x")


def _in_one_unit(runs: Sequence[Run], key: str) -> tuple[Callable[[Run], Any], str]:
    """A run's value, and `%` if all are percentages. Beside steps, percentages become steps."""

    def is_percent(run: Run) -> bool:
        value = run.point.hparams[key]
        return isinstance(value, str) and math.isfinite(as_number(value))

    def in_steps(run: Run) -> Any:
        value = run.point.hparams[key]
        return as_number(value) / 100 * run.point.num_train_steps if is_percent(run) else value

    if all(map(is_percent, runs)):
        return lambda run: run.point.hparams[key], "%"
    return in_steps, ""
