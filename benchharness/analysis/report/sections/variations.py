"""The section of a study's page for each `vary`: how the result and the best rate depend on it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchharness.analysis.report.labels import hparam_label, metric_label
from benchharness.analysis.report.page import PageTable, Plot, Section
from benchharness.analysis.report.plots import charts, study_plots, tuning_plots
from benchharness.analysis.statistics import rate_transfer
from benchharness.analysis.statistics.follow_ups import estimate_of
from benchharness.analysis.statistics.ranking import ranked
from benchharness.plan.manifest import folder_name
from benchharness.results.formatting import NO_VALUE, format_value
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Entry, Results, WorkloadResults

Family = Sequence[WorkloadResults]


def variation_sections(results: Results) -> list[Section]:
    sections = []
    for (name, key), family in rate_transfer.families(results).items():
        names, which = study_plots.names_of(family[0]), ""
        if len(names) > charts.MAX_LINES:
            best = WorkloadResults(family[0].plan, ranked(family[0]))
            names = study_plots.names_of(study_plots.first_few(best, results.manifest.candidates))
            which = f" Only {len(names)} leading algorithms are drawn."
        caption = (
            f"Each value was tuned anew. First: the retest's {_statistic(family)}. Second: the "
            "selected rate, with a bar to the nearest rates tried. The search cannot show a shift "
            "within its bar."
        )
        draw = partial(against_varied, family=family, key=key, names=names)
        blocks: list[Plot | PageTable] = [
            Plot(f"{folder_name(name)}-vary", "The best result and rate", caption + which, draw)
        ]
        tuned = [n for n in names if rate_transfer.searches_rate(_entry(family[0], n))]
        if tuned and any(run.status == "done" for workload in family for run in workload.runs):
            caption = (
                "Each mark is a tuning trial. If the best rate transfers, the valleys lie above "
                f"one another. {tuning_plots.MARKS}"
            )
            if family[0].plan.target.objective != "final":
                caption += " A trial that missed the target has a cross too."
            draw = partial(against_rate, family=family, key=key, names=tuned)
            title = "The result against the rate"
            blocks += [Plot(f"{folder_name(name)}-rates", title, caption + which, draw)]
            blocks += [_resolution(family, key)]
        sections.append(Section(f"{name} by {key}", blocks))
    return sections


def against_varied(figure: Figure, family: Family, key: str, names: Sequence[str]) -> None:
    values = _values(family)
    result, rate = charts.panels(figure, 2)
    place, _ = (charts.x_positions(axes, values) for axes in (result, rate))
    x = np.array([place(value) for value in values])
    order = np.argsort(x)
    for name, style in charts.line_styles(names).items():
        entries = [(family[index], _entry(family[index], name)) for index in order]
        charts.draw_means(result, x[order], [_result(*pair) for pair in entries], style)
        selected = [rate_transfer.selected_rate(entry) for _, entry in entries]
        rates, below, above = np.array([(s.rate, s.below, s.above) for s in selected]).T
        rate.plot(x[order], rates, **vars(style), markersize=5)
        ends = np.fmin(below, rates), np.fmax(above, rates)
        rate.vlines(x[order], *ends, color=style.color, alpha=0.25, linewidth=7)
    for axes in (result, rate):
        charts.use_log_if_wide(axes)
        if x.min() > 0 and x.max() >= 8 * x.min():
            charts.use_log(axes, "x")
        axes.set_xticks(x, [format_value(value) for value in values])
        axes.set_xlabel(hparam_label(key))
    result.set_ylabel(study_plots.measure_label(family[0]))
    rate.set_ylabel("selected learning rate")
    charts.add_legend(figure, names)


def against_rate(figure: Figure, family: Family, key: str, names: Sequence[str]) -> None:
    """A panel for each algorithm, and a colour for each value."""
    target = family[0].plan.target
    is_final = target.objective == "final"
    labels = [f"{hparam_label(key)} = {format_value(value)}" for value in _values(family)]
    colors = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(family)))
    styles = [
        charts.LineStyle(matplotlib.colors.to_hex(color), "os^Dv"[index % 5], "-")
        for index, color in enumerate(colors)
    ]
    worst = tuning_plots.worst_to_draw(family) if is_final else math.nan
    grid = charts.panels(figure, len(names), 2.9, sharey=True)
    for axes, name in zip(grid, names, strict=True):
        for workload, style in zip(family, styles, strict=True):
            entry = _entry(workload, name)
            runs = sorted(
                (r for r in entry.tuning if r.status in FINISHED), key=rate_transfer.rate_of
            )
            x = [rate_transfer.rate_of(run) for run in runs]
            y = [
                r.final(target.metric) if is_final else r.to_target(target.objective) for r in runs
            ]
            tuning_plots.draw_trials(axes, entry, runs, (x, y), style, worst)
            if all(len(run.point.hparams) == 1 for run in runs):  # Else other hparams vary too.
                shown = np.where(target.sign * np.array(y) > target.sign * worst, worst, y)
                axes.plot(x, shown, color=style.color, linewidth=1)
        charts.use_log_if_wide(axes, "x")
        axes.set_title(study_plots.short(name), fontsize="medium", pad=10)
        axes.set_xlabel("learning rate")
        if charts.is_first_column(axes):
            measure = study_plots.measure_label(family[0])
            axes.set_ylabel(metric_label(target.metric) if is_final else measure)
    charts.use_log_if_wide(grid[0])
    charts.add_styled_legend(figure, dict(zip(labels, styles, strict=True)))


def _statistic(family: Family) -> str:
    is_final = family[0].plan.target.objective == "final"
    return "mean, with its 95% interval, or its median if a run diverged" if is_final else "median"


def _result(workload: WorkloadResults, entry: Entry) -> tuple[float, float, float]:
    """A mean would hide the runs that diverged or missed the target."""
    if workload.plan.target.objective == "final":
        own = estimate_of(workload, entry)
        if not (own.num_diverged or own.withheld):
            return own.mean, own.ci_low, own.ci_high
    return study_plots.retest_median(workload, entry), math.nan, math.nan


def _resolution(family: Family, key: str) -> PageTable:
    def cell(entry: Entry) -> str:
        selected = rate_transfer.selected_rate(entry)
        if math.isnan(selected.rate):
            return NO_VALUE
        below, above = (format_value(rate) for rate in (selected.below, selected.above))
        return f"{format_value(selected.rate)} ({below}, {above})"

    rows = [
        {"Algorithm": name}
        | {
            f"{key} = {list(value) if isinstance(value, tuple) else value}": cell(
                _entry(workload, name)
            )
            for workload, value in zip(family, _values(family), strict=True)
        }
        for name in study_plots.names_of(family[0])
    ]
    caption = (
        "The selected rate, and in brackets the nearest rates tried below and above it, as "
        "medians over any repeats. The best rate may lie anywhere between those two."
    )
    return PageTable("The search's resolution", caption, rows)


def _values(family: Family) -> list[Any]:
    return [workload.plan.variation.value for workload in family if workload.plan.variation]


def _entry(workload: WorkloadResults, name: str) -> Entry:
    return next(entry for entry in workload.entries if entry.name == name)
