"""The report's account of what `benchharness explain` measured. It claims no cause."""

import collections
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchharness.analysis.report.page import Page, PageTable, Plot, Section
from benchharness.analysis.report.plots import charts
from benchharness.results.explanations import MISMATCH, file_for, read_explanations
from benchharness.results.formatting import NO_VALUE, join_with_and
from benchharness.results.study_results import Results, Run

_LANDSCAPE = {
    "sharpness": "sharpness",
    "preconditioned_sharpness": "preconditioned sharpness",
    "noise_scale": "gradient noise scale (examples)",
}
_UPDATES = {"update_rms": "update RMS", "update_ratio": "update RMS / weight RMS"}
_TOLERATED_MISMATCH = 1e-3


def add_explanations(page: Page, results: Results) -> None:
    by_workload: dict[str, dict[str, list[pd.DataFrame]]] = collections.defaultdict(dict)
    tables = []
    for run, table in read_explanations(results):
        if table.empty:
            continue
        by_workload[run.workload.name].setdefault(run.algorithm, []).append(table)
        about = {"workload": run.workload.name, "algorithm": run.algorithm, "repeat": run.repeat}
        tables.append(pd.concat([pd.DataFrame(about, table.index), table], axis=1))
        if (mismatch := table[MISMATCH].max()) > _TOLERATED_MISMATCH:
            page.warnings.append(
                f"The replay of {run.algorithm} on {run.workload.name} differs from the stored "
                f"trial by up to {mismatch:.1%}, so it describes a similar run, not the same one. "
                f"To redo it on the study's own machine, delete explain/{_own_name(run)}."
            )
    for workload in results.workloads:
        if curves := by_workload.get(workload.plan.name):
            names = [entry.name for entry in workload.entries]
            page.sections.append(_section(workload.plan.name, workload.plan.folder, curves, names))
    if tables:
        page.tables["explanation"] = pd.concat(tables).astype({"global_step": int})


def _own_name(run: Run) -> str:
    return "/".join(file_for(run).parts[-3:])


def _section(workload: str, folder: str, curves: charts.Curves, names: list[str]) -> Section:
    # Every algorithm keeps its place, and so the colour that it has in the other plots.
    drawn = {name: curves.get(name, []) for name in names[: charts.MAX_LINES]}
    which = f" Only the first {len(drawn)} algorithms are drawn." if len(drawn) < len(names) else ""
    caption = (
        "Along one retest seed of each selected point; with repeats, their median. Sharpness is "
        "the Hessian's largest eigenvalue. The noise scale is the batch size at which the "
        "gradient's noise is as large as the gradient."
    )
    if plain := [n for n, runs in curves.items() if "preconditioned_sharpness" not in runs[0]]:
        caption += f" No preconditioner is offered by {join_with_and(plain)}."
    landscape = partial(_draw, curves=drawn, labels=_LANDSCAPE)
    blocks: list[Plot | PageTable] = [
        _medians(curves),
        Plot(f"{folder}-explain-landscape", "Curvature and noise", caption + which, landscape),
    ]
    columns = _measured(drawn)
    for kind, label in _UPDATES.items():
        labels = {column: label for column in columns if column.startswith(f"{kind}/")}
        about = "One step's change, with any weight decay, over all the tensors of each role."
        draw = partial(_draw, curves=drawn, labels=labels)
        if labels:
            title = "Size of the updates" if kind == "update_rms" else "Updates against weights"
            blocks.append(Plot(f"{folder}-explain-{kind}", title, about + which, draw))
    return Section(f"How the runs differ: {workload}", blocks)


def _medians(curves: charts.Curves) -> PageTable:
    rows = []
    for name, runs in curves.items():
        joined = pd.concat(runs)
        row = {"Algorithm": name}
        for column, label in _LANDSCAPE.items():
            values = joined[column].dropna() if column in joined else []
            row[label.capitalize()] = f"{np.median(values):.3g}" if len(values) else NO_VALUE
        mismatch = joined[MISMATCH].max()
        rows.append(row | {"Replay": f"within {mismatch:.1e}" if mismatch else "exact"})
    caption = (
        "Medians over the measured steps, and how closely the replay matched the stored rows. "
        "These describe the runs. They do not show that a difference caused the verdict."
    )
    return PageTable("What the replays measured", caption, rows)


def _measured(curves: charts.Curves) -> list[str]:
    tables = (table for runs in curves.values() for table in runs)
    return list(dict.fromkeys(c for table in tables for c in table if table[c].notna().any()))


def _draw(figure: Figure, curves: charts.Curves, labels: dict[str, str]) -> None:
    columns = [column for column in labels if column in _measured(curves)] or list(labels)[:1]
    for axes, column in zip(charts.panels(figure, len(columns), 3), columns, strict=True):
        charts.draw_curves(axes, curves, "global_step", column)
        axes.set_ylabel(labels[column])
        axes.set_title(column.partition("/")[2], fontsize="medium")  # The role, if there is one.
        charts.use_log_if_wide(axes)
    charts.add_legend(figure, curves)
