"""The parts of every plot, and the curves that both kinds of report draw."""

import dataclasses
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchharness.analysis.report.labels import metric_label
from benchharness.analysis.report.page import Plot
from benchharness.analysis.report.plots.styles import PAGE, Style
from benchharness.analysis.statistics.edges import as_number
from benchharness.results.formatting import format_value
from benchharness.results.records import Record, read_curvature

Curves = Mapping[str, Sequence[pd.DataFrame]]
"""For each named group of runs, each run's measurements."""

GREY = "#4b535c"
MAX_LINES = 7
"""The most algorithms or configurations in one plot: as many as there are colours."""
_MAX_POINTS = 200
_ONE_PANEL_INCHES = 6.0
_MARKERS = "os^DvP<>"
_DASHES = ("-", "--", "-.", ":")
_X_LABELS = {"global_step": "training steps", "train_time": "seconds of training"}


@dataclasses.dataclass(frozen=True)
class LineStyle:
    color: str
    marker: str
    linestyle: str


def line_styles(names: Iterable[str]) -> dict[str, LineStyle]:
    colors = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", [GREY])
    return {
        name: LineStyle(*(kind[i % len(kind)] for kind in (colors, _MARKERS, _DASHES)))
        for i, name in enumerate(names)
    }


def render(
    draw: Callable[[Figure], None], style: Style = PAGE, kinds: Iterable[str] = ("svg", "pdf")
) -> dict[str, bytes]:
    """Draws a figure, and returns its files, whose bytes are reproducible."""
    with matplotlib.rc_context(dict(style)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts have more.
        figure = Figure(layout="constrained")
        draw(figure)
        _wrap_labels(figure)
        # The layout is slow. With an engine, `savefig` would also draw everything twice.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        files = {}
        for kind in kinds:
            undated = {"Date" if kind == "svg" else "CreationDate": None}
            figure.savefig(file := io.BytesIO(), format=kind, metadata=undated)
            files[kind] = file.getvalue()
    return files


def characters_in(inches: float) -> int:
    """About how many fit, in the style's type."""
    return max(int(inches * 125 / matplotlib.rcParams["font.size"]), 8)


def _wrap_labels(figure: Figure) -> None:
    for axes in figure.axes:
        grid: Any = axes.get_gridspec()
        room = 0.85 * figure.get_figwidth() / grid.ncols, figure.get_figheight() / grid.nrows
        if axes.yaxis_inverted():  # It has rows, whose names take room.
            room = 0.6 * room[0], room[1]
        for label, inches in zip((axes.xaxis.label, axes.yaxis.label), room, strict=True):
            label.set_text(textwrap.fill(label.get_text(), characters_in(inches)))


def panels(figure: Figure, count: int, height: float = 3.2, **options: Any) -> list[Axes]:
    """`height` is that of a row on the page. In a paper's column, they go below one another."""
    width = matplotlib.rcParams["figure.figsize"][0]
    if width < _ONE_PANEL_INCHES:
        columns = 1 if count <= 3 else 2
        share = 0.75 if count == 3 else 1 / columns**0.5  # Three must fit on a page too.
        height = max(height * width / 5 * share, min(height, 1.3))
    else:
        columns = 2 if count == 4 else min(count, 3)
        width = width if columns > 1 else _ONE_PANEL_INCHES
    rows = -(-count // columns)
    figure.set_size_inches(width, height * rows)
    if rows > 1:  # Leaves room for marks on the frame.
        figure.set_layout_engine("constrained", hspace=0.08)
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in grid[count:]:
        unused.remove()
    return grid[:count]


def is_first_column(axes: Axes) -> bool:
    return bool((place := axes.get_subplotspec()) and place.is_first_col())


def draw_means(axes: Axes, x: Any, intervals: Iterable[Sequence[float]], style: LineStyle) -> None:
    """Each of `intervals` is a mean and the two ends of its error bar."""
    mean, low, high = np.array(list(intervals), float).reshape(-1, 3).T
    own: dict[str, Any] = vars(style) | {"markersize": 4.5, "elinewidth": 1, "capsize": 2}
    axes.errorbar(x, mean, np.nan_to_num([mean - low, high - mean]).clip(0), **own)


def outlier_limit(values: Any, reach: float) -> float:
    """Where a plot of `values` ends, if lower is better: `reach` times as far as most of them."""
    finite = np.array(values, float)[np.isfinite(values)]
    if len(finite) < 4 or (most := np.quantile(finite, 0.7)) == finite.min():
        return math.inf
    return float(finite.min() + reach * (most - finite.min()))


def add_legend(figure: Figure, names: Iterable[str]) -> None:
    add_styled_legend(figure, line_styles(names))


def add_styled_legend(figure: Figure, styles: Mapping[str, LineStyle]) -> None:
    if not styles:
        return
    handles = [Line2D([], [], **vars(style)) for style in styles.values()]
    room = characters_in(figure.get_figwidth())
    labels = [textwrap.fill(name, max(room - 12, 8)) for name in styles]
    columns = max(min(room // (max(map(len, labels)) + 7), len(labels)), 1)
    rows = -(-len(labels) // columns)
    columns, lines = -(-len(labels) // rows), rows + "".join(labels).count("\n")
    figure.set_figheight(figure.get_figheight() + 0.22 * lines)
    place: Any = {"loc": "outside upper center", "ncols": columns, "columnspacing": 1.2}
    legend = figure.legend(handles, ["x"] * len(labels), frameon=False, **place)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # Afterwards, as matplotlib hides labels that start with "_".


def use_log(axes: Axes, which: str) -> None:
    """A log scale with plain numbers on it."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = sorted(axis.get_view_interval())
    subs: tuple[int, ...] = (1, 2, 5) if high < 200 * low else (1,)
    if which == "x" and 20 * low < high < 200 * low:  # Small numbers make long labels.
        subs = (1, 3)
    is_crowded = which == "x" and high > 1e8 * low  # Its labels would run into each other.
    axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=5 if is_crowded else None))
    axis.set_major_formatter(lambda value, _: format_value(float(value)))
    axis.set_minor_locator(ticker.NullLocator())


def use_log_if_wide(axes: Axes, which: str = "y") -> None:
    low, high = getattr(axes.dataLim, f"interval{which}")
    if 0 < 8 * low < high < np.inf:
        use_log(axes, which)


def mark_on_frame(axes: Axes, data_axis: str, places: Any, marker: str, color: Any) -> None:
    """Marks on the top edge at `places` along "x", or on the right edge along "y"."""
    if len(places):
        transform, edge = getattr(axes, f"get_{data_axis}axis_transform")(), [1] * len(places)
        x, y = (places, edge) if data_axis == "x" else (edge, places)
        axes.plot(x, y, marker, color=color, transform=transform, clip_on=False, in_layout=False)


def x_positions(axes: Axes, values: Sequence[Any]) -> Callable[[Any], float]:
    """A function from a value to its place on the x axis, which is labelled if not numeric."""
    if all(math.isfinite(as_number(value)) for value in values):
        return as_number
    labels = sorted({str(value) for value in values}, key=lambda label: (len(label), label))
    axes.set_xticks(range(len(labels)), [label[:20] for label in labels])
    return lambda value: labels.index(str(value))


def draw_curves(axes: Axes, curves: Curves, x: str, y: str) -> None:
    """Each group's median, with a band over the middle half of its runs."""
    for index, (name, style) in enumerate(line_styles(curves).items()):
        runs = [reports[[x, y]].to_numpy(float) for reports in curves[name] if {x, y} <= {*reports}]
        runs = [kept for run in runs if len(kept := run[np.isfinite(run).all(axis=1)])]
        if not runs:
            continue
        if x == "train_time" and all(len(run) == 1 for run in runs):
            # Single reports share no moment to interpolate at, so draw them at their median time.
            median_time = np.median([run[0, 0] for run in runs])
            runs = [np.array([[median_time, run[0, 1]]]) for run in runs]
        grid = np.unique(np.concatenate([run[:, 0] for run in runs]))
        grid = grid[np.linspace(0, len(grid) - 1, min(len(grid), _MAX_POINTS)).astype(int)]
        values = np.array([np.interp(grid, run[:, 0], run[:, 1], np.nan, np.nan) for run in runs])
        # Draw only where at least half of the runs have data, or the slowest would bias the line.
        has_data = 2 * np.isfinite(values).sum(axis=0) >= len(runs)
        if has_data.any():
            low, middle, high = np.nanpercentile(values[:, has_data], [25, 50, 75], axis=0)
            gap = max(len(middle) // 6, 1)
            marked = index * gap // len(curves), gap
            axes.plot(grid[has_data], middle, **vars(style), markevery=marked, markersize=4)
            draw_band(axes, grid[has_data], low, middle, high, style.color)
    axes.set(xlabel=_X_LABELS[x], ylabel=metric_label(y))


def draw_band(
    axes: Axes, x: np.ndarray, low: np.ndarray, middle: np.ndarray, high: np.ndarray, color: str
) -> None:
    """Where runs blew up, the band is clipped and does not stretch the axis."""
    limits = axes.dataLim.frozen()
    axes.fill_between(x, low, high, color=color, alpha=0.16, linewidth=0)
    axes.dataLim.set(limits)
    for edge in (low, high):
        near = abs(edge - middle) <= abs(middle)
        axes.update_datalim(np.column_stack([x[near], edge[near]]))


def learning_curves(figure: Figure, curves: Curves, metric: str, target: float | None) -> None:
    has_time = any("train_time" in reports for runs in curves.values() for reports in runs)
    grid = panels(figure, 1 + has_time, sharey=True)
    for axes, x in zip(grid, _X_LABELS, strict=False):
        draw_curves(axes, curves, x, metric)
        axes.locator_params("x", nbins=6)  # Small fractions of a second have long labels.
        if target is not None:
            axes.axhline(target, color=GREY, linewidth=0.9, linestyle=(0, (1, 2)))
    use_log_if_wide(grid[0])
    ends = [np.max(line.get_xdata()) for line in grid[-1].lines if line.get_marker() != "None"]
    if ends and 0 < 8 * min(ends) < max(ends):  # Keeps the fastest runs visible.
        use_log(grid[-1], "x")
    add_legend(figure, curves)


def sharpness_plots(name: str, caption: str, groups: Mapping[str, list[Record]]) -> list[Plot]:
    """One plot of the Hessian's largest eigenvalue, or none if no trial has measured it."""
    curves = {
        group: [table for record in records for table in read_curvature(record)]
        for group, records in groups.items()
    }
    measured = {column for runs in curves.values() for reports in runs for column in reports}
    columns = sorted(c for c in measured if c.endswith(("/max_eig_hess", "/max_eig_precond")))

    def draw(figure: Figure) -> None:
        for axes, column in zip(panels(figure, len(columns)), columns, strict=True):
            draw_curves(axes, curves, "global_step", column)
            use_log_if_wide(axes)
        add_legend(figure, curves)

    return [Plot(name, "Sharpness", caption, draw)] if columns else []
