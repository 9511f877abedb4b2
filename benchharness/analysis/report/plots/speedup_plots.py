"""The plots of a workload's speed-ups, and of the losses behind them."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchharness.analysis.report.plots import charts
from benchharness.analysis.report.plots.study_plots import short
from benchharness.analysis.statistics.scaling.speedup import Speedup
from benchharness.analysis.statistics.scaling.study_speedups import Scale, Scaling
from benchharness.results.formatting import format_value

_MAX_PANELS = 6
_CHARACTER_INCHES = 0.095


def speedups(figure: Figure, scaling: Scaling, names: Sequence[str]) -> None:
    """Against scale, with a panel for each budget. With one scale, against the budget."""
    styles = charts.line_styles(names)
    del styles[scaling.baseline]
    if len(scaling.scales) > 1:
        x = np.log(scaling.sizes) if scaling.sizes else np.arange(len(scaling.scales))
        labels = [_scale_label(scale, "{}\n({})") for scale in scaling.scales]
        axis = "scale (parameters)" if scaling.scales[0].num_params else "scale"
        budgets = scaling.budgets[-_MAX_PANELS:]
        panels = {f"{b:,} steps": [(scale, b) for scale in scaling.scales] for b in budgets}
    else:
        x, labels, axis = np.log(scaling.budgets), [f"{b:,}" for b in scaling.budgets], "steps"
        panels = {"": [(scaling.scales[0], budget) for budget in scaling.budgets]}
    limits = _limits([m.speedup for m in scaling.measurements if m.algorithm in styles])
    span, grid = np.ptp(x) or 1, charts.panels(figure, len(panels), sharey=True)
    for axes, (title, cells) in zip(grid, panels.items(), strict=True):
        axes.axhline(1, color=charts.GREY, linewidth=0.9)
        for index, (name, style) in enumerate(styles.items()):
            shift = 0.025 * span * (index - (len(styles) - 1) / 2)
            found = [scale.at(name, budget).speedup for scale, budget in cells]
            _draw_intervals(axes, x + shift, found, style, limits)
        axes.set(ylim=limits, xlim=(x.min() - 0.18 * span, x.max() + 0.18 * span), xlabel=axis)
        if 0 < 8 * limits[0] < limits[1]:
            charts.use_log(axes, "y")
        _set_ticks(figure, axes, x, labels)
        axes.set_title(title, fontsize="medium")
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(f"speed-up over {short(scaling.baseline)}")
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
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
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
        for name, style in styles.items():
            points = [m.losses for m in scale.measurements if m.algorithm == name and m.losses]
            x, y = [p.data for p in points], [scaling.sign * p.mean for p in points]
            axes.plot(x, y, style.marker, color=style.color, markersize=5, zorder=3)
        for curve in scale.baseline.curves[:1]:
            data, values = np.exp(curve.log_data), scaling.sign * curve.losses
            first, last = scale.baseline.points[0].data, scale.baseline.points[-1].data
            for reach, dashes in ((1.3, ":"), (1.0001, "-")):
                near = (data >= first / reach) & (data <= last * reach)
                axes.plot(data[near], values[near], dashes, color=styles[scaling.baseline].color)
        if any(m.losses for m in scale.measurements):
            charts.use_log(axes, "x")
            axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _count(value)))
        axes.set_title(_scale_label(scale, "{} ({} parameters)"), fontsize="medium")
        axes.set_xlabel("training examples")
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(f"final {scaling.metric}")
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
    return form.format(short(scale.name), _count(scale.num_params))


def _count(number: float) -> str:
    """`130M`"""
    power = min(max(int(math.log10(max(number, 1)) + 1e-9) // 3, 0), 4)
    return format_value(number / 1000**power) + ("", "k", "M", "B", "T")[power]
