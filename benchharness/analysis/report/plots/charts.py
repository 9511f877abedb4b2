"""The style of every plot, and the curves that both kinds of report draw."""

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

from benchharness.analysis.report.page import Plot
from benchharness.analysis.statistics.edges import as_number
from benchharness.results.formatting import format_value
from benchharness.results.records import Record, read_curvature

Curves = Mapping[str, Sequence[pd.DataFrame]]
"""For each named group of runs, each run's measurements."""

GREY = "#4b535c"
MAX_LINES = 7
"""The most algorithms or configurations in one plot: as many as there are colours."""
_WIDTH = 9.6
_MAX_POINTS = 200
# Okabe and Ito's colours without the yellow. Markers and dashes also tell the lines apart.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
_MARKERS = "os^DvP<>"
_DASHES = ("-", "--", "-.", ":")
_X_LABELS = {"global_step": "step", "train_time": "seconds of training"}
_SETTINGS: Any = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 10,
    "grid.color": "#e8eaed",
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "benchharness",
    "text.parse_math": False,  # Names are the user's text.
    "text.usetex": False,
}


@dataclasses.dataclass(frozen=True)
class LineStyle:
    color: str
    marker: str
    linestyle: str


def line_styles(names: Iterable[str]) -> dict[str, LineStyle]:
    return {
        name: LineStyle(*(kind[i % len(kind)] for kind in (_COLORS, _MARKERS, _DASHES)))
        for i, name in enumerate(names)
    }


def render(draw: Callable[[Figure], None]) -> dict[str, bytes]:
    """Draws a figure, and returns its SVG and its PDF, whose bytes are reproducible."""
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts have more.
        figure = Figure(layout="constrained")
        draw(figure)
        # The layout is slow. With an engine, `savefig` would also draw everything twice.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        files = {}
        for kind, date in (("svg", "Date"), ("pdf", "CreationDate")):
            figure.savefig(file := io.BytesIO(), format=kind, metadata={date: None})
            files[kind] = file.getvalue()
    return files


def panels(figure: Figure, count: int, height: float = 3.2, **options: Any) -> list[Axes]:
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    figure.set_size_inches(_WIDTH, height * rows)
    if rows > 1:  # Leaves room for marks on the frame.
        figure.set_layout_engine("constrained", hspace=0.08)
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in grid[count:]:
        unused.remove()
    return grid[:count]


def add_legend(figure: Figure, names: Iterable[str]) -> None:
    add_styled_legend(figure, line_styles(names))


def add_styled_legend(figure: Figure, styles: Mapping[str, LineStyle]) -> None:
    handles = [Line2D([], [], **vars(style)) for style in styles.values()]
    labels = [textwrap.fill(name, 100) for name in styles]
    columns = max(min(110 // (max(map(len, labels)) + 9), len(labels)), 1)
    rows = -(-len(labels) // columns)
    columns, lines = -(-len(labels) // rows), rows + "".join(labels).count("\n")
    figure.set_figheight(figure.get_figheight() + 0.22 * lines)
    legend = figure.legend(
        handles, ["x"] * len(labels), loc="outside upper center", ncols=columns, frameon=False
    )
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
            _draw_band(axes, grid[has_data], low, middle, high, style.color)
    axes.set(xlabel=_X_LABELS[x], ylabel=y)


def _draw_band(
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
