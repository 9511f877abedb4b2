"""The plots of a study's retest and scores."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchharness.analysis.report.labels import metric_label
from benchharness.analysis.report.plots.charts import (
    GREY,
    MAX_LINES,
    LineStyle,
    add_legend,
    line_styles,
    mark_on_frame,
    panels,
    use_log_if_wide,
)
from benchharness.analysis.statistics import scoring
from benchharness.analysis.statistics.verdicts import Comparison, measure_of
from benchharness.plan.manifest import UNDECIDED
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Entry, Run, WorkloadResults

_MAX_LABEL = 32
_PLAIN = LineStyle(GREY, "o", "-")


def seeds_and_differences(
    figure: Figure, workload: WorkloadResults, comparisons: Sequence[Comparison]
) -> None:
    limit = _scale_limit(workload)
    tested = [row for row in comparisons if abs(row.ci_low) < limit and abs(row.ci_high) < limit]
    height = 1.0 + 0.38 * max(len(workload.entries), len(tested), 3)
    left, *right = panels(figure, 1 + bool(tested), height)
    _draw_seeds(left, workload, line_styles(names_of(workload)))
    for axes in right:
        for row, pair in enumerate(tested):
            draw_difference(axes, row, pair)
        axes.axvline(0, color=GREY, linewidth=0.9)
        pairs = [f"{short(p.algorithm_a)}\n\N{MINUS SIGN} {short(p.algorithm_b)}" for p in tested]
        if max(map(len, pairs)) <= _MAX_LABEL:
            pairs = [pair.replace("\n", " ") for pair in pairs]
        label_rows(axes, pairs, f"difference in {measure_label(workload)}")


def ranking(
    figure: Figure, workload: WorkloadResults, groups: Mapping[str, range], coloured: Sequence[str]
) -> None:
    """A row for each algorithm, in the workload's order, and a bar beside each group."""
    figure.set_size_inches(figure.get_figwidth(), 1.0 + 0.24 * len(workload.entries))
    if not groups:
        _draw_seeds(figure.subplots(), workload, line_styles(coloured))
        return
    width = min((0.24 * len(groups) + 0.384) / figure.get_figwidth(), 0.6)
    seeds, bars = figure.subplots(1, 2, width_ratios=(1, width))
    _draw_seeds(seeds, workload, line_styles(coloured))
    for column, rows in enumerate(groups.values()):
        bars.vlines(column, rows[0] - 0.3, rows[-1] + 0.3, color=GREY, linewidth=4)
    bars.set_xticks(range(len(groups)), list(groups))
    bars.set_yticks(range(len(workload.entries)), [])
    bars.set(xlim=(-0.7, len(groups) - 0.3), ylim=seeds.get_ylim(), xlabel="group")
    bars.tick_params(length=0)
    bars.spines[:].set_visible(False)
    bars.grid(False, axis="x")
    seeds.grid(True, axis="y")


def _draw_seeds(axes: Axes, workload: WorkloadResults, styles: Mapping[str, LineStyle]) -> None:
    limit, size = _scale_limit(workload), 5 if len(workload.entries) <= MAX_LINES else 3.5
    for row, entry in enumerate(workload.entries):
        style = styles.get(entry.name, _PLAIN)
        values = np.array([_measured(r, workload) for r in entry.retests if r.status in FINISHED])
        rows, in_view = row + np.linspace(-0.25, 0.25, len(values) + 2)[1:-1], abs(values) < limit
        axes.plot(
            values[in_view], rows[in_view], style.marker, color=style.color, alpha=0.8, ms=size
        )
        mark_on_frame(axes, "y", rows[~in_view], "x", style.color)
        if len(values) and math.isfinite(middle := _median(values, workload)):
            axes.vlines(middle, row - 0.33, row + 0.33, color="black", linewidth=1.5)
    use_log_if_wide(axes, "x")
    labels = [short(name) for name in names_of(workload)]
    label_rows(axes, labels, measure_label(workload) + _direction(workload))


def draw_difference(axes: Axes, row: int, pair: Comparison) -> None:
    color = GREY if pair.verdict == UNDECIDED else "black"
    face = "white" if pair.verdict == UNDECIDED else color
    if pair.margin > 0:
        axes.fill_betweenx([row - 0.4, row + 0.4], -pair.margin, pair.margin, color="#cfe3f1", lw=0)
    axes.hlines(row, pair.ci_low, pair.ci_high, color=color)
    axes.plot(pair.difference, row, "o", color=color, markerfacecolor=face)


def performance_profiles(figure: Figure, profiles: pd.DataFrame) -> None:
    [axes] = panels(figure, 1, 2.8)
    for index, (name, style) in enumerate(line_styles(profiles.index).items()):
        shares, marked = profiles.loc[name], (3 * index % 20, 20)
        axes.step(scoring.TAUS, shares, where="post", **vars(style), markevery=marked, markersize=5)
    axes.set(xlabel="within this factor of the fastest", ylabel="share of workloads")
    axes.set(xlim=(1, 4), ylim=(-0.05, 1.05))
    add_legend(figure, profiles.index)


def first_few(workload: WorkloadResults, candidates: Collection[str]) -> WorkloadResults:
    """As many algorithms as one plot can hold, in their order: any candidates, and the first."""
    kept = sorted(names_of(workload), key=lambda name: name not in candidates)[:MAX_LINES]
    return dataclasses.replace(workload, entries=[e for e in workload.entries if e.name in kept])


def retest_median(workload: WorkloadResults, entry: Entry) -> float:
    runs = [run for run in entry.retests if run.status in FINISHED]
    return _median(np.array([_measured(r, workload) for r in runs]), workload) if runs else math.nan


def _scale_limit(workload: WorkloadResults) -> float:
    """The largest value to plot. A huge but finite one would squeeze the rest into one dot."""
    target = workload.plan.target
    medians = [retest_median(workload, entry) for entry in workload.entries]
    worst = max((median for median in medians if math.isfinite(median)), default=0)
    can_blow_up = target.objective == "final" and target.sign > 0 and worst > 0
    return 10 * worst if can_blow_up and all(not m < 0 for m in medians) else math.inf


def _measured(run: Run, workload: WorkloadResults) -> float:
    objective = workload.plan.target.objective
    return run.final(workload.metric) if objective == "final" else run.to_target(objective)


def _median(values: np.ndarray, workload: WorkloadResults) -> float:
    """Diverged runs count as the worst. NaN if the median run diverged or missed the target."""
    worst = workload.plan.target.sign * math.inf
    middle = float(np.median(np.where(np.isnan(values), worst, values)))
    return middle if math.isfinite(middle) else math.nan


def names_of(workload: WorkloadResults) -> list[str]:
    return [entry.name for entry in workload.entries]


def measure_label(workload: WorkloadResults) -> str:
    labels = {"steps_to_target": "steps to target", "time_to_target": "seconds to target"}
    return labels.get(measure_of(workload), f"final {metric_label(workload.metric)}")


def _direction(workload: WorkloadResults) -> str:
    target = workload.plan.target
    better = "higher" if target.objective == "final" and target.sign < 0 else "lower"
    return f" ({better} is better)"


def short(name: str) -> str:
    """Cuts the middle of a long name, since names tend to differ at their ends."""
    half = _MAX_LABEL // 2
    return name if len(name) <= _MAX_LABEL else f"{name[:half]}\u2026{name[1 - half :]}"


def label_rows(axes: Axes, labels: list[str], measure: str) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=measure)
    axes.grid(False, axis="y")
