"""The report of a study: verdicts first, then the evidence for each workload."""

import collections
import math
from functools import partial
from typing import Any

import pandas as pd

from benchharness.analysis.report import charts, study_plots, tables
from benchharness.analysis.report.page import (
    NO_VALUE,
    Page,
    Plot,
    Section,
    Table,
    shown,
    with_interval,
)
from benchharness.analysis.report.verdict_sentences import measure_in_words, verdict
from benchharness.analysis.results.manifest import Manifest, folder_name
from benchharness.analysis.results.records import read_curvature
from benchharness.analysis.results.study_results import Results, WorkloadResults
from benchharness.analysis.statistics import scoring
from benchharness.analysis.statistics.fairness import warnings_about
from benchharness.analysis.statistics.inference import MIN_REPEATS
from benchharness.analysis.statistics.verdicts import Comparison, compare

_WEAKER_CLAIM = (
    "These verdicts hold for the selected configurations, and one algorithm may just have been "
    f"luckier in its search. To judge the algorithms themselves, set num_studies to {MIN_REPEATS} "
    "or more."
)


def study_page(results: Results) -> Page:
    manifest = results.manifest
    verdicts, sections, summaries, summary_rows, comparisons = {}, [], [], [], []
    for workload in results.workloads:
        pairs = compare(workload, manifest.candidates)
        rows = [tables.summary_row(workload, entry) for entry in workload.entries]
        verdicts[workload.plan.name] = verdict(workload, pairs, manifest.candidates)
        summaries.append(_summary(workload, rows))
        sections.append(Section(workload.plan.name, _evidence(workload, pairs, summaries[-1])))
        summary_rows += rows
        comparisons += pairs
    files = {
        "summary": pd.DataFrame(summary_rows),
        "comparisons": tables.comparisons_table(comparisons),
        "trials": tables.trials_table(results),
    }
    if (scores := tables.scores_table(results)) is not None:
        files["scores"] = scores
        sections.append(_scores(results, scores))
    is_weak = len(manifest.retest_seeds) < MIN_REPEATS and any(row.test for row in comparisons)
    return Page(
        title=f"Study: {manifest.name}",
        introduction=_protocol(manifest),
        verdicts=verdicts,
        notes=[_WEAKER_CLAIM] * is_weak,
        warnings=warnings_about(results),
        sections=[*_variations(results), *sections],
        tables=files,
        summaries=summaries,
    )


def _protocol(manifest: Manifest) -> str:
    repeats = len(manifest.retest_seeds)
    return (
        f"Each algorithm's hparams were tuned in up to {len(manifest.tuning_seeds[0])} trials. The "
        f"best point was then retested: trained again on {len(manifest.retest_seeds[0])} fresh "
        "seeds, the same for every algorithm. "
        + f"All this was repeated independently, {repeats} times in all. " * (repeats > 1)
        + "Verdicts rest on the retest alone."
    )


def _evidence(
    workload: WorkloadResults, pairs: list[Comparison], summary: Table
) -> list[Plot | Table]:
    target, folder = workload.plan.target, workload.plan.folder
    drawn = {
        # Until there is a retest, the best that tuning has found.
        entry.name: [run for run in entry.retests if len(run.record.reports)] or entry.selected
        for entry in workload.entries
    }
    curves = {name: [run.record.reports for run in runs] for name, runs in drawn.items()}
    curvature = {
        name: [table for run in runs for table in read_curvature(run.record)]
        for name, runs in drawn.items()
    }
    is_tuned = any(run.status == "done" for run in workload.runs)
    blocks: list[Plot | Table] = []
    if any(run.status == "done" for entry in workload.entries for run in entry.retests):
        caption = (
            "Left: each mark is one seed and the bar their median; a cross on the right edge "
            "missed the target, diverged or is far off the scale. Right: each pair's mean "
            "difference and its 95% interval, if on the scale. A filled dot has a winner, after "
            "allowing for the number of pairs."
        )
        draw = partial(study_plots.seeds_and_differences, workload=workload, comparisons=pairs)
        blocks.append(Plot(f"{folder}-seeds", "Every seed, and every pair", caption, draw))
    if any(curves.values()):
        caption = "The median of the selected points' runs, with a band over their middle half."
        caption += " The dotted line is the target." * (target.value is not None)
        curve = partial(
            charts.learning_curves, curves=curves, metric=target.metric, target=target.value
        )
        blocks.append(Plot(f"{folder}-curves", "Learning curves", caption, curve))
    blocks += [summary, *[_comparisons(workload, pairs)] * bool(pairs)]
    if workload.searched_keys and is_tuned:
        blocks += [
            _selected(workload),
            Plot(
                f"{folder}-hparams",
                "What tuning tried",
                "Each mark is a tuning trial's final value. The selected ones are ringed, and "
                "crosses on the top edge diverged.",
                partial(study_plots.metric_against_hparams, workload=workload),
            ),
            Plot(
                f"{folder}-tuning",
                "What tuning buys",
                "The best result to expect from so many random tuning trials. A curve that "
                "flattens early belongs to an algorithm that is easy to tune.",
                partial(study_plots.expected_best, workload=workload),
            ),
        ]
    if columns := charts.sharpness_columns(curvature):
        caption = "The largest eigenvalue of the Hessian, plain or preconditioned."
        sharpness = partial(charts.curves_by_step, curves=curvature, columns=columns)
        blocks.append(Plot(f"{folder}-sharpness", "Sharpness", caption, sharpness))
    return blocks


