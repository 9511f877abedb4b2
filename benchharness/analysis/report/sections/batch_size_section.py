"""What a study's page says of the critical batch size."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchharness.analysis.report.page import PageTable, Plot, Section
from benchharness.analysis.report.plots import charts
from benchharness.analysis.report.sentences.tuning_sentences import limit_of_scope
from benchharness.analysis.statistics import inference
from benchharness.analysis.statistics.scaling.critical_batch import MIN_SIZES, CriticalBatch
from benchharness.analysis.statistics.verdicts import scope_of
from benchharness.plan.manifest import folder_name
from benchharness.results.formatting import format_interval, format_value, join_some

Fits = Mapping[str, CriticalBatch]
"""By algorithm."""


def csv_table(by_workload: Mapping[str, Fits]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "workload": workload,
            "algorithm": name,
            "critical_batch_size": fit.value,
            "ci_low": fit.ci_low,
            "ci_high": fit.ci_high,
            "min_steps": fit.min_steps,
            "extrapolated": fit.extrapolated,
            "batch_sizes": list(fit.steps),
            "scope": scope_of(fit.entries),
        }
        for workload, fits in by_workload.items()
        for name, fit in fits.items()
    )


def headline(fits: Fits) -> str:
    each = [f"{_describe(fit)} for {name}" for name, fit in _fitted(fits).items()]
    if not each:
        return f"None: it needs {MIN_SIZES} batch sizes at which every retest reached the target."
    return f"{join_some(each)}. {_limit(fits)}".strip()


def section(workload: str, fits: Fits) -> Section:
    rows = [
        {
            "Algorithm": name,
            "Critical batch size": _describe(fit),
            "Fewest steps": format_value(fit.min_steps),
            "Batch sizes used": ", ".join(map(str, fit.steps)),
        }
        for name, fit in fits.items()
    ]
    caption = (
        "The fit of S = S_min (1 + B_crit/B) to the mean steps, with a 95% interval. It needs "
        f"{MIN_SIZES} batch sizes, and leaves out any at which a retest missed the target."
    )
    blocks: list[Plot | PageTable] = [PageTable("The fit", caption, rows, _limit(fits))]
    if drawn := dict(list(_fitted(fits).items())[: charts.MAX_LINES]):
        caption = (
            "Marks are the retest's means with their 95% intervals, and lines the fits. The "
            "vertical line is the critical batch size, where a run takes twice the fewest steps, "
            "and the band its interval."
        )
        name = f"{folder_name(workload)}-critical-batch"
        draw = partial(_draw, fits=drawn)
        blocks.insert(0, Plot(name, "Steps against batch size", caption, draw, _limit(fits)))
    return Section(f"Critical batch size on {workload}", blocks)


def _limit(fits: Fits) -> str:
    return limit_of_scope([entry for fit in fits.values() for entry in fit.entries])


def _fitted(fits: Fits) -> Fits:
    return {name: fit for name, fit in fits.items() if not math.isnan(fit.value)}


def _describe(fit: CriticalBatch) -> str:
    text = format_interval(fit.value, fit.ci_low, fit.ci_high)
    return f"{text} by extrapolation" if fit.extrapolated else text


def _draw(figure: Figure, fits: Fits) -> None:
    [axes] = charts.panels(figure, 1, 3.6)
    sizes = sorted({size for fit in fits.values() for size in fit.steps})
    x = np.geomspace(sizes[0] / 1.5, sizes[-1] * 1.5, 100)
    for name, style in charts.line_styles(fits).items():
        fit, color = fits[name], style.color
        samples = (np.array([*sample.values()]) for sample in fit.steps.values())
        mean, low, high = np.array([inference.mean_interval(sample) for sample in samples]).T
        axes.plot(x, fit.min_steps * (1 + fit.value / x), color=color, linestyle=style.linestyle)
        axes.plot(list(fit.steps), mean, style.marker, color=color)
        axes.vlines(list(fit.steps), np.maximum(low, mean / 10), high, color=color, linewidth=1.2)
        axes.axvline(fit.value, color=color, linewidth=0.9, linestyle=style.linestyle)
        axes.axvspan(*np.clip([fit.ci_low, fit.ci_high], x[0], x[-1]), color=color, alpha=0.1, lw=0)
    axes.set(xlim=(x[0], x[-1]), xlabel="batch size (examples)", ylabel="steps to target")
    for which in "xy":
        charts.use_log(axes, which)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    labels = (f"{name}: critical at {format_value(fit.value)}" for name, fit in fits.items())
    charts.add_legend(figure, labels)
