"""The report of trials that are no study: what happened, with no verdict."""

import collections
import math
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchharness.analysis.report import charts
from benchharness.analysis.report.page import (
    Page,
    Plot,
    Section,
    Table,
    listed,
    shown,
    with_interval,
)
from benchharness.analysis.results.manifest import folder_name
from benchharness.analysis.results.records import Record, read_curvature
from benchharness.analysis.statistics import inference

_MAX_CURVES = 7
_MAX_ROWS = 500
_HIGHER_IS_BETTER = ("accuracy", "auc", "precision", "bleu", "ssim")
_COUNTS = ("num_examples", "denominator")


def plain_page(records: list[Record]) -> Page:
    kinds = (item for record in records for item in record.reports.dtypes.items())
    columns = list(dict.fromkeys(name for name, kind in kinds if kind.kind in "if"))
    splits = {
        split: [c for c in columns if c.startswith(f"{split}/") and not c.endswith(_COUNTS)]
        for split in ("valid", "test", "train")
    }
    metrics = [*splits["valid"], *splits["test"], *splits["train"]]
    metrics += ["train_cost"] * ("train_cost" in columns)
    # Curves are chosen by the first, so never by the test split if there is another.
    main = sorted(splits["valid"] or splits["train"] or splits["test"], key=_is_loss)[:3]
    main += ["train_cost"] * ("train_cost" in columns)
    groups = _grouped(records)
    summary = [_summary_row(name, members, metrics) for name, members in groups.items()]
    if main:
        sign = -1 if any(word in main[0] for word in _HIGHER_IS_BETTER) else 1
        summary.sort(key=lambda row: (math.isnan(row[main[0]]), sign * row[main[0]]))
    best = {row["configuration"]: groups[row["configuration"]] for row in summary[:_MAX_CURVES]}
    table = _table(summary, main[:2])
    statuses = collections.Counter(record.status for record in records)
    trials = pd.DataFrame(
        {"trial_dir": str(record.path), "status": record.status}
        | {column: record.last(column) for column in ("global_step", *metrics)}
        | {
            key: value
            for key, value in record.hparams.items()
            if key not in ("trial_dir", "status")
        }
        for record in records
    )
    unfinished = statuses["incomplete"] + statuses["crashed"]
    return Page(
        title="Trials",
        introduction="These trials were not tuned and retested as a study, so there is no verdict.",
        verdicts={"Trials": listed([f"{n} {status}" for status, n in statuses.items()]) + "."},
        notes=[],
        warnings=[f"{unfinished} of the trials have not finished, and show their last report."]
        * bool(unfinished),
        sections=[Section("Results", [table, *_plots(best, main, len(groups))])],
        tables={"summary": pd.DataFrame(summary), "trials": trials},
        summaries=[table],
    )


def _is_loss(metric: str) -> bool:
    return "loss" in metric


def _grouped(records: list[Record]) -> dict[str, list[Record]]:
    """Trials that differ only in their seed, under the settings that set them apart."""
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
    statuses = collections.Counter(record.status for record in records)
    row = {
        "configuration": name,
        "trials": listed([f"{count} {status}" for status, count in statuses.items()]),
        "num_diverged": statuses["diverged"],
    }
    for metric in ("global_step", *metrics):
        values = inference.units([[record.last(metric) for record in counted]])
        row[metric], low, high = inference.mean_interval(values)
        if metric != "global_step":
            row |= {f"{metric}_ci_low": low, f"{metric}_ci_high": high}
    return row


def _table(summary: list[dict[str, Any]], metrics: list[str]) -> Table:
    rows = [
        {"Configuration": row["configuration"], "Trials": row["trials"]}
        | {"Step": shown(row["global_step"])}
        | {m: with_interval(row[m], row[f"{m}_ci_low"], row[f"{m}_ci_high"]) for m in metrics}
        for row in summary[:_MAX_ROWS]
    ]
    caption = (
        "Trials that differ only in their seed share a row, with the mean and 95% interval of "
        "those that finished."
    )
    caption += f" These are the first {_MAX_ROWS} rows of summary.csv." * (len(summary) > _MAX_ROWS)
    return Table("Last reports", caption, rows)


def _plots(groups: dict[str, list[Record]], metrics: list[str], num_groups: int) -> list[Plot]:
    curves = {name: [record.reports for record in records] for name, records in groups.items()}
    caption = "Where there are several seeds, their median and a band over their middle half."
    caption += f" The first {len(groups)} of {num_groups} rows." * (num_groups > len(groups))
    plots = [
        Plot(
            folder_name(metric.replace("/", "_")),
            metric,
            caption,
            partial(charts.learning_curves, curves=curves, metric=metric, target=None),
        )
        for metric in metrics
    ]
    curvature = {
        name: [table for record in records for table in read_curvature(record)]
        for name, records in groups.items()
    }
    if columns := charts.sharpness_columns(curvature):
        draw = partial(charts.curves_by_step, curves=curvature, columns=columns)
        plots.append(Plot("sharpness", "Sharpness", "The largest eigenvalue of the Hessian.", draw))
    return plots
