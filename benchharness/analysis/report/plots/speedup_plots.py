"""The plots of a workload's speed-ups, and of the losses behind them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchharness.analysis.report.labels import abbreviated, hparam_label, metric_label
from benchharness.analysis.report.plots import charts
from benchharness.analysis.report.plots.study_plots import short
from benchharness.analysis.statistics import inference
from benchharness.analysis.statistics.edges import as_number
from benchharness.analysis.statistics.scaling.speedup import Speedup
from benchharness.analysis.statistics.scaling.study_speedups import Scale, Scaling
from benchharness.results.formatting import format_value

_MAX_PANELS = 6
_CHARACTER_INCHES = 0.095


Panels = Mapping[str, Sequence[tuple[Scale, str]]]
"""By a panel's title, the scale and the budget's length at each place of its axis."""


def speedups(figure: Figure, scaling: Scaling, names: Sequence[str]) -> None:
    """Against scale, with a panel for each budget. With one scale, against the budget."""
    scales, lengths = scaling.scales, list(scaling.budgets.values())
    if len(scales) > 1:
        x = np.log(scaling.sizes) if scaling.sizes else np.arange(len(scales))
        labels = [_scale_label(scale, "{}\n({})") for scale in scales]
        axis = "scale (parameters)" if scales[0].num_params else "scale"
        panels = {own: [(scale, own) for scale in scales] for own in lengths[-_MAX_PANELS:]}
    else:
        x, labels, axis = np.log(list(scaling.budgets)), lengths, "budget"
        losses = [scales[0].at(scaling.baseline, length).losses for length in lengths]
        if (tokens := scales[0].tokens_per_example) and all(losses):
            labels = [abbreviated(each.data * tokens) for each in losses if each]
            axis = "training tokens"
        panels = {"": [(scales[0], length) for length in lengths]}
    _draw_speedups(figure, scaling.baseline, names, panels, (x, labels, axis))


def against_varied(figure: Figure, family: Sequence[Scaling], names: Sequence[str]) -> None:
    """At the largest budget, with a panel for each scale."""
    variations = [each.variation for each in family if each.variation]
    numbers = np.array([as_number(variation.value) for variation in variations])
    is_ordered = (numbers > 0).all() and (np.diff(numbers) > 0).all()
    x = np.log(numbers) if is_ordered else np.arange(len(family))
    labels = [short(format_value(variation.value)) for variation in variations]
    panels = {
        scale.name: [(each.scale_named(scale.name), family[0].longest) for each in family]
        for scale in family[0].scales[-_MAX_PANELS:]
    }
    axis = x, labels, hparam_label(variations[0].key)
    _draw_speedups(figure, family[0].baseline, names, panels, axis)


def _draw_speedups(
    figure: Figure,
    baseline: str,
    names: Sequence[str],
    panels: Panels,
    axis: tuple[np.ndarray, Sequence[str], str],
) -> None:
    (x, labels, about), styles = axis, charts.line_styles(names)
    del styles[baseline]
    cells = [cell for own in panels.values() for cell in own]
    limits = _limits([scale.at(name, own).speedup for scale, own in cells for name in styles])
    span, grid = np.ptp(x) or 1, charts.panels(figure, len(panels), sharey=True)
    for axes, (title, places) in zip(grid, panels.items(), strict=True):
        axes.axhline(1, color=charts.GREY, linewidth=0.9)
        for index, (name, style) in enumerate(styles.items()):
            shift = 0.025 * span * (index - (len(styles) - 1) / 2)
            found = [scale.at(name, length).speedup for scale, length in places]
            _draw_intervals(axes, x + shift, found, style, limits)
        axes.set(ylim=limits, xlim=(x.min() - 0.18 * span, x.max() + 0.18 * span), xlabel=about)
        if 0 < 8 * limits[0] < limits[1]:
            charts.use_log(axes, "y")
        _set_ticks(figure, axes, x, labels)
        axes.set_title(title, fontsize="medium")
        if charts.is_first_column(axes):
            axes.set_ylabel(f"speed-up over {short(baseline)}")
    charts.add_styled_legend(figure, styles)


def _set_ticks(figure: Figure, axes: Axes, x: np.ndarray, labels: Sequence[str]) -> None:
    """Turns the labels upright if neighbours would run into each other."""
    columns = axes.get_gridspec().ncols  # type: ignore[union-attr]
    inches = 0.9 * figure.get_figwidth() / columns
    gaps = np.diff(x) / np.ptp(axes.get_xlim()) * inches
    widths = _CHARACTER_INCHES * np.array([max(map(len, each.split("\n"))) for each in labels])
    if (gaps >= (widths[1:] + widths[:-1]) / 2).all():
        axes.set_xticks(x, labels)
    else:
        one_line = [label.replace("\n", " ") for label in labels]
        axes.set_xticks(x, one_line, rotation=90)
        if charts.is_first_column(axes):
            height = figure.get_figheight() + 0.7 * _CHARACTER_INCHES * max(map(len, one_line))
            figure.set_figheight(height)


def _limits(found: Sequence[Speedup]) -> tuple[float, float]:
    """Every estimate and 1, and the intervals' ends unless they would squeeze the estimates."""
    values = [1.0, *(speedup.value for speedup in found if 0 < speedup.value < math.inf)]
    ends = [end for speedup in found for end in (speedup.ci_low, speedup.ci_high)]
    values += [end for end in ends if min(values) / 1.6 < end < 1.6 * max(values)]
    low, high = min(values), max(values)
    return max(low / 1.08 - 0.02 * high, low / 1.5), high * 1.08


