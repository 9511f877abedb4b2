"""The report of trials outside a study: their results, with no verdict."""

import collections
import math
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchharness.analysis.report.page import Page, PageTable, Plot, Section
from benchharness.analysis.report.plots import charts
from benchharness.analysis.statistics import inference
from benchharness.analysis.statistics.step_costs import about_passes
from benchharness.plan.manifest import folder_name
from benchharness.results.formatting import format_interval, format_value, join_with_and
from benchharness.results.records import Record

_MAX_ROWS = 500
_HIGHER_IS_BETTER = ("accuracy", "auc", "precision", "bleu", "ssim")
_COUNTS = ("num_examples", "denominator")


def trials_page(records: list[Record]) -> Page:
    kinds = (item for record in records for item in record.reports.dtypes.items())
    columns = list(dict.fromkeys(name for name, kind in kinds if kind.kind in "if"))
    splits = {
        split: [c for c in columns if c.startswith(f"{split}/") and not c.endswith(_COUNTS)]
        for split in ("valid", "test", "train")
    }
    cost = ["train_cost"] if "train_cost" in columns else []
    metrics = [*splits["valid"], *splits["test"], *splits["train"], *cost]
    # The first main metric ranks the configurations, so the test split is the last choice.
    main_split = splits["valid"] or splits["train"] or splits["test"]
    main = sorted(main_split, key=lambda metric: "loss" in metric)[:3] + cost
    groups = _grouped(records)
    summary = [_summary_row(name, members, metrics) for name, members in groups.items()]
    if main:
        sign = -1 if any(word in main[0] for word in _HIGHER_IS_BETTER) else 1
        summary.sort(key=lambda row: (math.isnan(row[main[0]]), sign * row[main[0]]))
    best = {
        row["configuration"]: groups[row["configuration"]] for row in summary[: charts.MAX_LINES]
    }
    table = _table(summary, main[:2])
    trials = pd.DataFrame(
        {"trial_dir": str(record.path), "status": record.status}
        | {column: record.last(column) for column in ("global_step", *metrics)}
        | {k: v for k, v in record.hparams.items() if k not in ("trial_dir", "status")}
        for record in records
    )
    unfinished = sum(record.status in ("incomplete", "crashed") for record in records)
    warning = f"{unfinished} of the trials have not finished, and show their last report."
    warnings = [warning] if unfinished else []
    warnings += [text[0].upper() + text[1:] for text in about_passes(groups)]
    return Page(
        title="Trials",
        introduction="These trials were not tuned and retested as a study, so there is no verdict.",
        verdicts={"Trials": f"{_count_statuses(records)}."},
        notes=[],
        warnings=warnings,
        sections=[Section("Results", [table, *_plots(best, main, len(groups))])],
        tables={"summary": pd.DataFrame(summary), "trials": trials},
        summaries=[table],
    )


def _count_statuses(records: list[Record]) -> str:
    statuses = collections.Counter(record.status for record in records)
    return join_with_and([f"{count} {status}" for status, count in statuses.items()])


def _grouped(records: list[Record]) -> dict[str, list[Record]]:
    """Groups trials that differ only in their seed. A name lists the settings that vary."""
    settings = [
        {key: str(value) for key, value in record.hparams.items() if key != "rng_seed"}
        | _length(record)
        for record in records
    ]
    values = collections.defaultdict(set)
    for key, value in (item for one in settings for item in one.items()):
        values[key].add(value)
    root = os.path.commonpath([record.path.absolute().parent for record in records])
    groups, names = collections.defaultdict(list), {}
    for record, one in zip(records, settings, strict=True):
        folder = str(Path(os.path.relpath(record.path.absolute(), root)))
        identity = str(sorted(one.items())) if record.hparams else folder
        if identity not in names:
            name = ", ".join(f"{key}={value}" for key, value in one.items() if len(values[key]) > 1)
            name = re.sub(r"\b(lr|opt)_hparams\.", "", name) or one.get("optimizer", folder)
            names[identity] = f"{name} ({folder})" if name in groups else name
        groups[names[identity]].append(record)
    return groups


def _length(record: Record) -> dict[str, str]:
    options = record.metadata.get("run_options", {})
    return {key: str(options[key]) for key in options.keys() & {"num_train_steps"}}


def _summary_row(name: str, records: list[Record], metrics: list[str]) -> dict[str, Any]:
    """Finished trials are never averaged with unfinished ones, nor with those that diverged."""
    survivors = [record for record in records if record.status != "diverged"]
    counted = [record for record in survivors if record.status == "done"] or survivors
    row = {
        "configuration": name,
        "trials": _count_statuses(records),
        "num_diverged": len(records) - len(survivors),
    }
    for metric in ("global_step", *metrics):
        values = inference.independent_values([[record.last(metric) for record in counted]])
        row[metric], low, high = inference.mean_interval(values)
        if metric != "global_step":
            row |= {f"{metric}_ci_low": low, f"{metric}_ci_high": high}
    return row


def _table(summary: list[dict[str, Any]], metrics: list[str]) -> PageTable:
    rows = [
        {"Configuration": row["configuration"], "Trials": row["trials"]}
        | {"Step": format_value(row["global_step"])}
        | {m: format_interval(row[m], row[f"{m}_ci_low"], row[f"{m}_ci_high"]) for m in metrics}
        for row in summary[:_MAX_ROWS]
    ]
    caption = (
        "Trials that differ only in their seed share a row, with the mean and 95% interval of "
        "those that finished."
    )
    if len(summary) > _MAX_ROWS:
        caption += f" These are the first {_MAX_ROWS} rows of summary.csv."
    return PageTable("Last reports", caption, rows)


def _plots(groups: dict[str, list[Record]], metrics: list[str], num_groups: int) -> list[Plot]:
    curves = {name: [record.reports for record in records] for name, records in groups.items()}
    caption = "Where there are several seeds, their median and a band over their middle half."
    if num_groups > len(groups):
        caption += f" The first {len(groups)} of {num_groups} rows."
    plots = []
    for metric in metrics:
        draw = partial(charts.learning_curves, curves=curves, metric=metric, target=None)
        plots.append(Plot(folder_name(metric.replace("/", "_")), metric, caption, draw))
    caption = "The largest eigenvalue of the Hessian."
    return plots + charts.sharpness_plots("sharpness", caption, groups)
