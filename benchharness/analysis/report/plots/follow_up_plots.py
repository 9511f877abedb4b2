"""The plots of ablations, sensitivity and the tuning curve."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchharness.analysis.report.labels import hparam_label
from benchharness.analysis.report.plots import charts, study_plots
from benchharness.analysis.statistics.follow_ups import Ablation, Estimate
from benchharness.analysis.statistics.pairing import objective_sign
from benchharness.results.study_results import WorkloadResults

Lines = Mapping[str, Mapping[float, Estimate]]
"""For each algorithm, by the factor or the number of trials."""

FACTOR_NAMES = {0.25: "1/4", 0.5: "1/2"}


def ablations(figure: Figure, workload: WorkloadResults, found: Sequence[Ablation]) -> None:
    [axes] = charts.panels(figure, 1, 1.1 + 0.34 * len(found))
    for row, each in enumerate(found):
        study_plots.draw_difference(axes, row, each.row)
    axes.axvline(0, color=charts.GREY, linewidth=0.9)
    has_one_parent = len({each.origin.algorithm for each in found}) == 1
    names = [each.origin.label if has_one_parent else each.row.algorithm_a for each in found]
    measure = f"change in {study_plots.measure_label(workload)}"
    study_plots.label_rows(axes, [*map(study_plots.short, names)], measure)


def sensitivity(
    figure: Figure, workload: WorkloadResults, names: Sequence[str], by_hparam: Mapping[str, Lines]
) -> None:
    grid = charts.panels(figure, len(by_hparam), sharey=True)
    for axes, (key, lines) in zip(grid, by_hparam.items(), strict=True):
        _draw_lines(axes, workload, names, lines)
        axes.set_xlabel(f"factor on the selected {hparam_label(key)}")
    _finish(figure, grid, workload, names, [*by_hparam.values()])


def tuning_curve(
    figure: Figure, workload: WorkloadResults, names: Sequence[str], lines: Lines
) -> None:
    [axes] = charts.panels(figure, 1)
    _draw_lines(axes, workload, names, lines)
    axes.set_xlabel("tuning trials")
    _finish(figure, [axes], workload, names, [lines])


def _draw_lines(axes: Axes, workload: WorkloadResults, names: Sequence[str], lines: Lines) -> None:
    styles = {name: own for name, own in charts.line_styles(names).items() if name in lines}
    for index, (name, style) in enumerate(styles.items()):
        line = lines[name]
        x = np.log2(list(line)) + 0.04 * (index - (len(styles) - 1) / 2)
        intervals = [(each.mean, each.ci_low, each.ci_high) for each in line.values()]
        charts.draw_means(axes, x, intervals, style)
        has_failed = [bool(each.num_diverged or each.num_missed) for each in line.values()]
        charts.mark_on_frame(axes, "x", x[has_failed], "x", style.color)
    ticks = sorted({amount for line in lines.values() for amount in line})
    axes.set_xticks(np.log2(ticks), [FACTOR_NAMES.get(tick, f"{tick:g}") for tick in ticks])
    axes.set_xlim(math.log2(ticks[0]) - 0.25, math.log2(ticks[-1]) + 0.25)
    if charts.is_first_column(axes):
        axes.set_ylabel(study_plots.measure_label(workload))


def _finish(
    figure: Figure,
    grid: Sequence[Axes],
    workload: WorkloadResults,
    names: Sequence[str],
    panels: Sequence[Lines],
) -> None:
    """A mean that has blown up, or its interval, must not flatten the others."""
    sign = objective_sign(workload)
    drawn = [each for lines in panels for line in lines.values() for each in line.values()]
    means = np.array([each.mean for each in drawn if math.isfinite(each.mean)])
    kept = means[sign * means <= charts.outlier_limit(sign * means, reach=8)]
    if len(kept) and (span := np.ptp(kept)):
        ends = [end for each in drawn if each.mean in kept for end in (each.ci_low, each.ci_high)]
        values = [*kept, *(end for end in ends if kept.min() - span < end < kept.max() + span)]
        grid[0].set_ylim(min(values) - 0.06 * span, max(values) + 0.06 * span)
    styles = charts.line_styles(names).items()
    charts.add_styled_legend(figure, {n: s for n, s in styles if any(n in p for p in panels)})