def _draw_intervals(
    axes: Axes,
    x: np.ndarray,
    found: Sequence[Speedup],
    style: charts.LineStyle,
    limits: tuple[float, float],
) -> None:
    values = [speedup.value if 0 < speedup.value < math.inf else math.nan for speedup in found]
    axes.plot(x, values, color=style.color, linestyle=style.linestyle)
    for place, value, speedup in zip(x, values, found, strict=True):
        ends = np.array([speedup.ci_low, speedup.ci_high])
        ends = np.where(np.isnan(ends), speedup.value, ends)
        axes.plot([place, place], ends.clip(*limits), color=style.color, linewidth=1.2)
        for end, limit, sign, arrow in zip(ends, limits, (-1, 1), "v^", strict=True):
            if sign * end > sign * limit:
                axes.plot(place, limit, arrow, color=style.color, markersize=4, clip_on=False)
        face = "white" if speedup.extrapolated else style.color
        axes.plot(place, value, style.marker, color=style.color, markerfacecolor=face)


def losses(figure: Figure, scaling: Scaling, names: Sequence[str]) -> None:
    styles = charts.line_styles(names)
    grid = charts.panels(figure, len(scaling.scales), sharey=True)
    for axes, scale in zip(grid, scaling.scales, strict=True):
        unit = scale.tokens_per_example or 1
        drawn = [(m, m.losses) for m in scale.measurements if m.losses and m.algorithm in styles]
        for name, style in styles.items():
            points = [own for m, own in drawn if m.algorithm == name]
            samples = (scaling.sign * np.array([*own.sample.values()]) for own in points)
            x, marks = [unit * own.data for own in points], dataclasses.replace(style, linestyle="")
            charts.draw_means(axes, x, map(inference.mean_interval, samples), marks)
        for curve in scale.baseline.curves[:1]:
            data, values = np.exp(curve.log_data), scaling.sign * curve.losses
            first, last = scale.baseline.points[0].data, scale.baseline.points[-1].data
            for reach, dashes in ((1.15, ":"), (1.0001, "-")):
                near = (data >= first / reach) & (data <= last * reach)
                color = styles[scaling.baseline].color
                axes.plot(unit * data[near], values[near], dashes, color=color)
        for m, own in drawn:
            if (
                m.algorithm != scaling.baseline
                and m.speedup.value > 0
                and not m.speedup.extrapolated
            ):
                ends, y = unit * own.data * np.array([1, m.speedup.value]), scaling.sign * own.mean
                axes.plot(ends, [y, y], "--", color=styles[m.algorithm].color, linewidth=0.8)
        if drawn:
            _set_data_ticks(axes, sorted({unit * own.data for _, own in drawn}))
        axes.set_title(_scale_label(scale, "{} ({} parameters)"), fontsize="medium")
        axes.set_xlabel(f"training {scale.unit}")
        if charts.is_first_column(axes):
            axes.set_ylabel(f"final {metric_label(scaling.metric)}")
    for axes in grid:  # Once all are drawn, since they share the axis.
        charts.use_log_if_wide(axes)
    plain = {
        name: charts.LineStyle(style.color, style.marker, "-" if name == scaling.baseline else "")
        for name, style in styles.items()
    }
    charts.add_styled_legend(figure, plain)


def _scale_label(scale: Scale, form: str) -> str:
    if not (scale.name and scale.num_params):
        return short(scale.name)
    return form.format(short(scale.name), abbreviated(scale.num_params))


def _set_data_ticks(axes: Axes, budgets: Sequence[float]) -> None:
    charts.use_log(axes, "x")
    if len(budgets) <= 5 and budgets[-1] < 10 * budgets[0]:  # Too narrow for round numbers.
        axes.set_xticks(budgets)
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: abbreviated(value)))
