"""A study's CSV tables."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from benchharness.analysis.statistics import inference, scoring
from benchharness.analysis.statistics.verdicts import Comparison, scope_of
from benchharness.analysis.statistics.withholding import ignores_its_seed
from benchharness.results.ledger import Spending, steps_trained
from benchharness.results.records import read_placement
from benchharness.results.study_results import (
    Entry,
    Results,
    Run,
    WorkloadResults,
    median_to_target,
)


def summary_row(workload: WorkloadResults, entry: Entry, spending: Spending) -> dict[str, Any]:
    """One algorithm's retest as a row of `summary.csv`. Means leave out diverged runs."""
    runs, has_value = entry.retests, workload.plan.target.value is not None
    finals = [[run.final(workload.metric) for run in repeat.retests] for repeat in entry.repeats]
    mean, low, high = inference.mean_interval(inference.independent_values(finals))
    low, high = (math.nan, math.nan) if ignores_its_seed(entry) else (low, high)
    done = [run.record for run in runs if run.status == "done"]
    speeds = [r.last("train_time") / max(r.last("global_step"), 1) for r in done]
    hits = sum(math.isfinite(run.to_target("steps")) for run in runs)
    return {
        "workload": workload.plan.name,
        "algorithm": entry.name,
        "metric": workload.metric,
        "mean": mean,
        "ci_low": low,
        "ci_high": high,
        "steps_to_target": median_to_target(runs, "steps", entry.num_lost),
        "time_to_target": median_to_target(runs, "time", entry.num_lost),
        "num_runs": len(runs),
        "num_hits": hits if has_value else math.nan,
        "num_diverged": sum(run.status == "diverged" for run in runs),
        "seconds_per_step": float(np.median(speeds)) if speeds else math.nan,
        "optimizer_state_bytes": max(
            (record.metadata.get("optimizer_state_bytes", math.nan) for record in done),
            default=math.nan,
        ),
        "trials_spent": spending.trials,
        "steps_spent": spending.steps,
        "scope": scope_of([entry]),
    } | _selected_hparams(entry)


def comparisons_table(comparisons: Iterable[Comparison]) -> pd.DataFrame:
    columns = [field.name for field in dataclasses.fields(Comparison)]
    return pd.DataFrame([vars(row) for row in comparisons], columns=columns)


def trials_table(results: Results) -> pd.DataFrame:
    return pd.DataFrame(
        _trial_row(workload, run)
        for workload in (*results.workloads, *results.pilots)
        for run in (*workload.runs, *workload.follow_up_runs)
    )


def scores_table(results: Results) -> pd.DataFrame | None:
    times = scoring.study_times(results, "tune")
    if times.empty:
        return None
    retest = scoring.scores(scoring.study_times(results, "retest"))
    table = pd.DataFrame({"score": scoring.scores(times), "retest_score": retest})
    return table.rename_axis("algorithm").reset_index()


def _selected_hparams(entry: Entry) -> dict[str, Any]:
    """With several repeats, each value is a list with an entry for each repeat."""
    points = [run.point.hparams for run in entry.selected]
    keys = dict.fromkeys(key for point in points for key in point)
    chosen = {key: [point.get(key) for point in points] for key in keys}
    return {key: values[0] if len(entry.repeats) == 1 else values for key, values in chosen.items()}


def _trial_row(workload: WorkloadResults, run: Run) -> dict[str, Any]:
    target = workload.plan.target
    row = {
        "workload": workload.plan.name,
        "algorithm": run.algorithm,
        "phase": run.phase,
        "status": run.status,
        "trial_dir": str(run.record.path.absolute()),
        "repeat": run.repeat,
        **{metric: run.final(metric) for metric in (target.metric, workload.metric)},
        "steps_to_target": median_to_target([run], "steps"),
        "time_to_target": median_to_target([run], "time"),
        "rng_seed": run.seed,
        "global_step": steps_trained(run),
        "reused": bool(read_placement(run.record.path).get("reused")),
        "pack": run.record.metadata.get("pack", 1),
    }
    hparams = {**run.point.hparams, **run.record.hparams}
    return row | {key: value for key, value in hparams.items() if key not in row}
