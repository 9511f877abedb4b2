"""One table of results across workloads and scales."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from benchharness.analysis.report.labels import metric_label
from benchharness.analysis.report.page import PageTable
from benchharness.analysis.report.sections.speedup_section import (
    EXTRAPOLATED,
    format_factor,
    format_speedup,
)
from benchharness.analysis.report.sentences.tuning_sentences import limit_of_scope
from benchharness.analysis.statistics.scaling.study_speedups import Scaling
from benchharness.analysis.statistics.withholding import why_unjudged
from benchharness.results.formatting import NO_VALUE, format_interval, format_value
from benchharness.results.study_results import Entry, Results, WorkloadResults


def paper_table(
    results: Results, summary: Sequence[Mapping[str, Any]], scalings: Sequence[Scaling]
) -> PageTable:
    """`summary` has the rows of `summary.csv`. Of several budgets, the largest is shown."""
    by_name = {(row["workload"], row["algorithm"]): row for row in summary}
    measured = {(m.cell.name, m.algorithm): m for each in scalings for m in each.measurements}
    largest = {}
    for workload in results.workloads:
        if not workload.plan.is_baseline_only:
            cell = workload.plan.cell
            largest[(cell.workload, cell.scale) if cell else (workload.plan.name, "")] = workload
    rows, measures = [], {}
    for (name, scale), workload in largest.items():
        measures[name] = _measure(workload)
        for index, entry in enumerate(workload.entries):
            key = workload.plan.name, entry.name
            row = {"Workload": "" if index else name}
            if any(scale for _, scale in largest):
                row["Scale"] = "" if index else scale or NO_VALUE
            row |= {"Algorithm": entry.name, "Result": _result(workload, entry, by_name[key])}
            if scalings:
                own = measured.get(key) if entry.name != results.manifest.baseline else None
                row["Speed-up"] = format_speedup(own) if own else NO_VALUE
                row["By time"] = format_factor(own.speedup_by_time) if own else NO_VALUE
            rows.append(row)
    caption = "; ".join(f"{name}: {measure}" for name, measure in measures.items())
    caption = f"Results on {caption}. Brackets hold 95% intervals."
    if scalings:
        caption += f" Speed-ups are over {results.manifest.baseline}, in data and in time."
    if any(EXTRAPOLATED in row.get("Speed-up", "") for row in rows):
        caption += f" {EXTRAPOLATED}: extrapolated."
    entries = [entry for workload in largest.values() for entry in workload.entries]
    return PageTable("Results", caption, rows, limit_of_scope(entries))


def _measure(workload: WorkloadResults) -> str:
    target, cell = workload.plan.target, workload.plan.cell
    if target.objective == "final":
        after = f" after {cell.length}" if cell and cell.budget else ""
        return f"the mean {metric_label(workload.metric)}{after}"
    unit = "steps" if target.objective == "steps" else "seconds"
    return f"the median {unit} to a {metric_label(target.metric)} of {target.value:g}"


def _result(workload: WorkloadResults, entry: Entry, row: Mapping[str, Any]) -> str:
    if not entry.why_unfinished and why_unjudged(entry):
        return "withheld"
    if (objective := workload.plan.target.objective) != "final":
        median = row[f"{objective}_to_target"]
        return "missed" if math.isinf(median) else format_value(median)
    text = format_interval(row["mean"], row["ci_low"], row["ci_high"])
    if entry.failed_searches:
        text += f", {entry.failed_searches} of the searches diverged"
    return f"{text}, {entry.num_diverged} diverged" if entry.num_diverged else text