def _summary(workload: WorkloadResults, rows: list[dict[str, Any]]) -> Table:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        final = with_interval(row["mean"], row["ci_low"], row["ci_high"])
        final += ", survivors only" * bool(row["num_diverged"] and math.isfinite(row["mean"]))
        to_target = {
            "Reached target": f"{row['num_hits']} of {row['num_runs']}",
            "Steps to target": shown(row["steps_to_target"]).replace("inf", "missed"),
            "Seconds to target": shown(row["time_to_target"]).replace("inf", "missed"),
        }
        return {
            "Algorithm": row["algorithm"],
            f"Final {workload.metric}": final,
            **({} if workload.plan.target.value is None else to_target),
            "Diverged": f"{row['num_diverged']} of {row['num_runs']}",
            "ms a step": shown(1000 * row["seconds_per_step"]),
            "Optimizer state, kB": shown(row["optimizer_state_bytes"] / 1000),
        }

    caption = "Final values are means with their 95% intervals. Steps and times are medians."
    return Table(f"Retest on {workload.plan.name}", caption, [cells(row) for row in rows])


def _comparisons(workload: WorkloadResults, pairs: list[Comparison]) -> Table:
    def cells(row: Comparison) -> dict[str, str]:
        difference = with_interval(row.difference, row.ci_low, row.ci_high)
        return {
            "A": row.algorithm_a,
            "B": row.algorithm_b,
            "A \N{MINUS SIGN} B": difference + ", survivors only" * (row.test == "sign"),
            "p": shown(row.p_value) + " (sign test)" * (row.test == "sign"),
            "Better": f"withheld: {row.withheld}" if row.withheld else row.verdict,
            "Detectable": shown(row.detectable_difference),
        }

    caption = (
        f"Differences in {measure_in_words(workload)}, paired by seed, with 95% intervals. A "
        "winner needs p below 0.05; p is corrected for the number of pairs, and the intervals are "
        "not. Undecided does not mean equal: a true difference smaller than the detectable one is "
        "often missed."
    )
    if workload.plan.target.objective != "final":
        caption += " A run that missed the target counts as the budget that both shared."
    return Table("Comparisons", caption, [cells(row) for row in pairs])


def _selected(workload: WorkloadResults) -> Table:
    rows = [
        {"Algorithm": entry.name}
        | {
            key.replace(".", ".\N{ZERO WIDTH SPACE}"): ", ".join(
                shown(run.point.hparams[key]) for run in entry.selected if key in run.point.hparams
            )
            or NO_VALUE
            for key in workload.searched_keys
        }
        for entry in workload.entries
    ]
    caption = "The best tuning trial of each search, which is what the retest ran."
    return Table("Selected hparams", caption, rows)


def _scores(results: Results, scores: pd.DataFrame) -> Section:
    rows = [
        {"Algorithm": name, "Score": f"{score:.3f}", "Score from the retest": f"{retest:.3f}"}
        for name, score, retest in scores.itertuples(index=False)
    ]
    caption = (
        "1 is the fastest to the target on every workload; 0 is never within four times the "
        "fastest. It describes and does not test: the first rests on the luckiest tuning trial, "
        "the second on the retest's medians."
    )
    times = scoring.study_times(results, "tune")
    profiles = Plot(
        "profiles",
        "Performance profiles",
        "The score is the area under an algorithm's line, as a share of the whole.",
        partial(study_plots.performance_profiles, times=times),
    )
    return Section("Across workloads", [Table("AlgoPerf score", caption, rows), profiles])


def _variations(results: Results) -> list[Section]:
    families = collections.defaultdict(list)
    for workload in results.workloads:
        if variation := workload.plan.variation:
            families[variation.workload, variation.key].append(workload)
    caption = "Each value was tuned anew. Left: the retest's median. Right: the selected rate."
    return [
        Section(
            f"{name} by {key}",
            [
                Plot(
                    f"{folder_name(name)}-vary",
                    "The best result and rate",
                    caption,
                    partial(study_plots.against_varied, family=family),
                )
            ],
        )
        for (name, key), family in families.items()
    ]
