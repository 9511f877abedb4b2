"""The plots that only a study has."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchharness.analysis.formatting import format_value
from benchharness.analysis.report.charts import (
    GREY,
    add_legend,
    line_styles,
    panels,
    use_log,
    use_log_if_wide,
)
from benchharness.analysis.results.manifest import UNDECIDED
from benchharness.analysis.results.records import FINISHED
from benchharness.analysis.results.study_results import Run, WorkloadResults
from benchharness.analysis.statistics import inference, scoring
from benchharness.analysis.statistics.verdicts import Comparison, measure_of

_RATE = "lr_hparams.base_lr"
_MAX_LABEL = 32


def seeds_and_differences(
    figure: Figure, workload: WorkloadResults, comparisons: Sequence[Comparison]
) -> None:
    limit = _scale_limit(workload)
    tested = [row for row in comparisons if abs(row.ci_low) < limit and abs(row.ci_high) < limit]
    height = 1.0 + 0.38 * max(len(workload.entries), len(tested), 3)
    left, *right = panels(figure, 1 + bool(tested), height)
    names, measure = _names(workload), _measure_label(workload)
    for row, (entry, style) in enumerate(
        zip(workload.entries, line_styles(names).values(), strict=True)
    ):
        values = np.array([_measured(r, workload) for r in entry.retests if r.status in FINISHED])
        rows, in_view = row + np.linspace(-0.25, 0.25, len(values) + 2)[1:-1], abs(values) < limit
        left.plot(values[in_view], rows[in_view], style.marker, color=style.color, alpha=0.8, ms=5)
        _mark_failures(left, [1] * (~in_view).sum(), rows[~in_view], style.color, "y")
        if len(values) and math.isfinite(middle := _median(values, workload)):
            left.vlines(middle, row - 0.33, row + 0.33, color="black", linewidth=1.5)
    use_log_if_wide(left, "x")
    _label_rows(left, [_short(name) for name in names], measure + _direction(workload))
    for axes in right:
        for row, pair in enumerate(tested):
            color = GREY if pair.verdict == UNDECIDED else "black"
            face = "white" if pair.verdict == UNDECIDED else color
            axes.hlines(row, pair.ci_low, pair.ci_high, color=color)
            axes.plot(pair.difference, row, "o", color=color, markerfacecolor=face)
        axes.axvline(0, color=GREY, linewidth=0.9)
        pairs = [f"{_short(p.algorithm_a)}\n\N{MINUS SIGN} {_short(p.algorithm_b)}" for p in tested]
        if max(map(len, pairs)) <= _MAX_LABEL:
            pairs = [pair.replace("\n", " ") for pair in pairs]
        _label_rows(axes, pairs, f"difference in {measure}")


def metric_against_hparams(figure: Figure, workload: WorkloadResults) -> None:
    metric, names, keys = workload.plan.target.metric, _names(workload), workload.searched_keys
    grid = panels(figure, len(keys), 2.7, sharey=True)
    for axes, key in zip(grid, keys, strict=True):
        searched = [run for run in workload.runs if key in run.point.hparams]
        place = _positions(axes, [run.point.hparams[key] for run in searched])
        for entry, style in zip(workload.entries, line_styles(names).values(), strict=True):
            runs = [r for r in entry.tuning if key in r.point.hparams and r.status in FINISHED]
            x = np.array([place(run.point.hparams[key]) for run in runs])
            y = np.array([run.final(metric) for run in runs])
            axes.plot(x, y, style.marker, color=style.color, alpha=0.8, markersize=4)
            _mark_failures(axes, x[np.isnan(y)], [1] * np.isnan(y).sum(), style.color, "x")
            for run in entry.selected:
                if key in run.point.hparams:
                    spot = place(run.point.hparams[key]), run.final(metric)
                    axes.plot(*spot, "o", markersize=11, color=style.color, fillstyle="none")
        use_log_if_wide(axes, "x")
        axes.set(xlabel=key, ylabel=metric if axes.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
    use_log_if_wide(grid[0])
    add_legend(figure, names)


def expected_best(figure: Figure, workload: WorkloadResults) -> None:
    [axes], target, names = panels(figure, 1, 2.8), workload.plan.target, _names(workload)
    for entry, style in zip(workload.entries, line_styles(names).values(), strict=True):
        ranks = [run.rank[1] for run in entry.tuning if run.status in FINISHED]
        best = target.sign * inference.expected_best(ranks)[: len(entry.repeats[0].tuning)]
        gap = max(len(best) // 16, 1)
        axes.plot(np.arange(len(best)) + 1, best, **vars(style), markersize=4, markevery=gap)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set(xlabel="tuning trials", ylabel=f"best final {target.metric}")
    use_log_if_wide(axes)
    add_legend(figure, names)


def performance_profiles(figure: Figure, times: pd.DataFrame) -> None:
    [axes], profiles = panels(figure, 1, 2.8), scoring.profiles(times)
    for index, (name, style) in enumerate(line_styles(times.index).items()):
        shares, marked = profiles.loc[name], (3 * index % 20, 20)
        axes.step(scoring.TAUS, shares, where="post", **vars(style), markevery=marked, markersize=5)
    axes.set(xlabel="within this factor of the fastest", ylabel="share of workloads")
    axes.set(xlim=(1, 4), ylim=(-0.05, 1.05))
    add_legend(figure, times.index)


def against_varied(figure: Figure, family: Sequence[WorkloadResults]) -> None:
    variations = [workload.plan.variation for workload in family if workload.plan.variation]
    values, names = [variation.value for variation in variations], _names(family[0])
    result, rate = panels(figure, 2)
    for axes in (result, rate):
        place = _positions(axes, values)
        x = np.array([place(value) for value in values])
        order = np.argsort(x)
        for index, style in enumerate(line_styles(names).values()):
            y = [(_best_result if axes is result else _best_rate)(w, index) for w in family]
            axes.plot(x[order], np.array(y)[order], **vars(style), markersize=5)
        use_log_if_wide(axes)
        if x.min() > 0 and x.max() >= 8 * x.min():
            use_log(axes, "x")
        axes.set_xticks(x, [format_value(value) for value in values])
        axes.set_xlabel(variations[0].key)
    result.set_ylabel(_measure_label(family[0]))
    rate.set_ylabel(f"selected {_RATE}")
    add_legend(figure, names)


def _best_result(workload: WorkloadResults, index: int) -> float:
    runs = [run for run in workload.entries[index].retests if run.status in FINISHED]
    return _median(np.array([_measured(r, workload) for r in runs]), workload) if runs else math.nan


def _scale_limit(workload: WorkloadResults) -> float:
    """The largest value to plot. A huge but finite one would squeeze the rest into one dot."""
    target = workload.plan.target
    medians = [_best_result(workload, index) for index in range(len(workload.entries))]
    worst = max((median for median in medians if math.isfinite(median)), default=0)
    can_blow_up = target.objective == "final" and target.sign > 0 and worst > 0
    return 10 * worst if can_blow_up and all(not m < 0 for m in medians) else math.inf


def _best_rate(workload: WorkloadResults, index: int) -> float:
    rates = [run.record.hparams.get(_RATE, math.nan) for run in workload.entries[index].selected]
    return float(np.median(rates)) if rates else math.nan


def _measured(run: Run, workload: WorkloadResults) -> float:
    objective = workload.plan.target.objective
    return run.final(workload.metric) if objective == "final" else run.to_target(objective)


def _median(values: np.ndarray, workload: WorkloadResults) -> float:
    """Diverged runs count as the worst. NaN if the median run diverged or missed the target."""
    worst = workload.plan.target.sign * math.inf
    middle = float(np.median(np.where(np.isnan(values), worst, values)))
    return middle if math.isfinite(middle) else math.nan


def _names(workload: WorkloadResults) -> list[str]:
    return [entry.name for entry in workload.entries]


def _measure_label(workload: WorkloadResults) -> str:
    labels = {"steps_to_target": "steps to target", "time_to_target": "seconds to target"}
    return labels.get(measure_of(workload), f"final {workload.metric}")


def _direction(workload: WorkloadResults) -> str:
    target = workload.plan.target
    better = "higher" if target.objective == "final" and target.sign < 0 else "lower"
    return f" ({better} is better)"


def _short(name: str) -> str:
    """Cuts the middle of a long name, since names tend to differ at their ends."""
    half = _MAX_LABEL // 2
    return name if len(name) <= _MAX_LABEL else f"{name[:half]}\u2026{name[1 - half :]}"


def _label_rows(axes: Axes, labels: list[str], measure: str) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=measure)
    axes.grid(False, axis="y")


def _mark_failures(axes: Axes, x: Any, y: Any, color: str, data_axis: str) -> None:
    """Crosses on the frame: only `data_axis` is in the data's units."""
    if len(x):
        transform = getattr(axes, f"get_{data_axis}axis_transform")()
        axes.plot(x, y, "x", color=color, transform=transform, clip_on=False, in_layout=False)


def _positions(axes: Axes, values: Sequence[Any]) -> Any:
    """A function from a value to its place on the x axis, which is labelled if not numeric."""
    if all(type(value) in (int, float) for value in values):
        return float
    labels = sorted({str(value) for value in values}, key=lambda label: (len(label), label))
    axes.set_xticks(range(len(labels)), [label[:20] for label in labels])
    return lambda value: labels.index(str(value))
